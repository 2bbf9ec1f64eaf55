"""JSON as clients and providers send it, and places in its text."""

from typing import Any

import msgspec

Json = dict[str, Any]
Span = tuple[int, int]  # start and end, as in a slice

encode = msgspec.json.Encoder().encode
encode_sorted = msgspec.json.Encoder(order="sorted").encode


class Insertion(msgspec.Struct, gc=False):
    at: int
    text: bytes


class Slot(msgspec.Struct, gc=False):
    """Where a value can be added."""

    start: int
    end: int
    template: bytes  # replaces those bytes, with the value for its `%b`
    opening: Insertion | None = None  # what has to be inserted further up


class UnreadableError(Exception):
    """The body is not one that we are sure of."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason  # a skip reason


def expect(value: Any, kinds: type | tuple[type, ...]) -> Any:
    if not isinstance(value, kinds):
        raise UnreadableError("wrong_shape")
    return value


def child(parent: dict[str, Any], key: str) -> dict[str, Any]:
    """The object under `key`, or an empty one: providers send null and worse."""
    value = parent.get(key)
    return value if type(value) is dict else {}


def children(parent: dict[str, Any], key: str) -> list[dict[str, Any]]:
    value = parent.get(key)
    return [item for item in value if type(item) is dict] if type(value) is list else []
