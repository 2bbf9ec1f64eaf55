"""What to do about a miss, in one sentence."""

from ..._model.recall import Recall
from ..._model.result import Drift, Finding
from ..drift import IMAGES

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


def drift_advice(drift: Drift) -> str:
    if drift.volatile_kind:
        return f"Move the {drift.volatile_kind} on line {drift.line} of {drift.path} into the latest user message."
    if drift.path == IMAGES:
        return "Nothing to do: a conversation's first image has its history written anew."
    return _DRIFT_ADVICE[drift.cause].format(path=drift.path)


def first_seen_advice(recall: Recall, findings: tuple[Finding, ...]) -> str:
    """Requests of one turn have no conversation to drift from, so these two faults show only here."""
    chain, tools = recall.chain, recall.chain.prompt.tools
    if findings and recall.sent_blocks < chain.head:
        found = findings[0]
        return f"If the {found.kind} in {found.path} differs between requests, move it into the user message."
    if tools and chain.tools is not tools.stable and not recall.sent_blocks:
        return "These tools went unsorted: if their order differs between requests, let the middleware sort them."
    return "Nothing to do: no earlier request left a prefix to reuse."


def unmarked_advice(recall: Recall, whose: str) -> str:
    end = recall.sent_blocks - 1
    if whose == "middleware" and recall.chain.blocks[end].carrier is None:
        return _NOWHERE_ADVICE.format(path=recall.chain.path(end))
    return _UNMARKED_ADVICE.get(whose, "")


def provider_advice(recall: Recall) -> str:
    if recall.chain.prompt.call.model.vendor is None and recall.chain.rules.style == "automatic":
        return "If this model is Claude under another name, set model_aliases; if not, check that its host caches."
    return "Send a conversation to one deployment, by its affinity key; failing that, the provider evicted it."
