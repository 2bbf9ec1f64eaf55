"""What the middleware itself saved, measured against the conversations that it left alone.

Each arm's bill is taken as a share of what its own tokens would cost with no caching. That cancels most of the
luck in which arm drew the long conversations. The interval is a bootstrap-t over conversations, with its longer
tail on both sides: their sizes are so skewed that narrower kinds cover too seldom.
"""

from array import array
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from .request import Request

FEWEST_CONVERSATIONS = 50  # in each arm; with fewer, simulated intervals cover too seldom
_MOST_UNITS = 2000  # more conversations are pooled at random into this many, each kept whole
_BATCHES, _BATCH = 10, 100  # resamples
_TAILS = 0.025, 0.975

Numbers = NDArray[np.float64]


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class ArmSize:
    conversations: int
    requests: int
    cost_usd: float


@dataclass(frozen=True)
class Measurement:
    treated: ArmSize
    holdout: ArmSize
    saving_usd: Estimate | None  # on the treated requests; None if an arm has no bill
    saving_share: Estimate | None  # of what they would have cost


class _Arm:
    def __init__(self) -> None:
        self.conversations = array("Q")
        self.costs = array("d")
        self.uncached_costs = array("d")

    def by_conversation(self) -> Numbers:
        """Two rows, of cost and of cost with no caching, in the order of the conversations' digests."""
        _, numbers = np.unique(np.asarray(self.conversations), return_inverse=True)
        return np.array([np.bincount(numbers, np.asarray(each)) for each in (self.costs, self.uncached_costs)], float)

    def size(self, conversations: Numbers) -> ArmSize:
        return ArmSize(conversations.shape[1], len(self.costs), float(conversations[0].sum()))


class Holdout:
    def __init__(self) -> None:
        self._arms = {"treated": _Arm(), "holdout": _Arm()}

    def add(self, request: Request) -> None:
        arm = self._arms.get(request.arm or "")
        if arm is not None and request.cost is not None:
            arm.conversations.append(xxh3_64_intdigest((request.conversation or request.trace_id).encode()))
            arm.costs.append(request.cost)
            arm.uncached_costs.append(max(0.0, request.cost + request.saving))

    def measure(self) -> Measurement | None:
        if not any(arm.costs for arm in self._arms.values()):
            return None
        treated, held = (arm.by_conversation() for arm in self._arms.values())
        sizes = self._arms["treated"].size(treated), self._arms["holdout"].size(held)
        if not (treated.sum(axis=1).all() and held.sum(axis=1).all()):
            return Measurement(*sizes, None, None)
        return Measurement(*sizes, *estimate_saving(treated, held))


class _Noisy(NamedTuple):
    value: Numbers
    variance: Numbers


def estimate_saving(treated: Numbers, held: Numbers) -> tuple[Estimate, Estimate]:
    """In dollars and as a share. Each arm is given as `_Arm.by_conversation` returns it."""
    uncached_cost = treated[1].sum()
    has_enough = min(treated.shape[1], held.shape[1]) >= FEWEST_CONVERSATIONS
    treated, held = _pooled(treated), _pooled(held)
    with np.errstate(all="ignore"):  # a resample may draw only free conversations, or all alike
        saving = _saving(_billed_share(treated), _billed_share(held))
        margins = _margins(treated, held, saving) if has_enough else np.full(2, np.nan)
    dollars = _estimate(saving.value[0] * uncached_cost, margins[0] * uncached_cost)
    return dollars, _estimate(saving.value[1], margins[1])


def _pooled(conversations: Numbers) -> Numbers:
    pools = np.arange(conversations.shape[1]) % _MOST_UNITS
    return np.array([np.bincount(pools, row) for row in conversations])


def _billed_share(conversations: Numbers) -> _Noisy:
    cost, uncached = conversations
    total = uncached.sum(axis=-1)
    share = cost.sum(axis=-1) / total
    # The jackknife: how far the share moves when each conversation is left out.
    moves = (cost - np.expand_dims(share, -1) * uncached) / (np.expand_dims(total, -1) - uncached)
    return _Noisy(share, (moves**2).sum(axis=-1))


def _saving(treated: _Noisy, held: _Noisy) -> _Noisy:
    """Against the bill with no caching, and against the bill without the middleware. Along the last axis."""
    ratio = treated.value / held.value
    variances = treated.variance + held.variance, (treated.variance + ratio**2 * held.variance) / held.value**2
    return _Noisy(np.stack([held.value - treated.value, 1 - ratio], axis=-1), np.stack(variances, axis=-1))


def _margins(treated: Numbers, held: Numbers, saving: _Noisy) -> Numbers:
    random = np.random.default_rng(0)  # the same spans always give the same report

    def resampled(arm: Numbers) -> _Noisy:
        count = arm.shape[1]
        return _billed_share(arm.take(random.integers(count, size=(_BATCH, count)), axis=1))

    scores = []
    for _ in range(_BATCHES):
        again = _saving(resampled(treated), resampled(held))
        scores.append(np.nan_to_num((again.value - saving.value) / np.sqrt(again.variance)))
    tails = np.quantile(np.concatenate(scores), _TAILS, axis=0, method="nearest")
    margins: Numbers = abs(tails).max(axis=0) * np.sqrt(saving.variance)
    return margins


def _estimate(value: float, margin: float) -> Estimate:
    if not np.isfinite(margin):
        return Estimate(float(value))
    return Estimate(float(value), float(value - margin), float(value + margin))
