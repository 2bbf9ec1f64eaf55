"""A model, and how its cache behaves."""

from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from typing import Literal

WRITE_PRICES = {300: 1.25, 1800: 1.25, 3600: 2.0, 43200: 2.5}  # multiples of the input price, by lifetime

Cloud = Literal["bedrock", "vertex"]


@dataclass(frozen=True, slots=True)
class CacheRules:
    """How a provider's cache behaves.

    `markers`: it writes only at a marker. `breakpoints`: at the end of the request and at any marker.
    `automatic`: it keeps every prefix.
    """

    style: Literal["markers", "breakpoints", "automatic"]
    minimum: int = 0
    lifetime: int = 300
    rounding: int = 0
    read_price: float = 0.1
    implicit_write: bool = False
    long_lifetime: bool = True  # the host takes a marker for an hour
    caches: bool = True  # False where this model is known to have no cache on this host


NO_CACHE = CacheRules("automatic", long_lifetime=False, caches=False)


@dataclass(frozen=True)
class Model:
    name: str
    vendor: Literal["anthropic", "openai", "google"] | None  # "openai" leaves out its open models
    family: str
    version: tuple[int, int] | None = None
    line: str | None = None  # Claude's: "opus", "sonnet" and so on
    cloud: Cloud | None = None  # the one that spells names like this
    binds_thinking: bool | None = None  # a thinking block is refused once anything before it changes; None is unknown

    def is_at_least(self, major: int, minor: int = 0) -> bool:
        return self.version is not None and self.version >= (major, minor)

    def is_before(self, major: int, minor: int = 0) -> bool:
        return self.version is not None and self.version < (major, minor)

    @cached_property
    def digest(self) -> bytes:
        return sha256(self.name.encode()).digest()[:8]
