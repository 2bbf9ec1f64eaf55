"""A model, and how its cache behaves."""

from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from typing import Literal

WRITE_PRICES = {300: 1.25, 1800: 1.25, 3600: 2.0, 43200: 2.5}  # multiples of the input price, by lifetime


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


@dataclass(frozen=True)
class Model:
    name: str
    vendor: Literal["anthropic", "openai", "google"] | None  # "openai" only for the models that OpenAI hosts
    family: str
    version: tuple[int, int] = (0, 0)
    claude_rules: CacheRules = CacheRules("markers", minimum=1024)

    @cached_property
    def digest(self) -> bytes:
        return sha256(self.name.encode()).digest()[:8]
