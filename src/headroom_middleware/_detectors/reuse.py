"""What a request shares with earlier ones in its account, and what of that the provider should still hold."""

from collections.abc import Iterator

from .._prompt.chain import Chain
from .._response.usage import Usage
from .._stores.memory import Memory
from .._stores.records import LINK, Link, Visit, Writes

LOOKBACK = 20  # blocks that Claude searches behind a marker

# A request looks up a bounded number of its links, wherever a shared prefix is likely to end.
_HEAD_ENDS = 4
_FIRST_BLOCKS = 12
_LAST_BLOCKS = 24
_TURNS = 8
_NEW_BLOCKS = 4  # remembered at each end of what is new


class Reuse:
    def __init__(self, chain: Chain, now: float) -> None:
        self.chain, self.now = chain, now
        head = chain.head
        self.head_positions = [at for at in range(head) if at < _HEAD_ENDS or at >= head - _HEAD_ENDS]
        self.links: dict[int, Link] = {}  # by position, as they were before this request
        self.seen = -1  # the deepest position sent before
        self.live = -1  # the deepest at which the provider should hold an entry
        self.turns_since = 0  # answers that the model gave after `seen`
        self.written: dict[int, Link] = {}

    @property
    def continues(self) -> bool:
        """Whether this is a later turn of a conversation that we have seen."""
        return self.seen >= self.chain.head and self.turns_since > 0

    def keys(self) -> list[bytes]:
        return [LINK + self.chain.link(at) for at in (*self.head_positions, *self._history_positions())]

    def _history_positions(self) -> Iterator[int]:
        """Deepest first."""
        head, end = self.chain.head, len(self.chain.blocks)
        recent = max(head, end - _LAST_BLOCKS)
        yield from range(end - 1, recent - 1, -1)
        turns = {at - back for at in self.chain.turn_ends(_TURNS) for back in (0, 1)}
        yield from sorted(
            (at for at in {*turns, *range(head, head + _FIRST_BLOCKS)} if head <= at < recent), reverse=True
        )

    def recall(self, memory: Memory) -> None:
        chain, now, links = self.chain, self.now, self.links
        lapsed = False  # an entry is of no use once one before it has lapsed
        for at in self.head_positions:
            if link := memory.get(LINK + chain.link(at), Link):
                links[at], self.seen = link, at
                lapsed = lapsed or (link.lifetime > 0 and not link.is_live(now))
                if not lapsed and link.lifetime:
                    self.live = at
        for at in self._history_positions():
            if at < self.live - 1:
                break
            if link := memory.get(LINK + chain.link(at), Link):
                links[at], self.seen = link, max(self.seen, at)
                if not lapsed and at > self.live and link.is_live(now):
                    self.live = at
        self.turns_since = sum(end >= self.seen for end in chain.turn_ends(_TURNS))

    def new_positions(self) -> list[int]:
        """What is worth remembering of the blocks that nobody has sent before."""
        chain = self.chain
        first, end = max(self.seen + 1, chain.head), len(chain.blocks)
        positions = [at for at in self.head_positions if at not in self.links]
        if self.continues:
            return positions + list(range(max(first, end - 2), end))
        return positions + sorted({*range(first, end)[:_NEW_BLOCKS], *range(first, end)[-_NEW_BLOCKS:]})

    def reaches(self, position: int, markers: dict[int, int]) -> bool:
        """Whether a request with these markers would find an entry at `position`."""
        style = self.chain.prompt.rules.style
        if style == "markers":
            return any(0 <= at - position < LOOKBACK for at in markers)
        return style == "automatic" or position in markers or (bool(markers) and self.chain.ends_message(position))

    def commit(
        self, memory: Memory, writes: Writes, markers: dict[int, int], chooser: str, visits: dict[int, Visit]
    ) -> list[tuple[int, Link]]:
        """Record this request, and return the earlier uses that it followed. `markers` are lifetimes by position."""
        chain, now, rules = self.chain, self.now, self.chain.prompt.rules
        read = self.live
        if read >= 0 and not self.reaches(read, markers):
            held = (at for at, link in self.links.items() if at < read and link.lifetime)
            read = max((at for at in held if self.reaches(at, markers)), default=-1)
        # An entry lasts no longer than the history that it was built on.
        longest = self.links[read].lifetime if read >= chain.head else None
        followed = []
        for at in {*self.links, *self.new_positions(), *markers, *visits}:
            key = LINK + chain.link(at)
            link = Link(now, visit=visits.get(at))
            # Read again: a parallel request may have come in since.
            if old := memory.get(key, Link):
                link.uses, link.tokens, link.exact = old.uses + 1, old.tokens, old.exact
                if at in self.links and old.visit:
                    followed.append((at, old))
            if old and at <= read and old.is_live(now):
                link.lifetime, link.cached = old.lifetime, now
            elif ttl := (rules.lifetime if rules.style == "automatic" else markers.get(at)):
                link.lifetime, link.cached = min(ttl, longest or ttl), now
            elif old and old.is_live(now):
                link.lifetime, link.cached = old.lifetime, old.cached
            else:
                link.unmarked_by = chooser
            self.written[at] = link
            memory.put(key, link, writes, busy=self.continues or at in self.links)
        return followed

    def tokens(self, position: int, usage: Usage) -> tuple[int, bool]:
        """The tokens up to a position, and whether the provider counted them."""
        link = self.links.get(position)
        if link and link.tokens:
            return link.tokens, link.exact
        total = self.chain.size(len(self.chain.blocks) - 1)
        return (usage.input or 0) * self.chain.size(position) // max(total, 1), False

    def correct(self, usage: Usage, markers: dict[int, int], missed: bool) -> None:
        """Let the provider's counts overrule what `commit` assumed."""
        chain, rules = self.chain, self.chain.prompt.rules
        if usage.input is None or usage.several_passes:
            return
        read, last = usage.read or 0, len(chain.blocks) - 1
        counted = {last: usage.input}
        if usage.write and rules.style != "automatic":
            if not markers:  # the gateway behind us marks requests itself
                self.written[last].lifetime = 3600 if usage.long_write else rules.lifetime
                self.written[last].cached = self.now
            elif max(markers) > self.live or missed:
                counted[max(markers)] = read + usage.write
        # With turns that we never saw, the read may have gone past our entry, and so not measure it.
        if read and self.live >= 0 and rules.style != "automatic":
            guess, exact = self.tokens(self.live, usage)
            if not exact and read >= guess / 2 and (read <= guess or not self.turns_since):
                counted.setdefault(self.live, read)

        for at, link in self.written.items():
            if at in counted:
                link.tokens, link.exact = counted[at], True
            elif not link.tokens:
                link.tokens = self.tokens(at, usage)[0]
            if missed and link.tokens > read and rules.style != "automatic":
                link.lifetime = markers.get(at, 0)
            if link.tokens < rules.minimum * (1 if link.exact else 0.5):
                link.lifetime = 0
