"""Divide a prompt where its parts may have different futures, and learn the future of each kind of part."""

from hashlib import sha256
from typing import NamedTuple

from .._detectors.reuse import Reuse
from .._prompt.model import LONG_TTL, SHORT_TTL
from .._response.usage import Usage
from .._stores.memory import Memory
from .._stores.records import HABITS, TALLY_SCALES, Habits, Link, Tally, Visit, Writes
from .habits import Habit, count_read, count_return, count_use, estimate
from .marker import Sites

_ESTABLISHED = 24  # uses after which a prefix is a family of its own, and no longer borrows from its parent


class Cut(NamedTuple):
    position: int
    visit: Visit
    habit: Habit | None  # None where the provider holds the prefix already


def family_keys(reuse: Reuse) -> list[bytes]:
    """Every family that the request can turn out to be in."""
    return [_shape_family(reuse), *(HABITS + reuse.chain.link(at) for at in reuse.head_positions)]


def find_cuts(reuse: Reuse, sites: Sites, memory: Memory) -> list[Cut]:
    chain = reuse.chain
    known = [at for at in reuse.head_positions if at in reuse.links]
    # A family is the deepest part of the head that was sent before: as near to "an application" as we can tell.
    established = [at for at in known if reuse.links[at].uses >= _ESTABLISHED]
    families: tuple[bytes, ...] = (HABITS + chain.link(established[-1]) if established else _shape_family(reuse),)
    if known and known[-1:] != established[-1:]:
        families += (HABITS + chain.link(known[-1]),)

    kinds: dict[int, str] = {}
    for position, kind in _kinds(reuse, known[-1] if known else -1):
        if (site := sites.at_or_before(position)) >= 0:
            kinds.setdefault(site, kind)

    records = [memory.get(family, Habits) for family in families]
    cuts, covered = [], 0
    for position, kind in sorted(kinds.items()):
        size = chain.size(position)
        habit = None
        if position > reuse.live:
            habit = Habit()
            for record in filter(None, records):
                habit = estimate(record.tallies.get(kind), reuse.now, size - covered, habit)
        cuts.append(Cut(position, Visit(families, kind, size - covered), habit))
        covered = size
    return cuts


def _kinds(reuse: Reuse, known_head: int) -> list[tuple[int, str]]:
    chain, seen, tail = reuse.chain, reuse.seen, reuse.chain.tail
    kinds = [
        (at, f"{'known' if at == known_head else 'new'} head {min(at, 8)}")
        for at in reuse.head_positions
        if at >= known_head
    ]
    if reuse.continues:
        gap = (reuse.now - reuse.links[seen].seen) / reuse.turns_since
        situation, ends = "quick turn" if gap <= SHORT_TTL else "slow turn", 2
    else:
        situation, ends = "unseen history" if reuse.turns_since else "opening", 3
        if seen >= chain.head:
            kinds.append((seen, "shared opening"))
    first = max(seen + 1, chain.head)
    kinds += [(tail - back, f"{situation} {back}") for back in range(ends) if tail - back >= first]
    if not reuse.continues and not reuse.turns_since and tail - ends >= first:
        # A document, say, with any number of small blocks after it.
        largest = max(range(first, tail - ends + 1)[:8], key=lambda at: chain.size(at) - chain.size(at - 1))
        kinds.append((largest, "opening bulk"))
    return kinds


def _shape_family(reuse: Reuse) -> bytes:
    """For a head that nobody has sent before, its outline is all that there is to go by."""
    chain = reuse.chain
    tools = len(chain.prompt.tools.marks) if chain.prompt.tools else 0
    return HABITS + sha256(b"%b %d %d" % (chain.root, tools, chain.head)).digest()[:12]


def learn(
    reuse: Reuse, cuts: list[Cut], followed: list[tuple[int, Link]], usage: Usage, memory: Memory, writes: Writes
) -> None:
    """Count this request's uses, and the returns that it is. A return counts whether or not we had marked it."""
    increments: dict[tuple[tuple[bytes, ...], str], list[float]] = {}

    def sums(visit: Visit) -> list[float]:
        return increments.setdefault((visit.families, visit.kind), [0.0] * len(TALLY_SCALES))

    for cut in cuts:
        count_use(sums(cut.visit), cut.visit.weight)
    for position, link in followed:
        assert link.visit is not None
        age = max(0.0, reuse.now - link.seen)
        # Turns that other workers served in between kept the entry alive.
        gap = age / reuse.turns_since if reuse.continues and position >= reuse.chain.head else age
        if usage.read is not None and link.lifetime:
            kept = usage.read >= reuse.tokens(position, usage)[0] * (0.9 if link.exact else 0.5)
            if kept:
                gap = min(gap, link.lifetime)
            if position <= reuse.live and (kept or usage.write):
                count_read(sums(link.visit), link.visit.weight, kept=kept)
        count_return(sums(link.visit), link.visit.weight, gap, age)
    if _read_unseen_history(reuse, usage):
        gap = LONG_TTL if usage.long_write else SHORT_TTL
        for cut in cuts:
            if cut.position > reuse.seen:
                count_return(sums(cut.visit), cut.visit.weight, gap, None)

    for (families, kind), added in increments.items():
        for family in families:
            _add(writes.increments.setdefault(family, Habits({})), kind, Tally(reuse.now, added))
    for family, increment in writes.increments.items():
        record = memory.get(family, Habits)
        updated = record or Habits({})
        for kind, tally in increment.tallies.items():
            _add(updated, kind, tally)
        memory.put(family, updated, None, busy=record is not None)


def _add(habits: Habits, kind: str, tally: Tally) -> None:
    known = habits.tallies.get(kind)
    habits.tallies[kind] = known.plus(tally) if known else tally


def _read_unseen_history(reuse: Reuse, usage: Usage) -> bool:
    """Whether the provider read turns that we never saw. Another worker marked them, and it paid."""
    if not usage.read or reuse.continues or not reuse.turns_since or usage.several_passes:
        return False
    known, answered = (reuse.tokens(at, usage)[0] for at in (reuse.seen, reuse.chain.turn_ends(1)[0]))
    return usage.read > (known + max(answered, known * 1.1)) / 2
