"""Compare what the provider read with what it could have read, and say why they differ."""

from msgspec import Struct

from .._model.result import Drift, Finding
from .._model.usage import Usage
from .drift import IMAGES, DriftWatch
from .recall import Reuse

_TRAILING_TOKENS = 32  # providers add a few after the last block, and never cache them
_EXACT, _ROUGH = 0.998, 0.85  # how much of a counted prefix, and of an estimated one, a hit has to cover


class Diagnosis(Struct, frozen=True):
    outcome: str
    cause: str | None = None
    tokens_lost: int | None = None
    advice: str | None = None
    unmarked_by: str | None = None
    idle: float | None = None


_UNKNOWN = Diagnosis("unknown")
_HIT = Diagnosis("hit", tokens_lost=0)

_DRIFT_ADVICE = {
    "model_switch": "Keep a conversation on one model: each has its own cache.",
    "tool_added": "Send the same tools on every turn, or add late ones with defer_loading ({path} is new).",
    "tool_removed": "Send the same tools on every turn, and restrict them with tool_choice ({path} is gone).",
    "tool_edited": "Keep each tool's description and schema fixed during a conversation ({path} changed).",
    "tools_reordered": "Send tools in a fixed order, or let the middleware sort them.",
    "schema_reordered": "Write each tool's schema with its keys in a fixed order.",
    "system_edited": "Keep the system prompt fixed, and move what changes at {path} into the latest user message.",
    "parameter_changed": "Keep {path} the same on every turn of a conversation.",
    "history_edited": "Append to the history instead of rewriting {path}.",
    "history_trimmed": "Trim the history rarely and in large steps, since each trim rewrites all that follows.",
}
_UNMARKED_ADVICE = {
    "observe": "This request was only observed: see headroom.skip.reason, or have the client set markers.",
    "client": "Have the client mark the end of the shared prefix, or send no markers and leave them to the middleware.",
    "middleware": "This prefix went unmarked: see headroom.markers.declined, the settings, and any paused edit.",
    "gateway": "The provider acted on no marker: see that the gateway and its typed models pass cache_control on.",
    "lookback": "Add a marker within 20 blocks of the last cached one, as adaptive placement does.",
}
_NOWHERE_ADVICE = "End the shared prefix in a message's text, since {path} cannot carry a marker."


def diagnose(
    usage: Usage,
    reuse: Reuse,
    watch: DriftWatch,
    markers: dict[int, int],
    chooser: str,
    in_flight: int,
    findings: tuple[Finding, ...],
) -> Diagnosis:
    """`in_flight` is the deepest position that an unanswered request was writing when this one left."""
    if usage.input is None or usage.read is None:
        return _UNKNOWN
    rules, read = reuse.chain.rules, usage.read
    drift = watch.drift if watch.drift and not watch.drift.absorbed else None
    if drift and reuse.read_unseen_turns(usage):
        drift = None  # another worker's request has paid for it

    position = max(reuse.seen, in_flight)
    reusable, exact = reuse.tokens(position, usage)
    enough = reusable * _EXACT if exact else _enough_by_estimate(reuse, position, reusable, usage)
    if drift and watch.previous:
        before = watch.previous.tokens
        reusable = max(reusable, before or reuse.tokens(len(reuse.chain.blocks) - 1, usage)[0])
        enough = reusable * (_EXACT if before else _ROUGH)
    if reusable > usage.input:
        reusable, enough = usage.input, enough * usage.input / reusable
    if read and (reusable < rules.minimum or read >= enough - rules.rounding - _TRAILING_TOKENS):
        return _HIT

    outcome = "partial" if read else "miss"
    lost = reusable - read if reusable >= rules.minimum else 0
    if usage.input < rules.minimum and not usage.write:
        advice = f"Nothing to do: this model caches prompts from {rules.minimum} tokens."
        return Diagnosis(outcome, "below_minimum", 0, advice)
    if drift:
        return Diagnosis(outcome, "drift", lost, drift_advice(drift))
    if lost and in_flight > reuse.live:
        advice = "Wait for the first response to begin before sending others with the same prefix."
        return Diagnosis(outcome, "concurrent", lost, advice)
    if lost <= rules.rounding:
        return Diagnosis(outcome, "first_seen", 0, _first_seen_advice(reuse, findings))

    # An entry that holds nearly all of what was lost is the one that should have been read.
    most = read + 0.9 * lost
    entries = [at for at, link in reuse.links.items() if link.lifetime and reuse.tokens(at, usage)[0] >= most]
    entry = max(entries, default=None)
    marked_after_us = not markers and usage.write
    if entry is None or not (marked_after_us or reuse.reaches(entry, markers)):
        if entry is None:
            whose = reuse.links[reuse.seen].unmarked_by or chooser
        else:
            whose = "lookback" if rules.style == "markers" and max(markers, default=-1) > entry else chooser
        nowhere = whose == "middleware" and reuse.chain.blocks[reuse.seen].carrier is None
        advice = (
            _NOWHERE_ADVICE.format(path=reuse.chain.path(reuse.seen)) if nowhere else _UNMARKED_ADVICE.get(whose, "")
        )
        return Diagnosis(outcome, "not_marked", lost, advice, unmarked_by=whose)
    if entry > reuse.live:
        lapsed = [
            link for at, link in reuse.links.items() if at <= entry and link.lifetime and not link.is_live(reuse.now)
        ]
        idle, lifetime = min((reuse.now - link.cached_at, link.lifetime) for link in lapsed)
        advice = f"The prefix was idle for {idle:.0f} s and is kept for {lifetime} s: use a longer lifetime if it pays."
        return Diagnosis(outcome, "expired", lost, advice, idle=idle)
    advice = "Send a conversation to one deployment, by its affinity key; failing that, the provider evicted it."
    if reuse.chain.prompt.call.model.vendor is None and rules.style == "automatic":
        advice = "If this model is Claude under another name, set model_aliases; if not, check that its host caches."
    return Diagnosis(outcome, "provider", lost, advice)


def _first_seen_advice(reuse: Reuse, findings: tuple[Finding, ...]) -> str:
    """Requests of one turn have no conversation to drift from, so these two faults show only here."""
    chain, tools = reuse.chain, reuse.chain.prompt.tools
    if findings and reuse.seen < chain.head - 1:
        return (
            f"If the {findings[0].kind} in {findings[0].path} differs between requests, move it into the user message."
        )
    if tools and chain.tools is not tools.stable and reuse.seen < 0:
        return "These tools went unsorted: if their order differs between requests, let the middleware sort them."
    return "Nothing to do: no earlier request left a prefix to reuse."


def _enough_by_estimate(reuse: Reuse, position: int, reusable: int, usage: Usage) -> float:
    """A share worked out from sizes is rough. If an entry should be there, a read is of the entry nearest to it."""
    if position != reuse.live:
        return reusable * _ROUGH
    before = max((at for at, link in reuse.links.items() if at < position and link.lifetime), default=-1)
    return min(reusable * _ROUGH, (reuse.tokens(before, usage)[0] + reusable) / 2)


def drift_advice(drift: Drift) -> str:
    if drift.volatile_kind:
        return f"Move the {drift.volatile_kind} on line {drift.line} of {drift.path} into the latest user message."
    if drift.path == IMAGES:
        return "Nothing to do: a conversation's first image has its history written anew."
    return _DRIFT_ADVICE[drift.cause].format(path=drift.path)
