"""Keep the habits up to date. Evidence takes minutes to form, so a busy kind is added up only now and then."""

from math import inf

from cachetools import LRUCache
from msgspec import Struct

from ..._memory.table import Table
from ..._model.records import HABITS, Habits, Tally, Visit, Writes
from .habits import Counts, Habit, estimate

_INTERVAL = 2.0  # seconds
_NOTHING = Counts()


class Account(Struct, gc=False):
    """One kind of prefix in one line of families."""

    counts: Counts
    habit: Habit | None = None
    estimated: float = -inf
    settled: float = -inf


class Ledger:
    """Not thread-safe."""

    def __init__(self, table: Table[Habits]) -> None:
        self._table = table
        self._accounts: LRUCache[tuple[tuple[bytes, ...], str], Account] = LRUCache(8192)

    def account(self, visit: Visit) -> Account:
        key = visit.families, visit.kind
        if (account := self._accounts.get(key)) is None:
            account = self._accounts[key] = Account(Counts())
        return account

    def habit(self, visit: Visit, account: Account, now: float) -> Habit:
        if account.habit is None or abs(now - account.estimated) >= _INTERVAL:
            records = filter(None, map(self._table.get, visit.families))
            tallies = [record.tallies[visit.kind] for record in records if visit.kind in record.tallies]
            if account.counts.used and tallies:
                tallies[-1] = tallies[-1].plus(account.counts.as_tally(account.settled))
            account.habit, account.estimated = estimate(tallies, now, visit.weight), now
        return account.habit

    def open(self, visits: list[tuple[Visit, Account]], now: float, writes: Writes) -> list[tuple[Visit, Account]]:
        """Before counting: return the accounts that are due, having added up what their last interval left."""
        due = []
        for visit, account in visits:
            if not -_INTERVAL < now - account.settled < _INTERVAL:
                self.settle(visit, account, writes)
                account.settled = now
                due.append((visit, account))
        return due

    def settle(self, visit: Visit, account: Account, writes: Writes) -> None:
        if account.counts != _NOTHING:
            tally = account.counts.as_tally(account.settled)
            account.counts, account.habit = Counts(), None
            for family in visit.families:
                habits = _add(self._table.get(family) or Habits({}), visit.kind, tally)
                self._table.put(family, habits, busy=family == visit.families[0])  # the other is not established
                _add(writes.increments.setdefault(HABITS + family, Habits({})), visit.kind, tally)


def _add(habits: Habits, kind: str, tally: Tally) -> Habits:
    known = habits.tallies.get(kind)
    habits.tallies[kind] = known.plus(tally) if known else tally
    return habits
