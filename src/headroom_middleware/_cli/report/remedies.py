"""What each remedy asks of the operator, and the remedy of a span that names none."""

from typing import NamedTuple

from .request import Request

NO_REMEDY = "none"
_UNKNOWN = "unknown"


class Remedy(NamedTuple):
    title: str
    action: str  # settings stand between backticks


_REMEDIES = {
    "activate": Remedy("Let the middleware edit", 'Set `mode="active"`.'),
    "split_text": Remedy(
        "Split the text where it varies",
        "Set `split_text=True`, or have the client send the shared text as a block of its own.",
    ),
    "change_prompt": Remedy("Change the prompt", "Keep this part the same, or move what varies to the prompt's end."),
    "hold_cold": Remedy(
        "Let the first request write the cache",
        "Set `hold_cold` to the seconds that a request may wait, or have the client send one request first.",
    ),
    "client_markers": Remedy("Complete the client's markers", 'Set `client_markers="complete"`.'),
    "affinity": Remedy(
        "Keep a conversation on one deployment", "Set `affinity_header`, or route by `Result.affinity_key`."
    ),
    NO_REMEDY: Remedy("No remedy would pay", ""),
}
_FOLLOW_ADVICE = Remedy("Follow the span's advice", "")

# By skip reason: changing the mode would do nothing for these.
OTHER_WAYS_TO_ACTIVATE = {
    "holdout": "Lower `holdout` once the saving is measured.",
    "header_off": "Have the client stop sending `x-headroom: off`.",
    "oauth": 'If these callers pay by the token, set `auth_mode="payg"`.',
    "subscription": 'If these callers pay by the token, set `auth_mode="payg"`.',
    "signed_body": "Put the middleware before whatever signs the request.",
}

# One setting mends these wherever in the prompt the loss starts.
WHOLE_APPLICATION = ("activate", "hold_cold", "client_markers", "affinity")
_OPTIONS = ("split_text", "hold_cold", "client_markers", "affinity")  # which leave an observed request alone
BY_SETTING = ("activate", *_OPTIONS)
_ALSO_ACTIVATE = 'The setting needs `mode="active"` too.'

_BY_CAUSE = {"drift": "change_prompt", "concurrent": "hold_cold", "provider": "affinity"}
_SORTED_AWAY = ("tools_reordered", "schema_reordered")


def describe(remedy: str, skip_reason: str | None = None) -> Remedy:
    described = _REMEDIES.get(remedy, _FOLLOW_ADVICE)
    if remedy == "activate" and skip_reason in OTHER_WAYS_TO_ACTIVATE:
        return Remedy(described.title, OTHER_WAYS_TO_ACTIVATE[skip_reason])
    if remedy in _OPTIONS and skip_reason == "observe":
        return Remedy(described.title, f"{described.action} {_ALSO_ACTIVATE}")
    return described


def infer_remedy(request: Request) -> None:
    """Fill in the remedy and the place of a loss, from the attributes that earlier versions wrote."""
    if request.cause == "drift" and request.path is None:
        request.path, request.line = request.drift_path, request.drift_line
    only_observed = request.skip_reason == "observe" or request.skip_reason in OTHER_WAYS_TO_ACTIVATE
    if only_observed and (request.unmarked_by == "observe" or request.drift_cause in _SORTED_AWAY):
        request.remedy = "activate"
    elif request.unmarked_by == "client":
        request.remedy = "client_markers"
    else:
        request.remedy = _BY_CAUSE.get(request.cause or "", _UNKNOWN)
