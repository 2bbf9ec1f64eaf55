"""The prefixes that unanswered requests are about to write."""

from collections import Counter
from collections.abc import Iterable

from .._prompt.chain import Chain


class InFlight:
    """Holds a few links for each request until its response starts. Use under the memory's lock."""

    def __init__(self) -> None:
        self._writers: Counter[bytes] = Counter()

    def deepest(self, chain: Chain, positions: Iterable[int]) -> int:
        if not self._writers:
            return -1
        return max((at for at in positions if chain.link(at) in self._writers), default=-1)

    def enter(self, links: list[bytes]) -> None:
        for link in links:
            self._writers[link] += 1

    def leave(self, links: list[bytes]) -> None:
        for link in links:
            if (others := self._writers.pop(link) - 1) > 0:
                self._writers[link] = others
