"""Stop making an edit for a while once it has been refused."""

from math import inf

from .._model.records import REFUSALS, Refusals, Writes
from .._model.request import Request
from .table import Table

PAUSE = 900.0
_ACCEPTED_FOR = 3600.0
_REFRESH = 60.0  # a success is written down this often, not for every request
_STRIKES = 3  # callers refused with no success between, after which the route is taken to have changed
_NOTHING = Refusals(0.0)


class Pauses:
    """The edits that are paused on a route and model, or for one caller there."""

    def __init__(self, table: Table[Refusals]) -> None:
        self._table = table

    def keys(self, request: Request) -> list[bytes]:
        return [REFUSALS + request.route, REFUSALS + request.route + request.caller.id]

    def paused(self, request: Request) -> set[str]:
        paused = set()
        for key in (request.route, request.route + request.caller.id):
            if (record := self._table.get(key)) and record.paused:
                paused |= {edit for edit, until in record.paused.items() if request.now < until}
        return paused

    def accepted(self, request: Request, edits: tuple[str, ...], writes: Writes) -> None:
        route, now = self._table.get(request.route) or _NOTHING, request.now
        oldest = min([route.accepted.get(edit, -inf) for edit in edits])
        if route.strikes.keys() & edits or now - oldest >= _REFRESH:
            paused = {edit: until for edit, until in route.paused.items() if edit not in edits}
            strikes = {edit: count for edit, count in route.strikes.items() if edit not in edits}
            self._put(request.route, Refusals(now, route.accepted | dict.fromkeys(edits, now), paused, strikes), writes)

    def refused(self, request: Request, edits: tuple[str, ...], writes: Writes) -> str:
        """Pause these edits, and say how widely: an edit that passes for others is paused for this caller alone."""
        caller_key = request.route + request.caller.id
        route, caller = (self._table.get(key) or _NOTHING for key in (request.route, caller_key))
        now, strikes, for_all, for_caller = request.now, dict(route.strikes), {}, {}
        for edit in edits:
            strikes[edit] = strikes.get(edit, 0) + (caller.paused.get(edit, now) <= now)
            for_caller[edit] = now + PAUSE
            if strikes[edit] >= _STRIKES or now - route.accepted.get(edit, -_ACCEPTED_FOR) >= _ACCEPTED_FOR:
                # Should the caller be the odd one, others get to try the edit before it does again.
                for_all[edit], for_caller[edit] = now + PAUSE, now + 2 * PAUSE
        self._put(request.route, Refusals(now, route.accepted, route.paused | for_all, strikes), writes)
        self._put(caller_key, Refusals(now, paused=caller.paused | for_caller), writes)
        return "route" if for_all else "caller"

    def _put(self, key: bytes, record: Refusals, writes: Writes) -> None:
        self._table.put(key, record, busy=True)
        writes.records[REFUSALS + key] = record
