"""Print what the three trials cost, and what the middleware noticed."""

from collections import Counter
from collections.abc import Collection, Sequence

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from headroom_middleware import Result

from ..terminal import heading, new_table, numbers
from .trial import Bill, Trial


def comparison(without: Trial, fixed: Trial, adaptive: Trial) -> RenderableType:
    return Group(
        heading("Cache hit rate and modelled input cost, without and with the middleware"),
        _bills(without, fixed, adaptive),
        Text(
            'Hit rate is the share of prompt tokens read from the cache. "With" is the default, adaptive placement. '
            '"Fixed" always marks the same four places, and so also pays for writes that nobody reads. '
            "The agents of the first three rows shuffle their tools, and no client sets a marker.",
            style="dim",
        ),
        heading("Findings (without the middleware, all of these go unseen)"),
        _findings(adaptive.results),
    )


def _bills(without: Trial, fixed: Trial, adaptive: Trial) -> Table:
    headers = "Hit rate\nwithout", "\nwith", "Cost\nwithout", "\nfixed", "\nwith", "\nchange"
    table = new_table("Traffic", *numbers(*headers))
    trials = without, fixed, adaptive
    for title in without.bills:
        table.add_row(title, *_figures(*(trial.bills[title] for trial in trials)))
    table.add_row("All", *_figures(*(_total(trial.bills.values()) for trial in trials)), style="bold")
    return table


def _total(bills: Collection[Bill]) -> Bill:
    return Bill(
        sum(bill.prompt_tokens for bill in bills),
        sum(bill.read_tokens for bill in bills),
        sum(bill.dollars for bill in bills),
    )


def _figures(without: Bill, fixed: Bill, adaptive: Bill) -> list[Text]:
    def against_without(figure: str, bill: Bill) -> Text:
        return Text(figure, style="red" if bill.dollars > without.dollars else "green")

    return [
        *(Text(f"{bill.read_tokens / bill.prompt_tokens:.0%}") for bill in (without, adaptive)),
        Text(f"${without.dollars:.3f}"),
        *(against_without(f"${bill.dollars:.3f}", bill) for bill in (fixed, adaptive)),
        against_without(f"{adaptive.dollars / without.dollars - 1:+.0%}", adaptive),
    ]


def _findings(results: Sequence[Result]) -> Table:
    seen: Counter[tuple[str, str]] = Counter()
    for result in results:
        for finding in result.findings:
            where = f"{finding.path}, byte {finding.byte_offset}"
            seen[f"volatile {finding.kind}", f"At {where}. {finding.recommendation}"] += 1
        if (drift := result.drift) and drift.absorbed:
            seen[f"drift in {drift.subsystem}", f"{drift.cause}: absorbed by the sort, so no miss."] += 1
        elif drift:
            seen[f"drift in {drift.subsystem}", f"{drift.cause} at {drift.path}."] += 1
    table = new_table(Column("Finding", no_wrap=True), *numbers("Requests"), "Detail")
    for (kind, detail), count in seen.most_common():
        table.add_row(kind, str(count), Text(detail))
    return table
