"""An LRU cache that is capped in bytes, for several threads."""

from collections.abc import Callable, Hashable
from threading import Lock
from typing import Generic, TypeVar

from cachetools import LRUCache

Value = TypeVar("Value")

ENTRY_BYTES = 500  # what an entry weighs by itself, with its key


class Memo(Generic[Value]):
    def __init__(self, capacity: int, weigh: Callable[[Value], int]) -> None:
        self._entries: LRUCache[Hashable, Value] = LRUCache(capacity, lambda value: ENTRY_BYTES + weigh(value))
        self._weigh, self._largest = weigh, capacity // 2 - ENTRY_BYTES
        self._lock = Lock()

    def get(self, key: Hashable) -> Value | None:
        with self._lock:
            return self._entries.get(key)

    def __setitem__(self, key: Hashable, value: Value) -> None:
        with self._lock:
            if self._weigh(value) <= self._largest:
                self._entries[key] = value
            else:  # it would push all the others out
                self._entries.pop(key, None)
