"""ASGI's types, and its headers."""

from collections.abc import Awaitable, Callable, Iterable, MutableMapping, Sequence
from typing import Any

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Any, Any, Any], Awaitable[None]]  # loose, since each framework types a scope its own way


def reusable(headers: Iterable[Any]) -> Any:
    return headers if type(headers) is list else list(headers)


def decode(headers: Sequence[tuple[bytes, bytes]]) -> dict[str, str]:
    decoded = {name.decode("latin-1").lower(): value.decode("latin-1") for name, value in headers}
    if len(decoded) < len(headers):  # a repeated header, whose values are joined as under WSGI
        values: dict[str, list[str]] = {}
        for name, value in headers:
            values.setdefault(name.decode("latin-1").lower(), []).append(value.decode("latin-1"))
        return {name: ",".join(each) for name, each in values.items()}
    return decoded
