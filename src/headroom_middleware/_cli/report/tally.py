"""Add up requests in one pass."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from .holdout import Holdout
from .remedies import NO_REMEDY, OTHER_WAYS_TO_ACTIVATE, WHOLE_APPLICATION, infer_remedy
from .request import LABEL_PREFIX, Request
from .timeline import Timeline
from .totals import Table, Totals

BUILT_IN_GROUPINGS = ("app", "caller", "model")

_CHECK = "(check)"
_MOST_NAMES = 50  # of labels, and of models with no price
# An edit to the history falls on a later message each turn, and is still one thing to fix.
_LATER_TURN = re.compile(r"(messages|input|contents)\[(?![01]\])\d+\].*")


class Loss(NamedTuple):
    app: str | None
    place: str | None
    remedy: str
    skip_reason: str | None  # for `activate`, where it decides what to change


@dataclass
class Uncounted:
    """Requests whose dollars are missing from the totals, in whole or in part."""

    failed: int = 0
    no_usage: int = 0
    no_price: int = 0
    no_diagnosis: int = 0
    models_without_price: set[str] = field(default_factory=set)
    sampled: int = 0
    sampled_out: float = 0.0  # how many more requests the sampled ones stand for

    def add(self, request: Request) -> None:
        if request.sampled_share < 1:
            self.sampled += 1
            self.sampled_out += 1 / request.sampled_share - 1
        if request.cost is not None:
            self.no_diagnosis += request.outcome == "unknown"
        elif request.input_tokens is not None and not request.inconsistent:
            self.no_price += 1
            if request.model and len(self.models_without_price) < _MOST_NAMES:
                self.models_without_price.add(request.model)
        elif request.error or (request.status or 0) >= 300:
            self.failed += 1
        else:
            self.no_usage += 1


class Tally:
    def __init__(self, by: str, requests: Iterable[Request]) -> None:
        self.by = by.removeprefix(LABEL_PREFIX)
        self.totals = Totals()
        self.groups: Table[str | None] = Table()
        self.losses: Table[Loss] = Table()
        self.lost_by_remedy: defaultdict[str, float] = defaultdict(float)
        self.lost_unedited: defaultdict[str, float] = defaultdict(float)  # with no remedy, by skip reason
        self.timeline = Timeline()
        self.holdout = Holdout()
        self.uncounted = Uncounted()
        self.label_names: set[str] = set()
        self.inferred_remedies = 0
        group_of = _grouping(by)
        for request in requests:
            if request.is_check:  # it misses on purpose, and each of its random prefixes would be an application
                request.lost, request.lost_tokens, request.app = 0.0, 0, _CHECK
            self._add(request, group_of(request) or None)

    def _add(self, request: Request, group: str | None) -> None:
        if request.lost or request.lost_tokens:
            self._add_loss(request)
        self.totals.add(request)
        self.groups.add(group, request)
        self.timeline.add(request)
        self.holdout.add(request)
        self.uncounted.add(request)
        if len(self.label_names) < _MOST_NAMES:
            self.label_names.update(request.labels)

    def _add_loss(self, request: Request) -> None:
        if request.remedy is None:
            self.inferred_remedies += 1
            infer_remedy(request)
        remedy = request.remedy or NO_REMEDY
        self.lost_by_remedy[remedy] += request.lost
        if remedy != NO_REMEDY:
            place = None if remedy in WHOLE_APPLICATION else _place(request.path)
            skip_reason = request.skip_reason if remedy == "activate" else None
            self.losses.add(Loss(request.app, place, remedy, skip_reason), request)
        elif request.skip_reason in OTHER_WAYS_TO_ACTIVATE:
            self.lost_unedited[request.skip_reason] += request.lost


def _place(path: str | None) -> str | None:
    later_turn = _LATER_TURN.fullmatch(path or "")
    return later_turn[1] if later_turn else path


def _grouping(by: str) -> Callable[[Request], str | None]:
    if by in BUILT_IN_GROUPINGS:
        return attrgetter(by)
    name = by.removeprefix(LABEL_PREFIX)
    return lambda request: request.labels.get(name)
