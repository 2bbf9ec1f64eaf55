"""Print a replay's result for people."""

import json
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from ..messages import clipped, counted, plural
from ..terminal import dollars, heading, new_table, numbers, plain
from .plans import ARMS, OPTIONS
from .skipped import Skipped
from .summary import can_be_modelled, notes
from .timeline import Timeline
from .totals import NO_CACHING, Bill, Loss, Totals

_TITLES = {"as_sent": "As sent", "fixed": "Fixed placement", "adaptive": "Adaptive placement (default)"}
_MOST_ROWS = 5
_MOST_MODELS = 8
_MOST_LINES = 10
_LONGEST_MODEL = 100


def report(totals: Totals, skipped: Skipped, timeline: Timeline) -> RenderableType:
    return Group(
        *_sections(totals, skipped, timeline), Text(), *(plain(note, "dim") for note in notes(totals, timeline))
    )


def _sections(totals: Totals, skipped: Skipped, timeline: Timeline) -> Iterator[RenderableType]:
    left_out = sum(group.count for group in skipped.groups)
    yield Text(
        f"Replayed {counted(totals.requests, 'request')} with about {totals.tokens:,} input tokens."
        + (f" Skipped {counted(left_out, skipped.unit)}." if left_out else "")
    )
    yield from (heading("Modelled input bill"), _overall(totals))
    if totals.plan.tries_options:
        yield from (heading("What each optional setting would save"), _options(totals, timeline))
    if len(bills := totals.bills) > 1:
        yield from (heading("By model, as a share of no caching"), _by_model(bills))
    for arm, title in (("as_sent", "as sent"), ("adaptive", "that remain with adaptive placement")):
        yield heading(f"Top causes of loss {title}")
        losses = totals.losses(arm)[:_MOST_ROWS]
        yield _losses(losses) if losses else Text("None.")
    if totals.volatile:
        yield from (heading("Values in the system prompt that look volatile"), _volatile(totals))
    if left_out:
        yield from (heading(f"Skipped {plural(skipped.unit)}"), _skipped(skipped))


def _overall(totals: Totals) -> Table:
    bill = totals.overall
    table = new_table("", *numbers("Hit rate", "Cost", "Of no caching", "Change"))
    table.add_row("No caching", "", _cost(bill, NO_CACHING), "100%", "", style="dim")
    for arm in ARMS:
        verdict = _change(bill.share(arm) / bill.share("as_sent") - 1)
        figures = f"{totals.hit_rate(arm):.0%}", _cost(bill, arm), f"{bill.share(arm):.0%}"
        table.add_row(_TITLES[arm], *figures, "" if arm == "as_sent" else verdict)
    return table


def _options(totals: Totals, timeline: Timeline) -> Table:
    bill, table = totals.overall, new_table("Setting", *numbers("Saving", "Change"))
    for name, option in OPTIONS.items():
        setting = f"{name}={option.value if option.value is True else json.dumps(option.value)}"
        if not can_be_modelled(name, timeline):
            table.add_row(setting, "needs times", "")
            continue
        saving = round(bill.saving(name), 8)
        amount = "-" * (saving < 0) + dollars(abs(saving)) if bill.priced else "no price"
        table.add_row(setting, amount, _change(bill.change(name)))
    return table


def _change(share: float) -> Text:
    share = round(share, 3)
    return Text(f"{share:+.1%}" if share else "none", "red" if share > 0 else "green" if share else "")


def _cost(bill: Bill, name: str) -> str:
    return dollars(bill.amounts[name]) if bill.priced else "no price"


def _by_model(bills: list[Bill]) -> Table:
    table = new_table(
        Column("Model", overflow="fold"), *numbers("Requests", "No caching", "As sent", "Fixed", "Adaptive")
    )
    for bill in bills[:_MOST_MODELS]:
        shares = (f"{bill.share(arm):.0%}" for arm in ARMS)
        table.add_row(
            plain(clipped(bill.model, _LONGEST_MODEL)), f"{bill.requests:,}", _cost(bill, NO_CACHING), *shares
        )
    if rest := bills[_MOST_MODELS:]:
        table.add_row(f"{len(rest)} more, in --json", f"{sum(bill.requests for bill in rest):,}", style="dim")
    return table


def _losses(losses: list[Loss]) -> Table:
    table = new_table(Column("Cause, place", no_wrap=True), *numbers("Requests", "Tokens", "Cost"), "Remedy, advice")
    for loss in losses:
        line = f"line {loss.line}" if loss.line else None
        cause = Text("\n").join(plain(part) for part in (loss.cause, loss.path, line) if part)
        cost = "no price" if loss.cost is None else dollars(loss.cost)
        advice = Text("\n").join([plain(loss.remedy or "none", "bold"), plain(loss.advice or "")])
        table.add_row(cause, f"{loss.requests:,}", f"{loss.tokens:,}", cost, advice)
    return table


def _volatile(totals: Totals) -> Table:
    table = new_table("Kind", "Path", *numbers("Requests"))
    for (kind, path), requests in totals.volatile.most_common(_MOST_ROWS):
        table.add_row(kind, plain(path), f"{requests:,}")
    return table


def _skipped(skipped: Skipped) -> Table:
    table = new_table(Column("Kind", no_wrap=True), *numbers("Count"), Column("Reason", overflow="fold"), "At")
    for group in skipped.groups:
        named = group.lines[: _MOST_LINES if group.kind != "not_covered" else 3]
        lines = ", ".join(map(str, named)) + (", ..." if group.count > len(named) else "")
        table.add_row(group.kind.replace("_", " "), f"{group.count:,}", plain(group.reason), lines)
    return table
