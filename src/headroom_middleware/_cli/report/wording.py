"""The words and number formats that the terminal and the page share."""

from ..messages import clipped, counted
from .holdout import FEWEST_CONVERSATIONS, Measurement
from .money import money
from .remedies import BY_SETTING
from .summary import Figures, Group, Summary, Todo

BASIS = (
    "Dollars are the providers' own token counts at list prices. Saved is against no caching at all, whoever earned "
    "it. Lost is an estimate of the spend on text that could have been read from the cache."
)

_VARIABLES = "Each setting is also a variable, such as HEADROOM_MIDDLEWARE_MODE=active."
_LONGEST_NAME = 120


def percent(share: float | None) -> str:
    return "-" if share is None else f"{round(share * 100)}%"


def if_priced(amount: float, figures: Figures) -> str:
    """What is unknown must not look free."""
    return money(amount) if figures.priced_requests else "-"


def headline(summary: Summary) -> str:
    totals = summary.totals
    if not totals.priced_requests:
        return "No request has both usage and a price, so there are no dollars."
    return (
        f"Spent {money(totals.cost_usd)}. Caching saved {money(totals.saving_usd)}. "
        f"Lost {money(totals.lost_usd)}, of which {money(summary.recoverable_usd)} has a remedy."
    )


def share_of(part: float, whole: float) -> float | None:
    return part / whole if whole > 0 else None


def name(text: str) -> str:
    return clipped(text, _LONGEST_NAME)


def extent(summary: Summary) -> str:
    requests, first, last = counted(summary.totals.requests, "request"), summary.first, summary.last
    if first is None or last is None:
        return requests
    if first.replace(second=0) == last.replace(second=0):
        return f"{requests}, {first:%Y-%m-%d %H:%M} UTC"
    end = f"{last:%H:%M}" if first.date() == last.date() else f"{last:%Y-%m-%d %H:%M}"
    return f"{requests}, {first:%Y-%m-%d %H:%M} to {end} UTC"


def owner(row: Group | Todo) -> list[str]:
    """What tells a reader whose a digest is."""
    labels = [name(f"{label}={value}") for label, value in sorted(row.labels.items())]
    return [*labels, name(row.model)] if row.model else labels


def place(todo: Todo) -> str | None:
    return todo.path and name(todo.path) + (f", line {todo.line}" if todo.line else "")


def loss(todo: Todo) -> str:
    return money(todo.lost_usd) if todo.lost_usd else f"{todo.lost_tokens:,} tokens"


def action(todo: Todo) -> str:
    """Empty where the span's advice says the same more exactly, as it does of a change to the prompt."""
    return todo.action if todo.remedy in BY_SETTING or not todo.advice else ""


def how_to_set(todo: list[Todo]) -> str | None:
    return _VARIABLES if any(item.remedy in BY_SETTING for item in todo) else None


def holdout_verdict(measured: Measurement) -> str:
    dollars, share = measured.saving_usd, measured.saving_share
    if dollars is None or share is None:
        return "Nothing can be measured yet: one arm has no priced request."
    size = f"{money(abs(dollars.value))}, or {percent(abs(share.value))}"
    change = f"{'saved' if dollars.value >= 0 else 'added'} {size} of what the treated requests would have cost"
    if dollars.low is None or dollars.high is None or share.low is None or share.high is None:
        return (
            f"There are too few conversations for an interval: each arm needs {FEWEST_CONVERSATIONS}. "
            f"So far the middleware seems to have {change}, which may be chance."
        )
    verdict = (
        f"The middleware {change}. The 95% interval of the saving is "
        f"{money(dollars.low)} to {money(dollars.high)} ({percent(share.low)} to {percent(min(1.0, share.high))})."
    )
    return f"{verdict} It includes zero, so this may be chance." if dollars.low <= 0 <= dollars.high else verdict


def holdout_arms(measured: Measurement) -> str:
    treated, held = (
        f"{counted(arm.conversations, 'conversation')}, {counted(arm.requests, 'request')}, {money(arm.cost_usd)}"
        for arm in (measured.treated, measured.holdout)
    )
    return f"Treated: {treated}. Held out: {held}."
