"""A thread-safe LRU cache, bounded in bytes, and the fast digest that its keys are made of."""

import secrets
from collections.abc import Hashable
from operator import itemgetter
from threading import Lock
from typing import Generic, TypeVar

from cachetools import LRUCache
from xxhash import xxh3_128_intdigest

Value = TypeVar("Value")

# It can be made to collide. So a key includes the caller, who can then only hurt itself, or the entry keeps its input.
fingerprint, SEED = xxh3_128_intdigest, secrets.randbits(64)


class Memo(Generic[Value]):
    def __init__(self, capacity: int) -> None:
        self._entries: LRUCache[Hashable, tuple[Value, int]] = LRUCache(capacity, itemgetter(1))
        self._largest = capacity // 2
        self._lock = Lock()

    def get(self, key: Hashable) -> Value | None:
        with self._lock:
            try:
                return self._entries[key][0]
            except KeyError:
                return None

    def put(self, key: Hashable, value: Value, weight: int) -> None:
        if weight <= self._largest:
            with self._lock:
                self._entries[key] = value, weight
