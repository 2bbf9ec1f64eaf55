"""Count a request's uses of its prefixes, and the returns that it is. A return counts whether or not we marked it."""

from ..._model.prompt import LONG_TTL, SHORT_TTL
from ..._model.records import Link, Writes
from ..._model.usage import Usage
from ..recall import Reuse
from .cuts import Cut
from .ledger import Ledger


def learn(
    reuse: Reuse, cuts: list[Cut], followed: list[tuple[int, Link]], usage: Usage, ledger: Ledger, writes: Writes
) -> None:
    now, read = reuse.now, usage.read
    uses = [(cut.visit, cut.account) for cut in cuts]
    returns = [(link.visit, ledger.account(link.visit)) for _, link in followed if link.visit]
    due = ledger.open(uses + returns, now, writes)
    for visit, account in uses:
        account.counts.used += visit.weight

    for (position, link), (visit, account) in zip(followed, returns, strict=True):
        counts, weight = account.counts, visit.weight
        gap = age = max(0.0, now - link.sent_at)
        if reuse.turns_since > 1 and position >= reuse.chain.head:
            gap /= reuse.turns_since  # turns that other workers served in between kept the entry alive
        if read is not None and link.lifetime:
            expected = position <= reuse.live
            tokens = link.tokens or reuse.tokens(position, usage)[0]
            if read >= tokens * (0.9 if link.exact else 0.5):
                gap = min(gap, link.lifetime)
                counts.kept += weight * expected
            elif expected and usage.write:
                counts.kept += weight * read / tokens
                counts.lost += weight * (1 - read / tokens)
        if gap <= SHORT_TTL:
            counts.soon += weight
            counts.undone += weight
            counts.undone_age += weight * age
        elif gap <= LONG_TTL:
            counts.late += weight

    if not reuse.continues and reuse.read_unseen_turns(usage):  # another worker marked the like, and it paid
        for cut in cuts:
            if cut.position > reuse.seen and usage.long_write:
                cut.account.counts.late += cut.visit.weight
            elif cut.position > reuse.seen:
                cut.account.counts.soon += cut.visit.weight
    for visit, account in due:
        ledger.settle(visit, account, writes)
