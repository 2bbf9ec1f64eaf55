"""Divide a prompt where its parts may have different futures, and name the kind of each part."""

from msgspec import Struct

from ..._model.chain import Chain
from ..._model.prompt import SHORT_TTL
from ..._model.records import HABITS, Visit
from ..recall import Reuse
from .habits import Habit
from .ledger import Account, Ledger
from .marker import Sites

_ESTABLISHED = 24  # uses after which a prefix is a family of its own, and no longer borrows from its parent

# The kinds of the last blocks, the very last first.
_QUICK_TURN = ("quick turn 0", "quick turn 1")
_SLOW_TURN = ("slow turn 0", "slow turn 1")
_OPENING = ("opening 0", "opening 1", "opening 2")
_UNSEEN_HISTORY = ("unseen history 0", "unseen history 1", "unseen history 2")


class Cut(Struct, gc=False):
    position: int
    size: int  # of the prompt up to here
    visit: Visit
    account: Account
    habit: Habit | None  # None where the provider holds the prefix already


def family_keys(chain: Chain) -> list[bytes]:
    """Every family that the request can turn out to be in."""
    return [HABITS + family for family in (chain.shape, *chain.head_ends.values())]


def find_cuts(reuse: Reuse, sites: Sites, ledger: Ledger) -> list[Cut]:
    chain, links = reuse.chain, reuse.links
    # A family is the deepest part of the head that was sent before: as near to "an application" as we can tell.
    # For a head that nobody has sent before, its shape is all that there is to go by.
    known = established = -1
    for at in chain.head_ends:
        if at in links:
            known = at
            if links[at].uses >= _ESTABLISHED:
                established = at
    families: tuple[bytes, ...] = (chain.head_ends[established] if established >= 0 else chain.shape,)
    if known != established:
        families += (chain.head_ends[known],)

    kinds: dict[int, str] = {}
    for position, kind in _kinds(reuse, known):
        kinds.setdefault(sites.at_or_before(position), kind)
    kinds.pop(-1, None)

    cuts, covered = [], chain.size_through(chain.head - 1) if reuse.routine else 0
    for position in sorted(kinds):
        size = chain.size_through(position)
        visit = Visit(families, kinds[position], max(size - covered, 0))
        account = ledger.account(visit)
        habit = ledger.habit(visit, account, reuse.now) if position > reuse.live else None
        cuts.append(Cut(position, size, visit, account, habit))
        covered = size
    return cuts


def _kinds(reuse: Reuse, known_head: int) -> list[tuple[int, str]]:
    chain, seen, tail = reuse.chain, reuse.seen, reuse.chain.tail
    kinds = []
    if not reuse.routine:
        ends = (at for at in chain.head_ends if at >= known_head)
        kinds = [(at, f"{'known' if at == known_head else 'new'} head {min(at, 8)}") for at in ends]
    last: tuple[str, ...]
    if reuse.continues:
        gap = (reuse.now - reuse.links[seen].sent_at) / reuse.turns_since
        last = (_QUICK_TURN if gap <= SHORT_TTL else _SLOW_TURN)[: reuse.open_ends]
    else:
        last = _UNSEEN_HISTORY if reuse.turns_since else _OPENING
        if seen >= chain.head:
            kinds.append((seen, "shared opening"))
    first = max(seen + 1, chain.head)
    kinds += zip(range(tail, first - 1, -1), last, strict=False)
    if last is _OPENING and (earlier := range(first, tail - len(last) + 1)[:8]):
        # A document, say, with any number of small blocks after it.
        kinds.append((max(earlier, key=lambda at: chain.size_through(at) - chain.size_through(at - 1)), "opening bulk"))
    return kinds
