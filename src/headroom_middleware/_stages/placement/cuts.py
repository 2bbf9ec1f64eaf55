"""Divide a prompt where its parts may have different futures, and name the kind of each part."""

from ..._memory.ledger import Ledger
from ..._model.chain import Chain
from ..._model.plan import Cut, Outlook
from ..._model.prompt import SHORT_TTL
from ..._model.recall import Recall
from ..._model.records import HABITS, Visit
from ..._model.request import Policy, Request
from .sites import Sites

_ESTABLISHED = 24  # uses after which a prefix is a family of its own, and no longer borrows from its parent

# The kinds of the last blocks, the very last first.
_QUICK_TURN = ("quick turn 0", "quick turn 1")
_SLOW_TURN = ("slow turn 0", "slow turn 1")
_OPENING = ("opening 0", "opening 1", "opening 2")
_UNSEEN_HISTORY = ("unseen history 0", "unseen history 1", "unseen history 2")


def habit_keys(request: Request, chain: Chain, policy: Policy) -> list[bytes]:
    """What `foresee` would want of a shared store: every family that the request can turn out to be in."""
    if not _learns(chain, policy):
        return []
    return [HABITS + family for family in (chain.shape, *chain.head_ends.values())]


def foresee(request: Request, recall: Recall, policy: Policy, ledger: Ledger) -> Outlook:
    chain = recall.chain
    if not _learns(chain, policy):
        return Outlook([])
    known = [at for at in chain.head_ends if at in recall.links]
    families = _families(recall, known)

    sites = Sites(chain, policy)
    kinds: dict[int, str] = {}
    for position, kind in _kinds(recall, known[-1] if known else None):
        if (site := sites.at_or_before(position)) is not None:
            kinds.setdefault(site, kind)

    cuts, covered = [], 0
    for position in sorted(kinds):
        size = chain.size_through(position)
        visit = Visit(families, kinds[position], max(size - covered, 0))
        evidence = ledger.evidence(visit)
        habit = ledger.habit(visit, evidence, recall.now) if position >= recall.live_blocks else None
        cuts.append(Cut(position, size, visit, evidence, habit))
        covered = size
    return Outlook(cuts)


def _learns(chain: Chain, policy: Policy) -> bool:
    return policy.settings.placement == "adaptive" and chain.rules.style != "automatic"


def _families(recall: Recall, known: list[int]) -> tuple[bytes, ...]:
    """A family is the deepest part of the head that was sent before. A head that is all new has only its shape."""
    chain = recall.chain
    established = [at for at in known if recall.links[at].uses >= _ESTABLISHED]
    parent = chain.head_ends[established[-1]] if established else chain.shape
    if known[-1:] == established[-1:]:
        return (parent,)
    return parent, chain.head_ends[known[-1]]


def _kinds(recall: Recall, known_head: int | None) -> list[tuple[int, str]]:
    """Positions with their kinds. Where two fall on one site, the first wins."""
    chain, sent, tail = recall.chain, recall.sent_blocks, recall.chain.tail
    kinds = []
    for at in chain.head_ends:
        if at == known_head:
            kinds.append((at, f"known head {min(at, 8)}"))
        elif known_head is None or at > known_head:
            kinds.append((at, f"new head {min(at, 8)}"))
    last: tuple[str, ...]
    if recall.continues:
        gap = (recall.now - recall.links[sent - 1].sent_at) / recall.turns_since
        last = (_QUICK_TURN if gap <= SHORT_TTL else _SLOW_TURN)[: recall.open_ends]
    else:
        last = _UNSEEN_HISTORY if recall.turns_since else _OPENING
        if sent > chain.head:
            kinds.append((sent - 1, "shared opening"))
    first = max(sent, chain.head)
    kinds += zip(range(tail, first - 1, -1), last, strict=False)
    if last is _OPENING and (earlier := range(first, tail - len(last) + 1)[:8]):
        # A document, say, with any number of small blocks after it.
        kinds.append((max(earlier, key=lambda at: chain.size_through(at) - chain.size_before(at)), "opening bulk"))
    return kinds
