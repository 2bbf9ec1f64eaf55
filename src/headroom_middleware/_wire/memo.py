"""An LRU cache that is capped in bytes, for several threads."""

from collections.abc import Callable, Hashable
from operator import attrgetter
from threading import Lock
from typing import Generic, TypeVar

from cachetools import LRUCache
from msgspec import Struct

Value = TypeVar("Value")

ENTRY_BYTES = 500  # what an entry weighs by itself, with its key


class _Entry(Struct, Generic[Value], gc=False):
    value: Value
    weight: int


class Memo(Generic[Value]):
    def __init__(self, capacity: int, weigh: Callable[[Value], int]) -> None:
        self._entries: LRUCache[Hashable, _Entry[Value]] = LRUCache(capacity, attrgetter("weight"))
        self._weigh = weigh
        self._largest = capacity // 2
        self._lock = Lock()

    def get(self, key: Hashable) -> Value | None:
        with self._lock:
            try:
                return self._entries[key].value
            except KeyError:
                return None

    def __setitem__(self, key: Hashable, value: Value) -> None:
        weight = ENTRY_BYTES + self._weigh(value)
        with self._lock:
            if weight <= self._largest:
                self._entries[key] = _Entry(value, weight)
            else:  # it would push all the others out
                self._entries.pop(key, None)
