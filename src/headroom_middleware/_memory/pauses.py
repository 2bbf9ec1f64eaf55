"""Stop making an edit for a while once it has been refused."""

from itertools import repeat
from math import inf

from .._model.records import REFUSALS, Refusals, Writes
from .table import Table

PAUSE = 900.0
_ACCEPTED_FOR = 3600.0
_REFRESH = 60.0  # a success is written down this often, not for every request
_STRIKES = 3  # callers refused with no success between, after which the route is taken to have changed
_NEVER = repeat(-inf)
_NOTHING = Refusals(0.0)


class Pauses:
    """The edits that are paused for one request: on its route and model, or for its caller there."""

    def __init__(self, table: Table[Refusals], route: bytes, caller: bytes, now: float) -> None:
        """`route` is a digest of the path and the model."""
        self._table, self._route, self._caller, self._now = table, route, route + caller, now

    def keys(self) -> list[bytes]:
        return [REFUSALS + self._route, REFUSALS + self._caller]

    def paused(self) -> set[str]:
        paused = set()
        for key in (self._route, self._caller):
            if (record := self._table.get(key)) and record.paused:
                paused |= {edit for edit, until in record.paused.items() if self._now < until}
        return paused

    def accepted(self, edits: tuple[str, ...], writes: Writes) -> None:
        route, now = self._table.get(self._route) or _NOTHING, self._now
        if route.strikes.keys() & edits or now - min(map(route.accepted.get, edits, _NEVER)) >= _REFRESH:
            paused = {edit: until for edit, until in route.paused.items() if edit not in edits}
            strikes = {edit: count for edit, count in route.strikes.items() if edit not in edits}
            self._put(self._route, Refusals(now, route.accepted | dict.fromkeys(edits, now), paused, strikes), writes)

    def refused(self, edits: tuple[str, ...], writes: Writes) -> str:
        """Pause these edits, and say how widely: an edit that passes for others is paused for this caller alone."""
        route, caller = (self._table.get(key) or _NOTHING for key in (self._route, self._caller))
        now, strikes, for_all, for_caller = self._now, dict(route.strikes), {}, {}
        for edit in edits:
            strikes[edit] = strikes.get(edit, 0) + (caller.paused.get(edit, now) <= now)
            for_caller[edit] = now + PAUSE
            if strikes[edit] >= _STRIKES or now - route.accepted.get(edit, -_ACCEPTED_FOR) >= _ACCEPTED_FOR:
                # Should the caller be the odd one, others get to try the edit before it does again.
                for_all[edit], for_caller[edit] = now + PAUSE, now + 2 * PAUSE
        self._put(self._route, Refusals(now, route.accepted, route.paused | for_all, strikes), writes)
        self._put(self._caller, Refusals(now, paused=caller.paused | for_caller), writes)
        return "route" if for_all else "caller"

    def _put(self, key: bytes, record: Refusals, writes: Writes) -> None:
        self._table.put(key, record, busy=True)
        writes.records[REFUSALS + key] = record
