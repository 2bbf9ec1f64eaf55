"""Find where JSON values lie in a body, and edit it in place so that every other byte stays as sent."""

import re
import secrets
from collections.abc import Iterator
from operator import attrgetter

import msgspec
import regex
from xxhash import xxh3_128_intdigest

from .._model.api import Api
from .._model.json import Slot, Span, UnreadableError
from .limits import FIELDS


class Edit(msgspec.Struct, gc=False):
    """Replace `body[start:end]`."""

    start: int
    end: int
    replacement: bytes | memoryview


class Element(msgspec.Struct, gc=False):
    """One object of an array, unparsed."""

    start: int
    end: int
    raw: msgspec.Raw


_split_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_split_array = msgspec.json.Decoder(list[msgspec.Raw]).decode
_before_member = re.compile(rb'\s*[{,]\s*"[^"\\]*(?:\\.[^"\\]*)*"\s*:\s*').match
_object_end = re.compile(rb"\s*(?:{\s*)?}\s*").fullmatch
_LONE_SURROGATE = regex.compile(
    rb"(?:\\\\|\\u[dD][89abAB]..\\u[dD][c-fC-F]..)(*SKIP)(*FAIL)|\\u[dD][89a-fA-F][0-9a-fA-F]{2}"
)

_place = attrgetter("start", "end")

# It can be made to collide. So a memo's key includes the caller, who can then only hurt itself, or its entry keeps
# the input.
fingerprint, SEED = xxh3_128_intdigest, secrets.randbits(64)

parse = msgspec.json.Decoder().decode
parse_object = msgspec.json.Decoder(dict).decode


def members(data: bytes, span: Span) -> dict[str, Span]:
    """Where each value of the object at `span` lies."""
    at, end = span
    found = {}
    raws = _split_object(memoryview(data)[at:end])
    FIELDS.check(len(raws))
    for key, raw in raws.items():
        name = _before_member(data, at)
        if name is None or not data.startswith(raw, name.end()):
            raise UnreadableError("duplicate_keys")
        at = name.end() + len(raw)
        found[key] = name.end(), at
    if not _object_end(data, at, end):
        raise UnreadableError("duplicate_keys")
    return found


def objects(data: bytes, span: Span, after: int | None = None) -> Iterator[Element]:
    """Where each object of the array at `span` starts and ends; with `after`, only those past the one that ends there.

    The offsets hold only if the elements are objects, which parsing them will tell.
    """
    at, end = span
    view = memoryview(data)
    if after is None:
        raws = _split_array(view[at:end])
    else:
        at = after
        raws = _split_array(b"[0" + view[after:end])[1:]  # the zero stands for the elements before
    raws.reverse()
    while raws:
        raw = raws.pop()  # so that each is freed once it has been read
        start = data.find(b"{", at)
        at = start + len(raw)
        yield Element(start, at, raw)


def marker_slot(api: Api, data: bytes, span: Span, origin: int = 0, *, bare: bool = False) -> Slot:
    """For a marker on the block or tool at `span`. A bare one is known to have no such member, and is not parsed."""
    if api.marker_is_element:
        end = span[1] - origin
        return Slot(end, end, b',{"%b":%%b}' % api.marker_field.encode())
    find = last_member_slot if bare else member_slot
    return find(data, span, api.marker_field, origin)


def member_slot(data: bytes, span: Span, key: str, origin: int = 0) -> Slot:
    """For a member of the non-empty object at `span`, in place of the null that some clients send."""
    if present := members(data, span).get(key):
        return Slot(present[0] - origin, present[1] - origin, b"%b")
    return last_member_slot(data, span, key, origin)


def last_member_slot(data: bytes, span: Span, key: str, origin: int = 0) -> Slot:
    """For a member that the non-empty object at `span` is known not to have."""
    brace = data.rindex(b"}", *span) - origin
    return Slot(brace, brace, b',"%b":%%b' % key.encode())


def apply(data: bytes, edits: list[Edit]) -> bytes:
    view, at = memoryview(data), 0
    pieces: list[bytes | memoryview] = []
    for edit in sorted(edits, key=_place):
        pieces += view[at : edit.start], edit.replacement
        at = edit.end
    pieces.append(view[at:])
    return b"".join(pieces)


def mask_lone_surrogates(data: bytes) -> bytes:
    """A copy that parses, with every offset unchanged. JavaScript clients send these when they cut an emoji in two."""
    return _LONE_SURROGATE.sub(rb"\\ufffd", data)
