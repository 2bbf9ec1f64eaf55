"""Count a request's uses of its prefixes, and the returns that it is. A return counts whether or not we marked it."""

from ..._memory.ledger import Ledger
from ..._model.decision import Decision
from ..._model.habits import Counts
from ..._model.plan import Return, Written
from ..._model.prompt import LONG_TTL, SHORT_TTL
from ..._model.recall import Recall
from ..._model.records import Writes
from ..._model.usage import Usage


def learn(decision: Decision, written: Written, usage: Usage, ledger: Ledger, writes: Writes) -> None:
    recall, cuts = decision.recall, decision.outlook.cuts
    returned_to = [ledger.evidence(each.visit) for each in written.returns]
    visits = [cut.visit for cut in cuts] + [each.visit for each in written.returns]
    touched = zip(visits, [cut.evidence for cut in cuts] + returned_to, strict=True)
    due = [(visit, evidence) for visit, evidence in touched if ledger.open(visit, evidence, recall.now, writes)]

    for cut in cuts:
        cut.evidence.counts.used += cut.visit.weight
    for each, evidence in zip(written.returns, returned_to, strict=True):
        _count_return(recall, each, usage, evidence.counts)
    if not recall.continues and recall.read_unseen_turns(usage):  # another worker marked the like, and it paid
        for cut in cuts:
            if cut.position >= recall.sent_blocks and usage.long_write:
                cut.evidence.counts.late += cut.visit.weight
            elif cut.position >= recall.sent_blocks:
                cut.evidence.counts.soon += cut.visit.weight
    for visit, evidence in due:
        ledger.settle(visit, evidence, writes)


def _count_return(recall: Recall, returned: Return, usage: Usage, counts: Counts) -> None:
    position, link, weight = returned.position, returned.link, returned.visit.weight
    gap = age = max(0.0, recall.now - link.sent_at)
    if recall.turns_since > 1 and position >= recall.chain.head:
        gap /= recall.turns_since  # turns that other workers served in between kept the entry alive
    if usage.read is not None and link.lifetime:
        expected = position < recall.live_blocks
        tokens = link.tokens or recall.tokens_through(position, usage)
        if usage.read >= tokens * (0.9 if link.exact else 0.5):
            gap = min(gap, link.lifetime)
            if expected:
                counts.kept += weight
        elif expected and usage.write:
            counts.kept += weight * usage.read / tokens
            counts.lost += weight * (1 - usage.read / tokens)
    if gap <= SHORT_TTL:
        counts.soon += weight
        counts.undone += weight
        counts.undone_age += weight * age
    elif gap <= LONG_TTL:
        counts.late += weight
