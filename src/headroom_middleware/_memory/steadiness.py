"""Which volatile-looking values are still worth reporting."""

from cachetools import LRUCache

from .._model.result import Finding

STEADY_AFTER = 20  # requests with the same value in the same place
_CAPACITY = 4096


class Steadiness:
    """Local to the process, and keyed by hashes: it holds no text. Not thread-safe."""

    def __init__(self) -> None:
        self._sightings: LRUCache[int, int] = LRUCache(_CAPACITY)
        self._warned: LRUCache[int, bool] = LRUCache(_CAPACITY)

    def unsteady(self, findings: list[Finding]) -> tuple[Finding, ...]:
        return tuple(found for found in findings if self._sightings.get(_value(found), 0) < STEADY_AFTER)

    def commit(self, findings: list[Finding]) -> list[Finding]:
        """Count these sightings, and return the ones in a place that has had no warning yet."""
        for value in set(map(_value, findings)):
            self._sightings[value] = self._sightings.get(value, 0) + 1
        unwarned = []
        for found in findings:
            if not self._warned.get(found._place):
                self._warned[found._place] = True
                unwarned.append(found)
        return unwarned


def _value(found: Finding) -> int:
    return hash((found.path, found.text))
