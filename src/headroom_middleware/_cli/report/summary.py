"""The finished report. Its fields are the keys of `--json`, and the terminal and the page show nothing else."""

from dataclasses import asdict, dataclass
from datetime import datetime

from .holdout import Measurement
from .notes import notes
from .reading import Skipped
from .remedies import NO_REMEDY, describe
from .tally import Loss, Tally
from .timeline import as_utc
from .totals import Row, Totals

_NO_VALUE, _MERGED = "(none)", "(smaller ones)"


@dataclass(frozen=True)
class Figures:
    requests: int
    priced_requests: int
    cost_usd: float
    saving_usd: float
    lost_usd: float
    lost_tokens: int
    hit_rate: float | None


@dataclass(frozen=True)
class Group(Figures):
    name: str
    labels: dict[str, str]  # those that all its requests share, as with the model
    model: str | None


@dataclass(frozen=True)
class Todo:
    lost_usd: float
    lost_tokens: int
    requests: int
    app: str | None
    labels: dict[str, str]
    model: str | None
    remedy: str
    action: str
    path: str | None
    # Of the request that lost most.
    line: int | None
    cause: str | None
    advice: str | None
    trace_id: str


@dataclass(frozen=True)
class Period:
    start: datetime
    cost_usd: float
    lost_usd: float


@dataclass(frozen=True)
class Summary:
    by: str
    first: datetime | None
    last: datetime | None
    totals: Figures
    recoverable_usd: float
    lost_usd_by_remedy: dict[str, float]
    todo: list[Todo]
    groups: list[Group]
    holdout: Measurement | None
    period_seconds: int
    periods: list[Period]
    uncounted: dict[str, int]
    skipped: Skipped
    notes: list[str]


def summarize(tally: Tally, skipped: Skipped) -> Summary:
    timeline, uncounted = tally.timeline, tally.uncounted
    by_remedy = dict(sorted(tally.lost_by_remedy.items(), key=lambda item: -item[1]))
    todo = [_todo(loss, row) for loss, row in tally.losses.rows.items()]
    return Summary(
        by=tally.by,
        first=None if timeline.first is None else as_utc(int(timeline.first)),
        last=None if timeline.last is None else as_utc(int(timeline.last)),
        totals=_figures(tally.totals),
        recoverable_usd=sum((lost for remedy, lost in by_remedy.items() if remedy != NO_REMEDY), 0.0),
        lost_usd_by_remedy=by_remedy,
        todo=sorted(todo, key=lambda each: (-each.lost_usd, -each.lost_tokens)),
        groups=sorted(_groups(tally), key=lambda each: (-each.cost_usd, -each.requests, each.name)),
        holdout=tally.holdout.measure(),
        period_seconds=timeline.seconds,
        periods=[Period(as_utc(start), each.cost, each.lost) for start, each in sorted(timeline.periods.items())],
        uncounted={
            "no_usage": uncounted.no_usage,
            "no_price": uncounted.no_price,
            "no_diagnosis": uncounted.no_diagnosis,
            "failed": uncounted.failed,
            "sampled_out": round(uncounted.sampled_out),
        },
        skipped=skipped,
        notes=list(notes(tally, skipped)),
    )


def _figures(totals: Totals) -> Figures:
    return Figures(
        requests=totals.requests,
        priced_requests=totals.priced_requests,
        cost_usd=totals.cost,
        saving_usd=totals.saving,
        lost_usd=totals.lost,
        lost_tokens=totals.lost_tokens,
        hit_rate=totals.hit_rate,
    )


def _groups(tally: Tally) -> list[Group]:
    groups = [
        Group(**asdict(_figures(row.totals)), name=name or _NO_VALUE, labels=row.labels, model=row.model)
        for name, row in tally.groups.rows.items()
    ]
    if tally.groups.rest.requests:
        groups.append(Group(**asdict(_figures(tally.groups.rest)), name=_MERGED, labels={}, model=None))
    return groups


def _todo(loss: Loss, row: Row) -> Todo:
    example = row.example
    return Todo(
        lost_usd=row.totals.lost,
        lost_tokens=row.totals.lost_tokens,
        requests=row.totals.requests,
        app=loss.app,
        labels=row.labels,
        model=row.model,
        remedy=loss.remedy,
        action=describe(loss.remedy, example.skip_reason).action,
        path=row.path or loss.place,
        line=example.line if row.path else None,
        cause=example.cause,
        advice=example.advice,
        trace_id=example.trace_id,
    )
