"""How often a kind of prefix comes back, learned from sums that fade.

Every use of a prefix is counted at once as not having come back, and taken out again if it comes back soon. Such a
count gains force as it ages, so a first verdict needs no wait for five minutes or an hour to pass. The sums fade at
three speeds, and each faster view starts from the slower one's answer: a new habit soon wins, and thin traffic
keeps what it has learned.
"""

from math import exp
from typing import NamedTuple

from .._prompt.model import LONG_TTL, SHORT_TTL
from .._stores.records import TALLY_SCALES, Tally

# The places in a tally. Uses that did not come back soon have two short scales, to age them by, and the three views.
_YOUNG, _WAITING = 0, 1
_NOT_SOON, _SOON, _LATE = 2, 5, 8
_KEPT, _LOST = 11, 12
_VIEWS = [(view, TALLY_SCALES[_NOT_SOON + view]) for view in (2, 1, 0)]
_PRIOR_USES = 3.0  # how many uses a prior is worth


class Habit(NamedTuple):
    soon: float = 0.9  # the chance of coming back within five minutes
    late: float = 0.15  # failing that, within the hour
    kept: float = 1.0  # that the provider then still has the entry

    def chance(self, ttl: int) -> float:
        return self.kept * (self.soon + (1 - self.soon) * self.late if ttl == LONG_TTL else self.soon)


def estimate(tally: Tally | None, now: float, weight: int, prior: Habit) -> Habit:
    """Uses count by their size, so `weight`, that of the prefix at hand, scales the prior."""
    if tally is None:
        return prior
    sums, strength = tally.as_of(now), _PRIOR_USES * max(weight, 1)
    soon, late, kept = prior
    waiting_scale = TALLY_SCALES[_WAITING]
    for view, scale in _VIEWS:
        not_soon, came_soon = sums[_NOT_SOON + view], sums[_SOON + view]
        overdue = max(0.0, not_soon - sums[_YOUNG])
        soon = (came_soon + strength * soon) / (came_soon + overdue + strength)
        long_overdue = max(0.0, (not_soon - sums[_WAITING]) * scale / (scale - waiting_scale))
        came_late = sums[_LATE + view]
        late = (came_late + strength * late) / (max(came_late, long_overdue) + strength)
    return Habit(soon, late, (sums[_KEPT] + strength * kept) / (sums[_KEPT] + sums[_LOST] + strength))


def count_use(sums: list[float], weight: float) -> None:
    for place in range(_SOON):
        sums[place] += weight


def count_return(sums: list[float], weight: float, gap: float, age: float | None) -> None:
    """`age` is that of the use being followed, or None if another worker counted it."""
    if gap > LONG_TTL:
        return
    first = _SOON if gap <= SHORT_TTL else _LATE
    for place in range(first, first + len(_VIEWS)):
        sums[place] += weight
    if gap <= SHORT_TTL and age is not None:
        for place in range(_SOON):
            sums[place] -= weight * exp(-age / TALLY_SCALES[place])


def count_read(sums: list[float], weight: float, *, kept: bool) -> None:
    sums[_KEPT if kept else _LOST] += weight
