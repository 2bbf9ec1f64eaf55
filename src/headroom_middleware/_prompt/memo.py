"""A thread-safe LRU cache, bounded in bytes."""

from collections.abc import Hashable
from operator import itemgetter
from threading import Lock
from typing import Generic, TypeVar

from cachetools import LRUCache

Value = TypeVar("Value")


class Memo(Generic[Value]):
    def __init__(self, capacity: int) -> None:
        self._entries: LRUCache[Hashable, tuple[Value, int]] = LRUCache(capacity, itemgetter(1))
        self._largest = capacity // 2
        self._lock = Lock()

    def get(self, key: Hashable) -> Value | None:
        with self._lock:
            entry = self._entries.get(key)
        return entry[0] if entry else None

    def put(self, key: Hashable, value: Value, weight: int) -> None:
        if weight <= self._largest:
            with self._lock:
                self._entries[key] = value, weight
