"""Whether an error is worth a second try, and which edits to blame if that passes."""

import re

from ..._model.errors import Suspicion
from .reading import ErrorText

_FILTER = re.compile(
    r"content[ _-]?(?:filter|policy|management|moderation|safety|exists risk)|guardrail|moderation|flagged|jailbreak"
    r"|responsible[ _]?ai|(?:usage|safety|acceptable use)[ _-]?(?:polic|system|filter|violation|setting|check|reason)"
    r"|policy[ _-]?violation|violat\w+ (?:\w+ ){0,3}polic|prompt[ _-]?(?:injection|shield|attack)|\bbanned\b"
    r"|(?:prohibited|inappropriate|harmful|unsafe|sensitive)[ _-]?(?:content|words)|data_?inspection|invalid_prompt"
    r"|blocked (?:by|due to|for)|(?:prompt|content|request|input|output) (?:was |is |has been )?blocked|hooks? failed",
    re.IGNORECASE,
)
# A verdict, unlike a list of the guardrails that ran.
_FILTER_KEYS = re.compile(r"^(?:filtered|flagged|blocked$|block_?reason|guardrail_?(?:name|action|response))", re.I)
# Counts that a provider gives only for work done, and output that only a model can have made.
_COUNT_KEYS = re.compile(r"(?:input|output|prompt|completion|candidates|total)_?token(?:s|_?count)", re.IGNORECASE)
_OUTPUT_KEYS = frozenset({"failed_generation", "finish_reason", "finishReason", "stop_reason", "stopReason"})
_BAD_OUTPUT = re.compile(r"failed_generation|tool_use_failed|json_validate_failed|output_parse_failed")

# The most particular first: a complaint about a lifetime names `cache_control` too.
_FIELDS = {
    "long_ttl": re.compile(r"\bttl\b"),
    "markers": re.compile(r"\b(?:cache_control|cachePoint)\b"),
    "breakpoints": re.compile(r"\bprompt_cache_breakpoint\b"),
    "cache_key": re.compile(r"\bprompt_cache_key\b"),
    "include_usage": re.compile(r"\b(?:stream_options|include_usage)\b"),
}
_WANTED_A_STRING = re.compile(r"string_type|type_error\.str|(?:valid|be a|expected|type) [`'\"]?str(?:ing)?\b", re.I)
_MAKE_LISTS = ("respelled", "split_text")
_BEYOND_MARKING = ("long_ttl", "include_usage")  # a host that takes our other edits may well refuse these


def suspect(error: ErrorText, edits: tuple[str, ...]) -> Suspicion | None:
    """None if a second try could get around a guardrail, or be billed again."""
    if _filter_spoke(error) or _model_ran(error):
        return None
    return Suspicion(error.kind, _blamed(error.text, edits))


def _filter_spoke(error: ErrorText) -> bool:
    return bool(_FILTER.search(error.text)) or any(
        each.value and _FILTER_KEYS.search(each.key) for each in error.members
    )


def _model_ran(error: ErrorText) -> bool:
    for member in error.members:
        counts_tokens = not isinstance(member.value, str) and _COUNT_KEYS.fullmatch(member.key)
        if member.value and (counts_tokens or member.key in _OUTPUT_KEYS):
            return True
    return bool(_BAD_OUTPUT.search(error.text))


def _blamed(text: str, edits: tuple[str, ...]) -> tuple[str, ...]:
    """The least that explains the error. If that was too little, the next refusal blames more."""
    lists = tuple(edit for edit in edits if edit in _MAKE_LISTS)
    if lists and _WANTED_A_STRING.search(text):
        return lists
    for edit, field in _FIELDS.items():
        if edit in edits and field.search(text):
            return (edit,)
    if further := tuple(edit for edit in edits if edit in _BEYOND_MARKING):
        return further
    # To pause the sorting would change every live prefix, so it is blamed last.
    return tuple(edit for edit in edits if not edit.endswith("_order")) or edits
