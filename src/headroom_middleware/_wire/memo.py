"""An LRU cache that is capped in bytes."""

from collections.abc import Callable, Hashable
from threading import Lock
from typing import Any, Generic, TypeVar

from lru import LRU

Value = TypeVar("Value")

_OWN_WEIGHT = 500  # of an entry, with its key


class Memo(Generic[Value]):
    """Thread-safe. `LRU` counts only entries, but the caches that weigh theirs cost a tenth of a request's time."""

    def __init__(
        self, capacity: int, weigh: Callable[[Value], int], evicted: Callable[[Any, Any], object] = lambda *_: None
    ) -> None:
        self._entries: LRU[Hashable, Value] = LRU(capacity // _OWN_WEIGHT + 1)
        self._weights: dict[Hashable, int] = {}
        self._weigh, self._largest, self._room = weigh, capacity // 2, capacity
        self._evicted, self._lock = evicted, Lock()
        self.get: Callable[[Hashable], Value | None] = self._entries.get

    def __setitem__(self, key: Hashable, value: Value) -> None:
        if (weight := _OWN_WEIGHT + self._weigh(value)) > self._largest:  # it would push all the others out
            self.pop(key, None)
            self._evicted(key, value)
            return
        with self._lock:
            self._room += self._weights.get(key, 0) - weight
            self._entries[key], self._weights[key] = value, weight
            while self._room < 0:
                oldest, held = self._entries.peek_last_item()  # type: ignore[misc]
                del self._entries[oldest]  # `popitem` never frees what it returns
                self._room += self._weights.pop(oldest)
                self._evicted(oldest, held)

    def pop(self, key: Hashable, default: None) -> Value | None:
        if key not in self._weights:  # the usual case, which needs no lock
            return default
        with self._lock:
            self._room += self._weights.pop(key, 0)
            return self._entries.pop(key, default)
