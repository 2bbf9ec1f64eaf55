"""Stop making an edit for a while once it has been refused."""

from functools import lru_cache
from hashlib import sha256

from .._stores.memory import Table
from .._stores.records import REFUSALS, Refusals, Writes

PAUSE = 900.0
_ACCEPTED_FOR = 3600.0
_REFRESH = 60.0  # a success is written down this often, not for every request
_NOTHING = Refusals({}, {})


class Pauses:
    """The edits that are paused for one request: on its route and model, or for its caller there."""

    def __init__(self, table: Table[Refusals], path: str, model: str, caller: bytes, now: float) -> None:
        self._table, self._now = table, now
        self._route = _route_key(path, model)
        self._caller = self._route + caller

    def keys(self) -> list[bytes]:
        return [REFUSALS + self._route, REFUSALS + self._caller]

    def paused(self) -> set[str]:
        paused = set()
        for key in (self._route, self._caller):
            if (record := self._table.get(key)) and record.refused:
                paused |= {edit for edit, at in record.refused.items() if self._now - at < PAUSE}
        return paused

    def accepted(self, edits: tuple[str, ...], writes: Writes) -> None:
        record = self._table.get(self._route) or _NOTHING
        for edit in edits:
            if edit in record.refused or self._now - record.accepted.get(edit, -_REFRESH) >= _REFRESH:
                refused = {edit: at for edit, at in record.refused.items() if edit not in edits}
                self._put(self._route, Refusals(record.accepted | dict.fromkeys(edits, self._now), refused), writes)
                return

    def refused(self, edits: tuple[str, ...], writes: Writes) -> str:
        """Pause these edits, and say how widely: an edit that passes for others is paused for this caller alone."""
        accepted = (self._table.get(self._route) or _NOTHING).accepted
        passing = [edit for edit in edits if edit in accepted and self._now - accepted[edit] < _ACCEPTED_FOR]
        failing = [edit for edit in edits if edit not in passing]
        for key, paused in ((self._caller, passing), (self._route, failing)):
            if paused:
                record = self._table.get(key) or _NOTHING
                self._put(key, Refusals(record.accepted, record.refused | dict.fromkeys(paused, self._now)), writes)
        return "route" if failing else "caller"

    def _put(self, key: bytes, record: Refusals, writes: Writes) -> None:
        self._table.put(key, record, busy=True)
        writes.records[REFUSALS + key] = record


@lru_cache(maxsize=64)
def _route_key(path: str, model: str) -> bytes:
    return sha256(f"{path}\0{model}".encode(errors="replace")).digest()[:12]
