"""Keep the habits up to date. Evidence takes minutes to form, so a busy kind is added up only now and then."""

from cachetools import LRUCache

from .._model.habits import Counts, Evidence, Habit, estimate
from .._model.records import HABITS, Habits, Tally, Visit, Writes
from .accounts import Accounts
from .table import Table

_INTERVAL = 2.0  # seconds
_NOTHING = Counts()


class Ledger:
    """Not thread-safe."""

    def __init__(self, table: Table[Habits]) -> None:
        self._table = table
        self._evidence: LRUCache[tuple[tuple[bytes, ...], str], Evidence] = LRUCache(8192)
        self.accounts = Accounts()

    def evidence(self, visit: Visit) -> Evidence:
        key = visit.families, visit.kind
        try:
            return self._evidence[key]
        except KeyError:
            evidence = self._evidence[key] = Evidence(Counts())
            return evidence

    def habit(self, visit: Visit, evidence: Evidence, now: float) -> Habit:
        if evidence.habit is None or abs(now - evidence.estimated_at) >= _INTERVAL:
            records = filter(None, map(self._table.get, visit.families))
            tallies = [record.tallies[visit.kind] for record in records if visit.kind in record.tallies]
            if evidence.counts.used and tallies:
                tallies[-1] = tallies[-1].plus(evidence.counts.as_tally(evidence.settled_at))
            evidence.habit = estimate(tallies, now, visit.weight)
            evidence.estimated_at = now
        return evidence.habit

    def open(self, visit: Visit, evidence: Evidence, now: float, writes: Writes) -> bool:
        """Before counting: return whether this evidence is due, having added up what its last interval left."""
        if abs(now - evidence.settled_at) < _INTERVAL:
            return False
        self.settle(visit, evidence, writes)
        evidence.settled_at = now
        return True

    def settle(self, visit: Visit, evidence: Evidence, writes: Writes) -> None:
        if evidence.counts != _NOTHING:
            tally = evidence.counts.as_tally(evidence.settled_at)
            evidence.counts, evidence.habit = Counts(), None
            for family in visit.families:
                habits = _add(self._table.get(family) or Habits({}), visit.kind, tally)
                self._table.put(family, habits, busy=family == visit.families[0])  # the other is not established
                _add(writes.increments.setdefault(HABITS + family, Habits({})), visit.kind, tally)


def _add(habits: Habits, kind: str, tally: Tally) -> Habits:
    known = habits.tallies.get(kind)
    habits.tallies[kind] = known.plus(tally) if known else tally
    return habits
