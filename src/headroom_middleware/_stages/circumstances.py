"""What a request says besides its prompt, as short digests by which a change can be noticed and named."""

import re
from collections.abc import Mapping

from xxhash import xxh3_64_digest as _digest

from .._model.request import Request

_PROVIDER_HEADERS = ("anthropic-", "openai-", "x-amzn-bedrock-", "x-goog-", "x-vertex-", "x-grok-", "x-openrouter-")
_SAFE_HEADER = re.compile(r"(?!.*(?:key|token|auth|secret|sign))[a-z0-9-]{1,64}").fullmatch
_CONSTANT_HEADER = "anthropic-version"  # every client sends it, with the one value that there is
_MAX_HEADERS = 16
_NAME_BYTES, _ENTRY_BYTES = 4, 6  # two bytes of a value tell a change, and too little to guess it by
_USUAL_NAMES = ("anthropic-beta", "openai-beta", "anthropic_beta", "prompt_cache_key", "user", "chat_template_kwargs")


def circumstances(request: Request) -> Mapping[str, bytes]:
    """The fields and provider headers that may be part of the prefix, for all we know."""
    headers, found = request.headers, request.prompt.call.other_fields
    names = [name for name in headers if name.startswith(_PROVIDER_HEADERS) and name != _CONSTANT_HEADER]
    if not names:
        return found
    found = dict(found)
    for name in filter(_SAFE_HEADER, names[:_MAX_HEADERS]):
        value = headers[name]
        if "," in value:  # only the set matters
            value = ",".join(sorted({each.strip() for each in value.split(",")}))
        found[name] = _digest(value.encode(errors="replace"))
    return found


def packed(digests: Mapping[str, bytes]) -> bytes:
    if not digests:
        return b""
    return b"".join(sorted([(label(name) + value)[:_ENTRY_BYTES] for name, value in digests.items()]))


def label(name: str) -> bytes:
    return _digest(name.encode())[:_NAME_BYTES]


def changed(before: bytes, now: Mapping[str, bytes], known_names: tuple[str, ...] = ()) -> dict[bytes, str | None]:
    """The names of what differs, by their labels. One that is gone and that we do not know is None."""
    differing = _entries(before) ^ _entries(packed(now))
    if not differing:
        return {}
    names = {label(name): name for name in (*_USUAL_NAMES, *known_names, *now)}
    return {entry[:_NAME_BYTES]: names.get(entry[:_NAME_BYTES]) for entry in sorted(differing)}


def _entries(data: bytes) -> set[bytes]:
    return {data[at : at + _ENTRY_BYTES] for at in range(0, len(data), _ENTRY_BYTES)}
