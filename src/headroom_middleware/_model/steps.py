"""What an exchange tells its shell to do next."""

from collections.abc import Callable
from enum import Enum, auto

from msgspec import Struct


class Offload(Struct, frozen=True):
    """This body is too much work for an event loop: resume in a thread, now and up to the `Forward`."""


class Fetch(Struct, frozen=True):
    """Read these keys from the shared store, and resume with the records."""

    keys: list[bytes]


class Wait(Struct, frozen=True):
    """Wait for another request's answer, and resume with whether that was possible."""

    seconds: float  # at most
    when_over: Callable[[Callable[[], None]], None]  # takes a function, to be called once from any thread


class Forward(Struct, frozen=True):
    """Call the gateway."""

    body: bytes | None = None  # None for the body as sent
    headers: dict[str, str] = {}  # to set, by lower-case name


Step = Offload | Fetch | Wait | Forward


class Verdict(Enum):
    """What to do with the gateway's answer."""

    PASS = auto()  # send it on, with whatever of it was held
    HOLD = auto()  # keep it from the client, and ask again with its next chunk
    RETRY = auto()  # drop it, and call the gateway once more
