"""The canonical form of a message's blocks: no markers, one JSON spelling, a string as one text block."""

import msgspec

from .._model.api import Api
from .._model.json import Json, UnreadableError
from .._model.prompt import Carrier
from .splice import encode, encode_sorted

# Its index, its canonical form (a tag and the rest, apart to save a copy), its number of images, how it takes a
# marker, its markers' lifetimes, and its text.
Part = tuple[int | None, bytes, bytes, int, Carrier | None, list[int] | None, str | None]

TEXT = b"\xff"  # opens a text block; UTF-8 has no such byte, so no text can pass for two blocks
_OBJECT = b"\xfe"
_TEXT_TYPES = frozenset({"text", "input_text", "output_text"})
_IMAGE_TYPES = frozenset({"image", "image_url", "input_image"})
IMAGE_SIZE = 6000  # an image is billed by its pixels, at most about as much as this many bytes of text
_MARKER_FIELDS = frozenset({"cache_control", "prompt_cache_breakpoint"})
_USERS_OWN = frozenset({"input", "arguments", "input_schema", "parameters", "output_schema"})  # any key may be in these
_USUAL_KEYS = frozenset({"type", "text", "id", "name", "input", "tool_use_id", "content", "is_error"})
_FLAT = (str, type(None))


def read_parts(api: Api, message: Json, role: str, unmarkable_calls: set[str]) -> tuple[bytes, list[Part], bool]:
    """Return the canonical form of all but the content, the content's blocks (one at least), and whether it is plain.

    A plain message has only a role and content, and only the usual keys in its last block.
    """
    content = message.get("content")
    parts: list[Part] = []
    plain = False
    if type(content) is str:
        parts.append((None, TEXT, content.encode(), 0, api.carrier(message, content, unmarkable_calls), None, content))
    elif type(content) is list:
        for block in content:
            if type(block) is not dict or type(kind := block.get("type")) is not str:
                raise UnreadableError("wrong_shape")
            text = None
            if kind in _TEXT_TYPES and type(text := block.get("text")) is not str:
                raise UnreadableError("wrong_shape")
            carrier = api.carrier(message, block, unmarkable_calls)
            plain = _USUAL_KEYS.issuperset(block)
            nests = not plain or type(block.get("content")) not in _FLAT
            markers = _take_markers(api, block) if nests else None
            if text is not None and (len(block) == 2 or _is_plain_text(block)):
                tag, form, images = TEXT, text.encode(), 0
            else:
                images = (_simplify_nested(block) if nests else 0) + (kind in _IMAGE_TYPES)
                if "input" in block:  # the model reads a call's arguments in the order given
                    block["input"] = msgspec.Raw(encode(block["input"]))
                tag, form = _OBJECT, encode_sorted(block)
            parts.append((len(parts), tag, form, images, carrier, markers, text))
    elif content is not None:
        raise UnreadableError("wrong_shape")
    parts = parts or [(None, b"", b"", 0, None, None, None)]
    if len(message) == 2 and content is not None and "role" in message:
        return role.encode(), parts, plain

    rest = {key: value for key, value in message.items() if value is not None and key not in ("role", "content")}
    if rest.get("type") == "message":
        del rest["type"]
    if markers := _take_markers(api, rest):
        last = parts[-1]
        parts[-1] = *last[:5], (last[5] or []) + markers, last[6]
    return role.encode() + (encode_sorted(rest) if rest else b""), parts, False


def _simplify_nested(block: Json) -> int:
    """Spell a tool result's lone text block as a string. Return how many images it holds."""
    nested = block.get("content")
    if type(nested) is not list:
        return 0
    if len(nested) == 1 and type(nested[0]) is dict and nested[0].get("type") == "text" and _is_plain_text(nested[0]):
        block["content"] = nested[0].get("text")
        return 0
    return sum(type(item) is dict and item.get("type") == "image" for item in nested)


def _is_plain_text(block: Json) -> bool:
    return len(block) == 2 or not any(value for key, value in block.items() if key not in ("type", "text"))


def _take_markers(api: Api, holder: Json) -> list[int]:
    """Remove the markers on and inside a block, and return their lifetimes."""
    found = []
    for key, value in holder.items():
        if type(value) is not str and key not in _USERS_OWN and key not in _MARKER_FIELDS:
            for item in value if type(value) is list else (value,):
                if type(item) is dict:
                    found += _take_markers(api, item)
    for key in _MARKER_FIELDS.intersection(holder):
        if (marker := holder.pop(key)) is not None:
            found.append(api.marker_ttl(marker))
    return found
