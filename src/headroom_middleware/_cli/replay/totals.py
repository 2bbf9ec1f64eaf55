"""Add up the bills by model and the losses by cause, in bounded memory."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from headroom_middleware import Result

from ..core import Ending, input_price
from .arms import Outcome
from .log import Entry
from .plans import ARMS, OPTION_ARMS, OPTIONS, Plan

NO_CACHING = "no_caching"

_MOST_MODELS = 200
_MOST_PLACES = 1000


@dataclass
class Bill:
    """Of one model or several. `amounts` are dollars if `priced`, and otherwise uncached-token equivalents."""

    model: str
    priced: bool
    requests: int = 0
    tokens: int = 0
    amounts: dict[str, float] = field(default_factory=lambda: dict.fromkeys([NO_CACHING, *ARMS, *OPTION_ARMS], 0.0))

    def share(self, arm: str) -> float:
        return self.amounts[arm] / self.amounts[NO_CACHING] if self.amounts[NO_CACHING] else 1.0

    def saving(self, option: str) -> float:
        return self.amounts[OPTIONS[option].baseline] - self.amounts[option]

    def change(self, option: str) -> float:
        """As a share of the bill without it."""
        without = self.amounts[OPTIONS[option].baseline]
        return self.amounts[option] / without - 1 if without else 0.0


@dataclass
class Loss:
    cause: str
    path: str | None
    requests: int = 0
    tokens: int = 0
    cost: float | None = None

    # Of the request that lost most.
    most_lost: int = 0
    line: int | None = None
    remedy: str | None = None
    advice: str | None = None


class Totals:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.requests = 0
        self.with_assumed_wait = 0  # requests that have a time, but none for their answer
        self.tokens = 0
        self._read: Counter[str] = Counter()
        self.unread: Counter[str] = Counter()  # requests that the middleware could not read, by its reason
        self.caveats: Counter[str] = Counter()  # requests, by what their log leaves in doubt
        self.volatile: Counter[tuple[str, str]] = Counter()  # requests, by kind and path
        self._bills: dict[tuple[str, bool], Bill] = {}
        self._losses: dict[str, dict[tuple[str, str | None], Loss]] = {arm: {} for arm in ARMS}

    def add(self, entry: Entry, outcomes: Mapping[str, Outcome]) -> None:
        model, usage, result = entry.call.model, outcomes["as_sent"].usage, outcomes["as_sent"].ending.result
        self.caveats.update(entry.caveats)
        self.with_assumed_wait += entry.time is not None and entry.wait is None
        self.requests += 1
        self.tokens += usage.prompt_tokens
        price = _input_price(result)
        if result.affinity_key is None:
            self.unread[str(result.skip_reason)] += 1
            price = price or input_price(self.plan.aliases.get(model, model), usage.prompt_tokens)
        key = model, price is not None
        if key not in self._bills and len(self._bills) >= _MOST_MODELS:
            key = "(other models)", key[1]
        bill = self._bills.setdefault(key, Bill(*key))
        bill.requests += 1
        bill.tokens += usage.prompt_tokens
        bill.amounts[NO_CACHING] += usage.prompt_tokens * (price or 1)
        for arm, outcome in outcomes.items():
            bill.amounts[arm] += outcome.usage.bill * (price or 1)
        for arm in ARMS:
            self._read[arm] += outcomes[arm].usage.read_tokens
            self._add_loss(self._losses[arm], outcomes[arm].ending)
        for place in {(finding.kind, finding.path) for finding in result.findings}:
            if place in self.volatile or len(self.volatile) < _MOST_PLACES:
                self.volatile[place] += 1

    @property
    def bills(self) -> list[Bill]:
        """The largest first, and those without a price last."""
        return sorted(self._bills.values(), key=lambda bill: (not bill.priced, -bill.amounts[NO_CACHING]))

    @property
    def overall(self) -> Bill:
        """Tokens of different models are not worth the same, so if any model has a price, only dollars are added."""
        priced = [bill for bill in self._bills.values() if bill.priced]
        total = Bill("all", bool(priced))
        for bill in priced or self._bills.values():
            for name, amount in bill.amounts.items():
                total.amounts[name] += amount
        return total

    def hit_rate(self, arm: str) -> float:
        return self._read[arm] / max(self.tokens, 1)

    def losses(self, arm: str) -> list[Loss]:
        return sorted(self._losses[arm].values(), key=lambda loss: (-(loss.cost or 0), -loss.tokens))

    @staticmethod
    def _add_loss(losses: dict[tuple[str, str | None], Loss], ending: Ending) -> None:
        result = ending.result
        if not result.miss_cause or not result.tokens_lost:
            return
        key = result.miss_cause, _path(ending)
        if key not in losses and len(losses) >= _MOST_PLACES:
            key = result.miss_cause, None
        loss = losses.setdefault(key, Loss(*key))
        loss.requests += 1
        loss.tokens += result.tokens_lost
        if result.cost_lost is not None:
            loss.cost = (loss.cost or 0) + result.cost_lost
        if result.tokens_lost > loss.most_lost:
            loss.most_lost, loss.advice = result.tokens_lost, _advice(ending)
            loss.line, loss.remedy = ending.line if loss.path else None, _remedy(ending)


def _path(ending: Ending) -> str | None:
    """Only where the prompt is at fault. Any other loss starts wherever the conversation had got to."""
    result = ending.result
    if result.miss_cause == "drift" and result.drift:
        # Which tool of a shuffled list moved first is chance, and would split one habit over many rows.
        return result.drift.path.partition("[")[0] if result.drift.cause == "tools_reordered" else result.drift.path
    return ending.path if result.miss_cause == "unstable_prefix" else None


def _remedy(ending: Ending) -> str | None:
    return "none" if ending.result.miss_cause == "provider" else ending.remedy  # the emulator is one deployment


def _advice(ending: Ending) -> str | None:
    """The middleware's own, unless that makes sense only on a live gateway."""
    cause = ending.result.miss_cause
    if cause == "provider":
        return "Nothing to do: the emulated provider is stricter here than the middleware expects."
    if cause == "not_marked" and "headroom." in (ending.advice or ""):
        return "A prefix came back that no marker had written."
    return ending.advice


def _input_price(result: Result) -> float | None:
    """Dollars for one uncached token of this request, as the middleware prices it."""
    if result.cost is None or result.saving is None or not result.input_tokens:
        return None
    return (result.cost + result.saving) / result.input_tokens or None
