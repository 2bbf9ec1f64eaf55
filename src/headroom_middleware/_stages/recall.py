"""What a request shares with earlier ones in its account, and what of that the provider should still hold."""

from collections.abc import Mapping, Sequence
from itertools import chain as concatenate

from .._memory.table import Table
from .._model.chain import Chain
from .._model.records import LINK, Link
from .._model.usage import Usage

LOOKBACK = 20  # blocks that Claude searches behind a marker

# A request looks up a bounded number of its links, wherever a shared prefix is likely to end.
_FIRST_BLOCKS = 12
_LAST_BLOCKS = 24
_TURNS = 8
_LOCAL_TURNS = 128  # this process's own memory is cheap to ask
_BYTES_PER_TOKEN = 4
_MOMENT = 2.0  # seconds
_FORKS_RECALLED = 6 * 3600


class Reuse:
    def __init__(self, chain: Chain, table: Table[Link], now: float) -> None:
        self.chain, self.table, self.now = chain, table, now
        self.sought = dict(chain.head_ends)  # the links looked up, by position
        self.links: dict[int, Link] = {}  # those found, as they were before this request
        self.written: dict[int, Link] = {}  # as this request leaves them
        self.seen = -1  # the deepest position sent before
        self.live = -1  # the deepest at which the provider should hold an entry
        self.turns_since = 0  # answers that the model gave after `seen`
        self.continues = False  # whether this is a later turn of a conversation that we have seen
        self.open_ends = 2  # of such a turn: at how many of its last blocks the next request may part from it
        self.routine = False  # a plain next turn in a busy application: it is not counted, and little of it is recorded
        self.forks = False  # whether it goes on from elsewhere than the end of its last request

    def keys(self) -> list[bytes]:
        positions = concatenate(self.chain.head_ends, self._last_positions(), self._earlier_positions(_TURNS))
        return [LINK + self.chain.link(at) for at in positions]

    def _last_positions(self) -> range:
        """Deepest first, as are the earlier ones."""
        end = len(self.chain.blocks)
        return range(end - 1, max(self.chain.head, end - _LAST_BLOCKS) - 1, -1)

    def _earlier_positions(self, most_turns: int) -> list[int]:
        head, recent = self.chain.head, len(self.chain.blocks) - _LAST_BLOCKS
        turns = {*self.chain.turn_ends(most_turns), *(at - 1 for at in self.chain.turn_ends(_TURNS))}
        return sorted((at for at in {*turns, *range(head, head + _FIRST_BLOCKS)} if head <= at < recent), reverse=True)

    def recall(self) -> None:
        chain = self.chain
        lapsed = False  # an entry is of no use once one before it has lapsed
        for at, key in chain.head_ends.items():
            if link := self.table.get(key):
                self.links[at], self.seen = link, at
                if link.lifetime and not (lapsed := lapsed or self.now - link.cached_at > link.lifetime):
                    self.live = at
        if self._recall_history(self._last_positions(), lapsed) and len(chain.blocks) - chain.head > _LAST_BLOCKS:
            self._recall_history(self._earlier_positions(_LOCAL_TURNS), lapsed)
        self.turns_since = chain.turns_from(self.seen + 1, _TURNS)
        self.continues = self.seen >= chain.head and self.turns_since > 0
        if self.continues:
            self._size_up_turn(self.links[self.seen], self.links.get(chain.head - 1))

    def _size_up_turn(self, last: Link, head: Link | None) -> None:
        """An application whose conversations only ever grow needs less of each turn remembered."""
        self.forks = not last.whole or last.uses > 1
        if head and not self.forks:
            if not head.forked or self.now - head.forked > _FORKS_RECALLED:
                self.open_ends = 1
            # One such request in every moment is sample enough.
            self.routine = self.live >= self.chain.head and head.lifetime > 0 and abs(self.now - head.sent_at) < _MOMENT

    def _recall_history(self, positions: Sequence[int], lapsed: bool) -> bool:
        """Look as far back as the block before a live entry. Return whether there is further to go."""
        salt, blocks, look_up = self.chain.history_salt, self.chain.blocks, self.table.get
        for at in positions:
            if at < self.live - 1:
                return False
            key = self.sought[at] = salt + blocks[at].digest
            if link := look_up(key):
                self.links[at] = link
                if at > self.seen:
                    self.seen = at
                if at > self.live and not lapsed and link.is_live(self.now):
                    self.live = at
        return True

    def reaches(self, position: int, markers: Mapping[int, int]) -> bool:
        """Whether a request with these markers would find an entry at `position`."""
        style = self.chain.rules.style
        if position in markers or style == "automatic":
            return True
        if style == "markers":
            return any(0 <= at - position < LOOKBACK for at in markers)
        return bool(markers) and self.chain.ends_message(position)

    def tokens(self, position: int, usage: Usage) -> tuple[int, bool]:
        """The tokens up to a position, and whether the provider counted them."""
        link = self.links.get(position)
        if link and link.tokens:
            return link.tokens, link.exact
        size = self.chain.size_through(position)
        if usage.several_passes:  # the count is of more than we sent
            return size // _BYTES_PER_TOKEN, False
        return (usage.input or 0) * size // (self.chain.size_through(len(self.chain.blocks) - 1) or 1), False

    def read_unseen_turns(self, usage: Usage) -> bool:
        """Whether the provider read turns that we never saw, which another worker must have served."""
        if not usage.read or self.turns_since <= self.continues or usage.several_passes:
            return False
        known, answered = (self.tokens(at, usage)[0] for at in (self.seen, self.chain.turn_ends(1)[0]))
        return usage.read > (known + max(answered, known * 1.1)) / 2
