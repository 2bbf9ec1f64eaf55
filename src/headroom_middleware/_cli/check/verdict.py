"""The whole check: the rounds in order, and what they add up to."""

from contextlib import suppress
from dataclasses import dataclass, field

from .dialects import OUTPUT_TOKENS
from .endpoint import Endpoint, Refusal
from .questions import QUESTIONS, Answer, settle
from .recipe import Plan
from .rounds import REQUESTS, Reason, Round, run_round

_TURN_TOKENS = 60  # all but the prefix

_ADVICE: dict[Reason, str] = {
    "markers_refused": "The request is refused with a cache marker and accepted without. "
    "A gateway's request model may forbid the field, or the host may have caching turned off.",
    "markers_dropped": "The marked prefix was never cached, so a gateway probably drops the marker. "
    "Check the provider's own URL to confirm, and make the gateway pass the field on.",
    "several_deployments": "Requests with one prefix do not all find it, so they probably reach several deployments "
    "or accounts, each with a cache of its own. Keep a conversation on one: see the affinity_header setting.",
    "no_usage": "The answers carry no usage, or no count of cached tokens, so caching cannot be seen here. "
    "Make the gateway pass usage on. vLLM needs --enable-prompt-tokens-details.",
    "false_usage": "The first request claims to read a prefix that nobody had sent, so the usage is not the "
    "provider's own.",
    "never_read": "The prefix was never read. The host may not cache this model, a gateway may put changing text "
    "first, or every request may have reached another deployment.",
}
_ALL_WRITES = " If there is only one, look for a gateway that puts changing text before the prompt."
_HIDDEN_MODEL = (
    "Only a longer, marked prefix was cached, so the name may hide a Claude model. "
    "The middleware needs to know which: map it in model_aliases."
)


@dataclass(frozen=True, slots=True)
class Verdict:
    rounds: list[Round]
    answers: dict[str, Answer] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)

    @property
    def failed(self) -> Round | None:
        return next((each for each in self.rounds if each.reason), None)

    @property
    def reason(self) -> Reason | None:
        return self.failed.reason if self.failed else None

    @property
    def advice(self) -> str | None:
        if not (failed := self.failed) or not failed.reason:
            return None
        advice = _ADVICE[failed.reason]
        if failed.refusal:
            return f"{advice} {failed.refusal}"
        if failed.reason == "several_deployments" and not any(map(failed.has_read, failed.counts)):
            return advice + _ALL_WRITES
        return advice


@dataclass(frozen=True, slots=True)
class Ceiling:
    requests: int
    input_tokens: int
    output_tokens: int


def ceiling(plan: Plan) -> Ceiling:
    """The most that `judge` is billed for. A refused request is not billed, and may be sent again."""
    whole = sum(REQUESTS.values()) + len(QUESTIONS)
    sizes = [(plan.fallback or plan.recipe).prefix_tokens] * whole
    if plan.fallback:
        sizes += [plan.recipe.prefix_tokens] * REQUESTS[False]
    return Ceiling(len(sizes), sum(sizes) + _TURN_TOKENS * len(sizes), OUTPUT_TOKENS * len(sizes))


def judge(endpoint: Endpoint, plan: Plan) -> Verdict:
    plain, remarks = run_round(endpoint, plan.recipe, stream=False), []
    if plan.fallback and plain.reason in ("never_read", "markers_dropped", "no_usage"):
        with suppress(Refusal):  # too long for a small model, say
            again = run_round(endpoint, plan.fallback, stream=False)
            if again.reason in (None, "several_deployments"):
                plain, remarks = again, [_HIDDEN_MODEL]
    if plain.refusal:
        return Verdict([plain])
    rounds = [plain, run_round(endpoint, plain.recipe, stream=True)]
    works = not any(each.reason for each in rounds)
    return Verdict(rounds, settle(endpoint, rounds[-1]) if works else {}, remarks)
