"""Claude on Bedrock and Vertex: which models cache there, and on what terms."""

import re
from dataclasses import replace

from .claude import bill_claude
from .claude_markers import has_markers
from .models import Terms, Version, claude_terms, claude_version
from .store import Receipt, Store
from .validation import Json, Refused

_NO_CACHE_ON_BEDROCK = re.compile(r"claude-(?:v\d|instant|3-(?:opus|sonnet|haiku)|3-5-sonnet-20240620)")
_LONGER_MINIMUM_ON_BEDROCK = re.compile(r"claude-(?:opus-4-7|mythos-preview)")


def bill_invoke(store: Store, body: Json, model: str, now: float) -> Receipt:
    _require_version(body)
    if "cache_control" in body:
        raise Refused("cache_control: Extra inputs are not permitted")
    if not caches_on_bedrock(model) and has_markers(body):
        raise unsupported_model()
    return bill_claude(store, body, model, bedrock_terms(model), now)


def bill_vertex(store: Store, body: Json, model: str, now: float, *, caching: bool) -> Receipt:
    _require_version(body)
    if not caching and has_markers(body):
        raise Refused("Prompt caching is disabled for this project.")
    terms = replace(claude_terms(model), sells_hour=not _older_than((4, 0), model))
    return bill_claude(store, body, model, terms, now)


def caches_on_bedrock(claude_model: str) -> bool:
    return not _NO_CACHE_ON_BEDROCK.search(claude_model.lower())


def bedrock_terms(claude_model: str) -> Terms:
    terms = replace(claude_terms(claude_model), sells_hour=not _older_than((4, 5), claude_model))
    return replace(terms, minimum_tokens=4096) if _LONGER_MINIMUM_ON_BEDROCK.search(claude_model.lower()) else terms


def unsupported_model() -> Refused:
    """Bedrock's answer to a marker for a model that does not cache. It names no field."""
    return Refused(
        "You invoked an unsupported model or your request did not allow prompt caching. "
        "See the documentation for more information.",
        status=403,
    )


def _older_than(version: Version, model: str) -> bool:
    """A name that gives no version counts as recent."""
    own = claude_version(model)
    return own is not None and own < version


def _require_version(body: Json) -> None:
    if "anthropic_version" not in body:
        raise Refused("anthropic_version: Field required")
