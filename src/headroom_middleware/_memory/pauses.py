"""Stop making an edit for a while once it has been refused."""

from math import inf

from .._model.records import REFUSALS, Refusals, Writes
from .._model.request import Request
from .table import Table

PAUSE = 900.0
_STRIKES_COUNT_FOR = 3600.0
_REFRESH = 60.0  # a success is written down this often, not for every request
_STRIKES = 3  # distinct callers refused with no success between, after which the route is taken to have changed
_NOTHING = Refusals(0.0)


class Pauses:
    """The edits that are paused on a route and model, or for one caller there."""

    def __init__(self, table: Table[Refusals]) -> None:
        self._table = table

    def keys(self, request: Request) -> list[bytes]:
        return [REFUSALS + request.route, REFUSALS + request.caller_on_route]

    def paused(self, request: Request) -> set[str]:
        paused = set()
        for key in (request.route, request.caller_on_route):
            if (record := self._table.get(key)) and record.paused:
                paused |= {edit for edit, until in record.paused.items() if request.now < until}
        return paused

    def accepted(self, request: Request, edits: tuple[str, ...], writes: Writes) -> None:
        route, now = self._table.get(request.route) or _NOTHING, request.now
        oldest = min([route.accepted.get(edit, -inf) for edit in edits])
        if route.strikes.keys() & edits or now - oldest >= _REFRESH:
            strikes = {edit: count for edit, count in route.strikes.items() if edit not in edits}
            self._put(
                request.route, Refusals(now, route.accepted | dict.fromkeys(edits, now), route.paused, strikes), writes
            )

    def refused(self, request: Request, edits: tuple[str, ...], writes: Writes) -> str:
        """The original passed. Pause these edits, and say how widely: for this caller, until enough others agree."""
        caller_key, now = request.caller_on_route, request.now
        route, caller = (self._table.get(key) or _NOTHING for key in (request.route, caller_key))
        strikes = dict(route.strikes) if now - route.changed < _STRIKES_COUNT_FOR else {}
        for_all, for_caller = {}, {}
        for edit in edits:
            counted_before = edit in caller.paused and caller.changed >= route.accepted.get(edit, -inf)
            strikes[edit] = max(1, strikes.get(edit, 0) + (0 if counted_before else 1))
            for_caller[edit] = now + PAUSE
            if strikes[edit] >= _STRIKES:
                # Should the caller be the odd one, others get to try the edit before it does again.
                for_all[edit], for_caller[edit] = now + PAUSE, now + 2 * PAUSE
        self._put(request.route, Refusals(now, route.accepted, route.paused | for_all, strikes), writes)
        self._put(caller_key, Refusals(now, paused=caller.paused | for_caller), writes)
        return "route" if for_all else "caller"

    def pause_for_caller(self, request: Request, edits: tuple[str, ...]) -> None:
        """For a caller that was rejected: it counts toward nobody else's pause, and stays out of the shared store."""
        key, now = request.caller_on_route, request.now
        paused = (self._table.get(key) or _NOTHING).paused | dict.fromkeys(edits, now + PAUSE)
        self._table.put(key, Refusals(now, paused=paused), busy=False)

    def pause_for_all(self, request: Request, edit: str, writes: Writes) -> None:
        route, now = self._table.get(request.route) or _NOTHING, request.now
        self._put(
            request.route, Refusals(now, route.accepted, route.paused | {edit: now + PAUSE}, route.strikes), writes
        )

    def _put(self, key: bytes, record: Refusals, writes: Writes) -> None:
        self._table.put(key, record, busy=True)
        writes.records[REFUSALS + key] = record
