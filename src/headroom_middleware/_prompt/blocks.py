"""The canonical form of a message's blocks: no markers, one JSON spelling, a string as one text block."""

from typing import Any

import msgspec

from .._apis.base import Api
from .model import Carrier, Json
from .splice import expect

# Its index, its canonical form, its size, how it takes a marker, the lifetimes of the client's markers, its text.
Part = tuple[int | None, bytes, int, Carrier | None, list[int] | None, str | None]

TEXT = b"\xff"  # opens a text block; UTF-8 has no such byte, so no text can pass for two blocks
_OBJECT = b"\xfe"
_TEXT_TYPES = frozenset({"text", "input_text", "output_text"})
_IMAGE_TYPES = frozenset({"image", "image_url", "input_image"})
_IMAGE_SIZE = 6000  # an image is billed by its pixels, at most about as much as this many bytes of text
_MARKER_FIELDS = ("cache_control", "prompt_cache_breakpoint")
_HOLDERS = ("content", "source", "output", "tool_calls", "tool_references")  # where markers can nest

_encode = msgspec.json.Encoder().encode
_encode_sorted = msgspec.json.Encoder(order="sorted").encode


def read_parts(api: Api, message: Json, role: str, unmarkable_calls: set[str]) -> tuple[bytes, list[Part]]:
    """Return the canonical form of all but the content, and the content's blocks: one at least."""
    content = message.get("content")
    parts: list[Part] = []
    if type(content) is str:
        form = TEXT + content.encode()
        parts.append((None, form, len(form), api.carrier(message, content, unmarkable_calls), None, content))
    elif content is not None:
        for index, block in enumerate(expect(content, list)):
            parts.append(_read_block(api, message, index, block, unmarkable_calls))
    parts = parts or [(None, b"", 0, None, None, None)]
    if len(message) == 2 and content is not None:
        return role.encode(), parts

    rest = {key: value for key, value in message.items() if value is not None and key not in ("role", "content")}
    if rest.get("type") == "message":
        del rest["type"]
    if markers := _take_markers(api, rest):
        last = parts[-1]
        parts[-1] = *last[:4], (last[4] or []) + markers, last[5]
    return role.encode() + (_encode_sorted(rest) if rest else b""), parts


def _read_block(api: Api, message: Json, index: int, block: Any, unmarkable_calls: set[str]) -> Part:
    kind = expect(block.get("type") if type(block) is dict else None, str)
    text = expect(block.get("text"), str) if kind in _TEXT_TYPES else None
    carrier = api.carrier(message, block, unmarkable_calls)
    markers = None if text is not None and len(block) == 2 else _take_markers(api, block)
    if text is not None and _is_plain_text(block):
        form = TEXT + text.encode()
        return index, form, len(form), carrier, markers, text

    images = 0
    if type(nested := block.get("content")) is list:
        if (
            len(nested) == 1
            and type(nested[0]) is dict
            and nested[0].get("type") == "text"
            and _is_plain_text(nested[0])
        ):
            block["content"] = nested[0].get("text")
        else:
            images = sum(type(item) is dict and item.get("type") == "image" for item in nested)
    if "input" in block:  # the model reads a call's arguments in the order given
        block["input"] = msgspec.Raw(_encode(block["input"]))
    form = _OBJECT + _encode_sorted(block)
    images += kind in _IMAGE_TYPES
    return index, form, images * _IMAGE_SIZE or len(form), carrier, markers, text


def _is_plain_text(block: Json) -> bool:
    return len(block) == 2 or not any(value for key, value in block.items() if key not in ("type", "text"))


def _take_markers(api: Api, holder: Json) -> list[int]:
    """Remove the markers on and inside a block, and return their lifetimes. A call's arguments are not searched."""
    found = []
    for key in _HOLDERS:
        if key in holder and type(value := holder[key]) is not str:
            for item in value if type(value) is list else (value,):
                if type(item) is dict:
                    found += _take_markers(api, item)
    for key in _MARKER_FIELDS:
        if key in holder and (marker := holder.pop(key)) is not None:
            found.append(api.marker_ttl(marker))
    return found
