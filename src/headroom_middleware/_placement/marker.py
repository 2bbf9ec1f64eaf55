"""A marker, and the blocks that can carry one."""

from typing import NamedTuple

from .._prompt.chain import Chain
from .._prompt.model import Carrier

MAX_MARKERS = 4


class Marker(NamedTuple):
    position: int
    ttl: int
    reason: str
    chance: float | None = None  # that the prefix comes back within `ttl`


class Sites:
    """Where this request can take a marker."""

    def __init__(self, chain: Chain, respell: bool, top_level: bool) -> None:
        self._blocks, self._respell = chain.blocks, respell
        last = len(chain.blocks) - 1
        # The top-level marker lands on the last block, and so marks a string without respelling it.
        in_string = last >= 0 and chain.blocks[last].carrier is Carrier.STRING
        self.top_level = last if top_level and in_string and not respell else None

    def at_or_before(self, position: int) -> int:
        """The nearest position that can carry a marker, or -1."""
        while position >= 0 and position != self.top_level:
            carrier = self._blocks[position].carrier
            if carrier and (self._respell or carrier is not Carrier.STRING):
                break
            position -= 1
        return position
