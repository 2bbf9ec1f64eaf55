"""The prefixes that unanswered requests are about to write."""

from collections.abc import Iterable


class InFlight:
    def __init__(self) -> None:
        self._links: set[bytes] = set()

    def pending_blocks(self, sought: dict[int, bytes]) -> int:
        """How many leading blocks, of a request with these links, another is writing."""
        if not self._links:
            return 0
        return max([position + 1 for position, link in sought.items() if link in self._links], default=0)

    def announce(self, links: Iterable[bytes]) -> None:
        self._links.update(links)

    def withdraw(self, links: Iterable[bytes]) -> None:
        self._links.difference_update(links)
