"""Compare what the provider read with what it could have read, and say why they differ."""

from msgspec import Struct

from ..._memory.tables import Tables
from ..._model.decision import Decision
from ..._model.diagnosis import Diagnosis
from ..._model.recall import Recall
from ..._model.result import Drift
from ..._model.usage import Usage
from .advice import drift_advice, first_seen_advice, provider_advice, unmarked_advice

_TRAILING_TOKENS = 32  # providers add a few after the last block, and never cache them
_EXACT, _ROUGH = 0.998, 0.85  # how much of a counted prefix, and of an estimated one, a hit has to cover

_UNKNOWN = Diagnosis("unknown")
_HIT = Diagnosis("hit", tokens_lost=0)


class _Reusable(Struct, gc=False):
    tokens: int
    enough: float  # the read that counts as all of them


def diagnose(decision: Decision, usage: Usage, tables: Tables) -> Diagnosis:
    if usage.input is None or usage.read is None:
        return _UNKNOWN
    recall, read = decision.recall, usage.read
    rules, drift = recall.chain.rules, recall.continuity.drift
    if drift and (drift.absorbed or recall.read_unseen_turns(usage)):  # or another worker's request has paid for it
        drift = None
    reusable = _reusable(decision, drift, usage)
    if read and (reusable.tokens < rules.minimum or read >= reusable.enough - rules.rounding - _TRAILING_TOKENS):
        return _HIT

    outcome = "partial" if read else "miss"
    lost = reusable.tokens - read if reusable.tokens >= rules.minimum else 0
    if usage.input < rules.minimum and not usage.write:
        advice = f"Nothing to do: this model caches prompts from {rules.minimum} tokens."
        return Diagnosis(outcome, "below_minimum", 0, advice)
    if drift:
        return Diagnosis(outcome, "drift", lost, drift_advice(drift))
    if lost and decision.pending_blocks > recall.live_blocks:
        advice = "Wait for the first response to begin before sending others with the same prefix."
        return Diagnosis(outcome, "concurrent", lost, advice)
    if lost <= rules.rounding:
        return Diagnosis(outcome, "first_seen", 0, first_seen_advice(recall, decision.findings))

    # An entry that holds nearly all of what was lost is the one that should have been read.
    most = read + 0.9 * lost
    entries = [at for at, link in recall.links.items() if link.lifetime and recall.tokens_through(at, usage) >= most]
    entry = max(entries, default=None)
    marked_after_us = not decision.plan.lifetimes and usage.write
    if entry is None or not (marked_after_us or recall.reaches(entry, decision.plan.lifetimes)):
        whose = _left_unmarked_by(decision, entry)
        return Diagnosis(outcome, "not_marked", lost, unmarked_advice(recall, whose), unmarked_by=whose)
    if entry >= recall.live_blocks:
        return _expired(recall, entry, outcome, lost)
    return Diagnosis(outcome, "provider", lost, provider_advice(recall))


def _reusable(decision: Decision, drift: Drift | None, usage: Usage) -> _Reusable:
    recall, total = decision.recall, usage.input or 0
    blocks = max(recall.sent_blocks, decision.pending_blocks)
    tokens = recall.tokens_before(blocks, usage)
    if drift and (previous := recall.continuity.previous):
        tokens = max(tokens, previous.tokens or recall.tokens_before(len(recall.chain.blocks), usage))
        enough = tokens * (_EXACT if previous.tokens else _ROUGH)
    elif recall.counted_before(blocks):
        enough = tokens * _EXACT
    else:
        enough = _enough_by_estimate(recall, blocks, tokens, usage)
    if tokens > total:
        return _Reusable(total, enough * total / tokens)
    return _Reusable(tokens, enough)


def _enough_by_estimate(recall: Recall, blocks: int, tokens: int, usage: Usage) -> float:
    """A share worked out from sizes is rough. If an entry should be there, a read is of the entry nearest to it."""
    if blocks != recall.live_blocks:
        return tokens * _ROUGH
    shorter = max((at + 1 for at, link in recall.links.items() if at + 1 < blocks and link.lifetime), default=0)
    return min(tokens * _ROUGH, (recall.tokens_before(shorter, usage) + tokens) / 2)


def _left_unmarked_by(decision: Decision, entry: int | None) -> str:
    recall, plan = decision.recall, decision.plan
    if entry is None:
        return recall.links[recall.sent_blocks - 1].unmarked_by or plan.chooser
    if recall.chain.rules.style == "markers" and any(at > entry for at in plan.lifetimes):
        return "lookback"
    return plan.chooser


def _expired(recall: Recall, entry: int, outcome: str, lost: int) -> Diagnosis:
    now = recall.now
    lapsed = [link for at, link in recall.links.items() if at <= entry and link.lifetime and not link.is_live(now)]
    latest = min(lapsed, key=lambda link: (now - link.cached_at, link.lifetime))
    idle, lifetime = now - latest.cached_at, latest.lifetime
    advice = f"The prefix was idle for {idle:.0f} s and is kept for {lifetime} s: use a longer lifetime if it pays."
    return Diagnosis(outcome, "expired", lost, advice, idle=idle)
