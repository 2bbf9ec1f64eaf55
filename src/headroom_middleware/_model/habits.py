"""How often a kind of prefix comes back, learned from sums that fade.

Every use of a prefix is counted at once as not having come back, and taken out again if it comes back soon. Such a
count gains force as it ages, so a first verdict needs no wait for five minutes or an hour to pass. The sums fade at
three speeds, and each faster view starts from the slower one's answer: a new habit soon wins, and thin traffic
keeps what it has learned.
"""

from math import exp, inf

from msgspec import Struct

from .records import TALLY_SCALES, Tally

# The places in a tally. Uses that did not come back soon have three scales to age them by, and the three views.
_FRESH, _YOUNG, _WAITING = 0, 1, 2
_NOT_SOON, _SOON, _LATE = 3, 6, 9
_KEPT, _LOST = 12, 13  # only version 0.1 counts here: lost entries are now counted for each caller
_VIEWS = [(view, TALLY_SCALES[_NOT_SOON + view]) for view in (2, 1, 0)]
_PRIOR_USES = 3.0  # how many uses a prior is worth


class Habit(Struct, gc=False):
    """The chance that a prefix is read again within five minutes, and within the hour."""

    short: float
    long: float

    @property
    def late(self) -> float:
        """The chance that it is read within the hour, if it is not within five minutes."""
        return (self.long - self.short) / (1 - self.short) if self.short < 1 else 0.0


class Counts(Struct, gc=False):
    """What is still to be added to a tally. Uses count by their size."""

    used: float = 0.0
    soon: float = 0.0  # came back within five minutes
    late: float = 0.0  # failing that, within the hour
    undone: float = 0.0  # the part of `soon` that follows a use which we counted
    undone_age: float = 0.0  # that, times the age of those uses

    def as_tally(self, at: float) -> Tally:
        age = self.undone and self.undone_age / self.undone
        not_soon = [self.used - self.undone * exp(-age / scale) for scale in TALLY_SCALES[:_SOON]]
        return Tally(at, [*not_soon, *[self.soon] * len(_VIEWS), *[self.late] * len(_VIEWS), 0.0, 0.0])


class Evidence(Struct, gc=False):
    """What one process has on one kind of prefix, in one line of families."""

    counts: Counts
    habit: Habit | None = None
    estimated_at: float = -inf
    settled_at: float = -inf


def estimate(tallies: list[Tally], now: float, weight: int) -> Habit:
    """Each tally starts from the answer of the one before. `weight`, that of the prefix at hand, scales the prior."""
    soon, late, kept = 0.9, 0.25, 1.0
    strength, waiting_scale = _PRIOR_USES * max(weight, 1), TALLY_SCALES[_WAITING]
    for tally in tallies:
        sums = tally.as_of(now)
        too_young = 2 * sums[_YOUNG] - sums[_FRESH]  # nearly all of a use at first, and half of it after 75 s
        for view, scale in _VIEWS:
            not_soon, came_soon, came_late = sums[_NOT_SOON + view], sums[_SOON + view], sums[_LATE + view]
            overdue = max(0.0, not_soon - too_young)
            soon = (came_soon + strength * soon) / (came_soon + overdue + strength)
            if scale > waiting_scale:  # the fastest view forgets a use before its hour is up
                long_overdue = (not_soon - sums[_WAITING]) * scale / (scale - waiting_scale)
                late = (came_late + strength * late) / (max(came_late, long_overdue) + strength)
        kept = (sums[_KEPT] + strength * kept) / (sums[_KEPT] + sums[_LOST] + strength)
    return Habit(kept * soon, kept * (soon + (1 - soon) * late))
