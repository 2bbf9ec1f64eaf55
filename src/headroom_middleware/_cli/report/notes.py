"""Say what the figures leave out."""

from collections.abc import Iterable, Iterator

from ..messages import clipped, counted
from .money import money
from .reading import Skipped
from .remedies import OTHER_WAYS_TO_ACTIVATE
from .tally import Tally, Uncounted
from .totals import MOST_ROWS

_MOST_LISTED = 5
_LONGEST_NAME = 100


def notes(tally: Tally, skipped: Skipped) -> Iterator[str]:
    yield from _on_requests(tally.uncounted)
    yield from _on_files(skipped)
    if tally.by == "app" and tally.groups.rows.keys() == {None}:
        yield "No span names its application, as those of earlier versions do not. Try --by model."
    for reason, lost in tally.lost_unedited.items():
        if lost:
            action = OTHER_WAYS_TO_ACTIVATE[reason].replace("`", "")
            yield f"{money(lost)} was lost on requests that are only observed ({reason}). {action}"
    if tally.inferred_remedies:
        yield f"No remedy on {counted(tally.inferred_remedies, 'span')} with a loss: it is inferred from the cause."
    if tally.groups.rest.requests or tally.losses.rest.requests:
        yield (
            f"There were more than {MOST_ROWS:,} groups or things to do, so the cheapest were merged along the way. "
            "The totals are whole, but a row may lack its first requests."
        )
    if not tally.uncounted.sampled:
        yield "No span is marked as sampled, but some samplers leave no mark. Dropped traces are not counted."
    if skipped.bad_line_count:  # last, since the lines are listed after the notes
        yield f"{counted(skipped.bad_line_count, 'line')} could not be read in full."


def listed(names: Iterable[str]) -> str:
    ordered = sorted(names)
    shown = ", ".join(clipped(name, _LONGEST_NAME) for name in ordered[:_MOST_LISTED])
    return f"{shown} and others" if len(ordered) > _MOST_LISTED else shown


def _on_requests(uncounted: Uncounted) -> Iterator[str]:
    if uncounted.sampled:
        yield (
            f"Traces are sampled: {counted(uncounted.sampled, 'request')} here stand for about "
            f"{round(uncounted.sampled_out):,} more. No figure is scaled up for them."
        )
    if uncounted.no_usage:
        yield (
            f"No usage, and so no dollars, for {counted(uncounted.no_usage, 'request')}. "
            "A Chat Completions stream has usage only if the client asks, or with include_usage=True."
        )
    if uncounted.no_price:
        yield (
            f"No price for {counted(uncounted.no_price, 'request')} ({listed(uncounted.models_without_price)}): "
            "only tokens are counted. If that is your own name for a listed model, set model_aliases."
        )
    if uncounted.no_diagnosis:
        yield f"No diagnosis for {counted(uncounted.no_diagnosis, 'request')}: the spend is counted, but no loss."
    if uncounted.failed:
        yield f"{counted(uncounted.failed, 'request')} failed and reported no usage."


def _on_files(skipped: Skipped) -> Iterator[str]:
    if skipped.files_without_requests:
        yield f"No span of the middleware's in {listed(skipped.files_without_requests)}."
    if skipped.repeated_spans:
        yield f"Skipped {counted(skipped.repeated_spans, 'repeat')} of spans that were already counted."
    if skipped.other_spans:
        yield f"Skipped {counted(skipped.other_spans, 'span')} of other instrumentation."
