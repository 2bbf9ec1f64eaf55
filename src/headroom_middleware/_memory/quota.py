"""At most so many of something in each period."""

from cachetools import LRUCache


class Quota:
    """Counts for the latest `keys` keys. Use it from one thread at a time."""

    def __init__(self, period: float, keys: int) -> None:
        self._period = period
        self._counts: LRUCache[tuple[object, float], int] = LRUCache(keys)

    def take(self, key: object, now: float, most: int) -> bool:
        slot = key, now // self._period
        count = self._counts[slot] = self._counts.get(slot, 0) + 1
        return count <= most
