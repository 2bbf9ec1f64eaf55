"""A bounded table in which a flood evicts only its own kind."""

from collections.abc import Callable
from typing import Generic, TypeVar

from cachetools import LRUCache

Value = TypeVar("Value")


class _Tier(LRUCache[bytes, Value]):
    def __init__(
        self, capacity: int, weigh: Callable[[Value], int] | None, evicted: Callable[[bytes, Value], None]
    ) -> None:
        super().__init__(capacity, weigh)
        self._evicted = evicted

    def popitem(self) -> tuple[bytes, Value]:
        key, value = super().popitem()
        self._evicted(key, value)
        return key, value


class Table(Generic[Value]):
    """The latest records, and a second tier for the busy ones among those that later records push out.

    Without `weigh` the tiers are capped by count. Reading needs no lock, and does not keep a record.
    """

    def __init__(self, latest: int, rescued: int, weigh: Callable[[Value], int] | None = None) -> None:
        self._records: dict[bytes, Value] = {}
        self._busy: set[bytes] = set()
        self._latest = _Tier(latest, weigh, self._rescue)
        self._rescued = _Tier(rescued, weigh, self._forget)
        self._weigh, self._largest = weigh, min(latest, rescued) // 2
        self.get: Callable[[bytes], Value | None] = self._records.get

    def put(self, key: bytes, record: Value, busy: bool) -> None:
        if self._weigh and self._weigh(record) > self._largest:  # it would push all the others out
            return
        self._latest[key] = record
        if key in self._rescued:
            del self._rescued[key]
        self._records[key] = record
        if busy:
            self._busy.add(key)
        else:
            self._busy.discard(key)

    def demote(self, key: bytes) -> bool:
        """Return whether the record was busy."""
        was_busy = key in self._busy
        self._busy.discard(key)
        return was_busy

    def _rescue(self, key: bytes, record: Value) -> None:
        if key in self._busy:
            self._rescued[key] = record
        else:
            del self._records[key]

    def _forget(self, key: bytes, record: Value) -> None:
        self._busy.discard(key)
        del self._records[key]
