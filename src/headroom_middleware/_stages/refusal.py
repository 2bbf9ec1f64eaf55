"""Judge whether a 400 or 422 was the gateway's answer to one of our edits."""

import re
import zlib
from contextlib import suppress

from .._wire.response.tap import GZIP_OR_ZLIB

SUSPECT_STATUSES = (400, 422)
MAX_HELD_BYTES = 64 * 1024

# The most particular first: a complaint about a lifetime names `cache_control` too.
_FIELDS = {
    "long_ttl": rb"ttl",
    "markers": rb"cache_control",
    "breakpoints": rb"prompt_cache_breakpoint",
    "cache_key": rb"prompt_cache_key",
}
_WANTED_A_STRING = re.compile(rb"string_type|type_error\.str|(?:valid|be a|expected|type) [`'\"]?str(?:ing)?\b", re.I)
_RESPELLED_FIELDS = re.compile(rb"\b(?:content|system)\b")
_ESCAPE = re.compile(rb"\\(?:u[0-9a-fA-F]{4}|.)")


class HeldAnswer:
    """The start of an answer that is kept from the client until we know whether to call again."""

    def __init__(self, status: int, encoding: str) -> None:
        self.status, self._compressed = status, bool(encoding)
        self._body = bytearray()

    def add(self, chunk: bytes) -> bool:
        """Return whether we hold all that we may, so that the verdict is due."""
        self._body += chunk[: MAX_HELD_BYTES - len(self._body)]
        return len(self._body) >= MAX_HELD_BYTES

    def blamed(self, edits: tuple[str, ...]) -> tuple[str, ...]:
        """The edits at fault: none if this answer is the client's to see."""
        body = bytes(self._body)
        if self._compressed:
            with suppress(zlib.error):
                body = zlib.decompressobj(GZIP_OR_ZLIB).decompress(body, MAX_HELD_BYTES)
        text = _ESCAPE.sub(b" ", body)  # or "\ncache_control" would be no whole word
        named = [edit for edit, name in _FIELDS.items() if edit in edits and re.search(rb"\b%b\b" % name, text)]
        # A typed model's complaint may echo its input, markers and all, or name only the string that it wanted.
        wanted_a_string = "respelled" in edits and _WANTED_A_STRING.search(text)
        if wanted_a_string and (named or self.status == 422 or _RESPELLED_FIELDS.search(text)):
            return ("respelled",)
        if self.status != 422 and not named:
            return ()
        # To pause the sorting would change every live prefix, so it is blamed last.
        return tuple(named[:1] or [edit for edit in edits if not edit.endswith("_order")]) or edits
