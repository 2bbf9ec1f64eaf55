"""A marker, and the blocks that can carry one."""

from collections.abc import Iterable

from ..._model.chain import Chain

MAX_MARKERS = 4

# A position that should be marked, why, and the chance that its prefix comes back, where that is the reason.
Wish = tuple[int, str, float | None]


class Sites:
    """Where this request can take a marker."""

    __slots__ = ("_blocks", "_usable", "top_level")

    def __init__(self, chain: Chain, respell: bool) -> None:
        self._blocks = blocks = chain.blocks
        self._usable = ("block", "message", "string") if respell else ("block", "message")
        # The top-level marker lands on the last block, and so marks a string without respelling it.
        by_field = not respell and chain.api.top_level_marker and blocks and blocks[-1].carrier == "string"
        self.top_level = len(blocks) - 1 if by_field else None

    def at_or_before(self, position: int) -> int:
        """The nearest position that can carry a marker, or -1."""
        while position >= 0 and self._blocks[position].carrier not in self._usable and position != self.top_level:
            position -= 1
        return position

    def grant(self, wishes: Iterable[Wish], last: int, most: int = MAX_MARKERS) -> dict[int, Wish]:
        """The first wishes that lie no further than `last`, by the site that each gets."""
        granted: dict[int, Wish] = {}
        blocks, usable = self._blocks, self._usable
        for wish in wishes:
            if (site := wish[0]) in granted or not 0 <= site <= last:
                continue
            if blocks[site].carrier not in usable and ((site := self.at_or_before(site)) < 0 or site in granted):
                continue
            granted[site] = wish
            if len(granted) == most:
                break
        return granted
