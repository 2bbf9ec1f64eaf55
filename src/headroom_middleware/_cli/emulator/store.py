"""The prefixes that a provider holds, and what one request does to them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

_FIRST_SWEEP = 1024
_MOST_KEPT = 250_000  # bounds memory even for a log whose clock stands still


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int  # cached tokens included
    read_tokens: int
    written_by_lifetime: Mapping[int, int]  # seconds -> tokens; empty where writes are free and unreported
    bill: float  # in uncached-token equivalents

    @property
    def written_tokens(self) -> int:
        return sum(self.written_by_lifetime.values())

    @property
    def plain_tokens(self) -> int:
        return self.prompt_tokens - self.read_tokens - self.written_tokens


class Write(NamedTuple):
    prefix: bytes
    lifetime: int
    readable: bool  # a read can end only where a write did


@dataclass(frozen=True, slots=True)
class Receipt:
    """A request that has been billed, with the writes that nobody can read yet."""

    usage: Usage
    writes: Sequence[Write]
    time: float


@dataclass(slots=True)
class Held:
    last_used: float
    lifetime: int
    readable: bool

    def alive(self, now: float) -> bool:
        return now - self.last_used <= self.lifetime


class Store:
    def __init__(self) -> None:
        self._held: dict[bytes, Held] = {}
        self._sweep_at = _FIRST_SWEEP

    def __len__(self) -> int:
        return len(self._held)

    def surviving(self, prefixes: Sequence[bytes], now: float) -> list[Held]:
        """What is held of one prompt, up to the first gap. Whatever lies past a gap is lost with it."""
        run = []
        for prefix in prefixes:
            held = self._held.get(prefix)
            if held is None or not held.alive(now):
                break
            run.append(held)
        for prefix in prefixes[len(run) :]:
            self._held.pop(prefix, None)
        return run

    def write(self, writes: Iterable[Write], now: float) -> None:
        for prefix, lifetime, readable in writes:
            before = self._held.get(prefix)
            self._held[prefix] = Held(now, lifetime, readable or (before is not None and before.readable))
        if len(self._held) >= self._sweep_at:
            self._sweep(now)

    def clear(self) -> None:
        self._held = {}

    def _sweep(self, now: float) -> None:
        alive = [(prefix, held) for prefix, held in self._held.items() if held.alive(now)]
        alive.sort(key=lambda item: item[1].last_used)
        self._held = dict(alive[-_MOST_KEPT:])
        self._sweep_at = max(_FIRST_SWEEP, 2 * len(self._held))
