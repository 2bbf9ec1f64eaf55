"""Gather what has been learned that bears on one request."""

from ..._memory.in_flight import InFlight
from ..._memory.ledger import Ledger
from ..._model.chain import Chain
from ..._model.habits import Habit
from ..._model.plan import Cut, Outlook
from ..._model.recall import Recall
from ..._model.records import HABITS, Visit
from ..._model.request import Policy, Request
from .kinds import QUICK_TURN, SLOW_TURN, divide
from .sites import Sites

_UNREADABLE_SECONDS = 0.5  # an entry can be read once its answer has begun, and none begins sooner
_LONG_CONVERSATION = 16
_RELIABLE = 0.9  # the share of a caller's entries that must be kept, for its bills to speak for other callers


def habit_keys(request: Request, chain: Chain, policy: Policy) -> list[bytes]:
    """What `foresee` would want of a shared store: every family that the request can turn out to be in."""
    if not _learns(chain, policy):
        return []
    return [HABITS + family for family in (chain.shape, *chain.head_ends.values())]


def foresee(
    request: Request, recall: Recall, policy: Policy, ledger: Ledger, in_flight: InFlight | None = None
) -> Outlook | None:
    chain, now = recall.chain, recall.now
    if not _learns(chain, policy):
        return None
    families, visits = divide(recall, Sites(chain, policy))
    retention_name, head_kept, history_kept = families[0] + request.caller.id, 1.0, 1.0
    if retention := ledger.accounts.retention(retention_name):
        head_kept, history_kept = retention.head.chance_kept(now), retention.history.chance_kept(now)
    account_names = _account_names(request, recall, shared=min(head_kept, history_kept) >= _RELIABLE)
    strategy = ledger.accounts.strategy(account_names)
    entries = _live_entries(recall) if strategy == "learned" else _learned_entries(recall)

    cached_blocks = max(entries) + 1 if entries else 0
    cuts = []
    for position, visit in visits.items():
        evidence, habit = ledger.evidence(visit), None
        if position >= cached_blocks:
            habit = ledger.habit(visit, evidence, now)
            kept = head_kept if position < chain.head else history_kept
            if kept < 1:
                habit = Habit(kept * habit.short, kept * habit.long)
        cuts.append(Cut(position, chain.size_through(position), visit, evidence, habit))

    being_written = in_flight.pending_blocks(recall.sought, since=now - _UNREADABLE_SECONDS) if in_flight else 0
    later_pause = _later_pause(recall, cuts, ledger)
    return Outlook(
        cuts, entries, later_pause, being_written, retention_name, head_kept, history_kept, account_names, strategy
    )


def _learns(chain: Chain, policy: Policy) -> bool:
    if chain.prompt.call.warm_up:  # its prefix is for others to read, and says nothing of how they behave
        return False
    return policy.settings.placement == "adaptive" and chain.rules.style != "automatic" and not chain.api.always_marks


def _account_names(request: Request, recall: Recall, shared: bool) -> list[bytes]:
    """The caller's own account comes before the one that all share, so that nobody else can decide its bill.

    A prompt that is always new has no lasting application, but it has a shape.
    """
    shape, caller = recall.chain.shape, request.caller.id
    if recall.application is None:
        return [shape + caller, shape] if shared else [shape + caller]
    application = shape + recall.application.encode()  # the shape names the upstream account and the model too
    return (
        [application + caller, application, shape + caller, shape] if shared else [application + caller, shape + caller]
    )


def _live_entries(recall: Recall) -> dict[int, int]:
    return {at: link.lifetime for at, link in recall.links.items() if at < recall.live_blocks and link.lifetime}


def _learned_entries(recall: Recall) -> dict[int, int]:
    """What the provider would hold, had the learned strategy been followed."""
    entries = {}
    for at, link in recall.links.items():
        lifetime = link.lifetime if link.learned_lifetime is None else link.learned_lifetime
        if lifetime and recall.now - link.sent_at <= lifetime:
            entries[at] = lifetime
    return entries


def _later_pause(recall: Recall, cuts: list[Cut], ledger: Ledger) -> float:
    last = cuts[-1] if cuts else None
    if last is None or last.habit is None:
        return 0.0
    if last.visit.kind == QUICK_TURN[0]:
        return last.habit.late
    turn = Visit(last.visit.families, QUICK_TURN[0], last.visit.weight)
    chance = ledger.habit(turn, ledger.evidence(turn), recall.now).late
    if last.visit.kind == SLOW_TURN[0]:
        turns = len(recall.chain.prompt.history.turn_ends)
        chance += (1 - chance) * turns / (turns + _LONG_CONVERSATION)
    return chance
