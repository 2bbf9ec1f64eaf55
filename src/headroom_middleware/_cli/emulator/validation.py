"""Refusals, and the shape checks that let the models walk any JSON without crashing."""

from typing import Any

Json = dict[str, Any]


class Refused(Exception):
    """The provider would answer with this message and status. OpenAI's errors also name a `param` and a `code`."""

    def __init__(self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code


def as_object(value: object, path: str) -> Json:
    """The value as an object; an absent one is empty."""
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise Refused(f"{path}: Input should be a valid dictionary")
    return value


def as_objects(value: object, path: str) -> list[Json]:
    """The value as a list of objects; an absent one is empty."""
    if value is None:
        return []
    if not isinstance(value, list):
        raise Refused(f"{path}: Input should be a valid list")
    return [as_object(item, f"{path}.{index}") for index, item in enumerate(value)]


def as_parts(content: object, path: str) -> list[Json]:
    """Content as a list of parts: a string is the same as one text part."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else as_objects(content, path)


def messages_of(body: Json) -> list[Json]:
    if body.get("messages") is None:
        raise Refused("messages: Field required")
    return as_objects(body["messages"], "messages")
