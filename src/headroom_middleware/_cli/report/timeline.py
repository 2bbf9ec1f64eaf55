"""Cost and loss over time, in periods that widen as the spans spread out."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime

from .request import Request

_DAY = 86400
# By their seconds. Each is a multiple of the one before, so that periods merge whole.
PERIOD_NAMES = {
    1: "second",
    5: "5 seconds",
    15: "15 seconds",
    60: "minute",
    300: "5 minutes",
    900: "15 minutes",
    3600: "hour",
    3 * 3600: "3 hours",
    6 * 3600: "6 hours",
    _DAY: "day",
    7 * _DAY: "week",
    28 * _DAY: "4 weeks",
    364 * _DAY: "52 weeks",
}
_MOST_PERIODS = 100


@dataclass(slots=True)
class Period:
    cost: float = 0.0
    lost: float = 0.0


class Timeline:
    def __init__(self) -> None:
        self.first: float | None = None
        self.last: float | None = None
        self.seconds = min(PERIOD_NAMES)
        self.periods: defaultdict[int, Period] = defaultdict(Period)  # by their start

    def add(self, request: Request) -> None:
        time = request.time
        if time is None:
            return
        if self.first is None or self.last is None:
            self.first = self.last = time
        elif not self.first <= time <= self.last:
            self.first, self.last = min(self.first, time), max(self.last, time)
            while self.last - self.first > self.seconds * _MOST_PERIODS and self.seconds < max(PERIOD_NAMES):
                self._widen()
        self._credit(time, request.cost or 0.0, request.lost)

    def _credit(self, time: float, cost: float, lost: float) -> None:
        period = self.periods[int(time // self.seconds) * self.seconds]
        period.cost += cost
        period.lost += lost

    def _widen(self) -> None:
        self.seconds = min(seconds for seconds in PERIOD_NAMES if seconds > self.seconds)
        narrow, self.periods = self.periods, defaultdict(Period)
        for start, period in narrow.items():
            self._credit(start, period.cost, period.lost)


def as_utc(time: float) -> datetime:
    return datetime.fromtimestamp(time, UTC)
