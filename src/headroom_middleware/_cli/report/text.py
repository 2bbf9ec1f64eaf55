"""The report in a terminal."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from ..messages import counted
from ..terminal import heading, new_table, numbers, plain
from . import wording
from .money import money
from .remedies import describe
from .summary import Figures, Summary, Todo
from .wording import percent

_MOST_GROUPS = 15
_MOST_TODO = 8
_MOST_BAD_LINES = 10


def as_text(summary: Summary) -> RenderableType:
    return Group(*_sections(summary))


def _sections(summary: Summary) -> Iterator[RenderableType]:
    yield Text(wording.extent(summary))
    yield Text(wording.headline(summary), "bold")
    if summary.holdout:
        yield heading("Measured against the holdout")
        yield Text(wording.holdout_verdict(summary.holdout))
        yield Text(wording.holdout_arms(summary.holdout), "dim")
    yield from (heading(f"Spend by {plain(summary.by)}"), _groups(summary))
    yield heading("To do, costliest first")
    yield _todo_list(summary.todo) if summary.todo else Text("Nothing: no loss with a remedy was found.")
    if hint := wording.how_to_set(summary.todo):
        yield Text(f"\n{hint}", "dim")
    yield heading("Not counted")
    yield from map(plain, summary.notes)
    yield from (plain(f"  {line}") for line in summary.skipped.bad_lines[:_MOST_BAD_LINES])
    if summary.skipped.bad_line_count > _MOST_BAD_LINES:
        yield Text("  --json names more of them.")
    yield Text(f"\n{wording.BASIS}", "dim")


def _groups(summary: Summary) -> Table:
    title = Column(plain(summary.by.capitalize()), overflow="fold")
    table = new_table(title, *numbers("Requests", "Hit rate", "Spent", "Saved", "Lost"))
    for group in summary.groups[:_MOST_GROUPS]:
        name = plain(wording.name(group.name))
        if summary.by in ("app", "caller"):
            name.append(plain(f" {' '.join(wording.owner(group))}", "dim"))
        table.add_row(name, *_figures(group))
    if rest := summary.groups[_MOST_GROUPS:]:
        table.add_row(f"{len(rest):,} more, in --json", style="dim")
    if len(summary.groups) > 1:
        table.add_row("All", *_figures(summary.totals), style="bold")
    return table


def _figures(figures: Figures) -> list[str]:
    amounts = figures.cost_usd, figures.saving_usd, figures.lost_usd
    return [f"{figures.requests:,}", percent(figures.hit_rate), *(wording.if_priced(each, figures) for each in amounts)]


def _todo_list(todo: list[Todo]) -> Table:
    table = Table.grid(*numbers("", ""), Column(overflow="fold"), padding=(0, 1))
    for rank, item in enumerate(todo[:_MOST_TODO], 1):
        if rank > 1:
            table.add_row()
        table.add_row(f"{rank}.", Text(wording.loss(item), "bold"), Text("\n").join(_todo_lines(item)))
    if rest := todo[_MOST_TODO:]:
        lost = money(sum(item.lost_usd for item in rest))
        table.add_row("", lost, f"in {len(rest):,} more, which --json and --html list", style="dim")
    return table


def _todo_lines(item: Todo) -> Iterator[Text]:
    place = wording.place(item)
    yield plain(describe(item.remedy).title + (f": {place}" if place else ""), "bold")
    app = [f"app {wording.name(item.app)}"] if item.app else []
    yield plain(", ".join([*app, *wording.owner(item), counted(item.requests, "request")]))
    if action := wording.action(item):
        yield plain(action.replace("`", ""))
    if item.advice:
        yield plain(item.advice, "dim" if action else "")
    if item.trace_id:
        yield plain(f"Trace {wording.name(item.trace_id)}", "dim")
