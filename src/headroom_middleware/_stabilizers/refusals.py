"""Stop making an edit for a while once it has been refused."""

from hashlib import sha256

from .._stores.memory import Memory
from .._stores.records import REFUSALS, Refusals, Writes

PAUSE = 900.0
_ACCEPTED_FOR = 3600.0
_REFRESH = 60.0  # a success is written down this often, not for every request


class Pauses:
    """The edits that are paused for one request: on its route and model, or for its caller there."""

    def __init__(self, path: str, model: str, caller: bytes, now: float) -> None:
        self._route = REFUSALS + sha256(f"{path}\0{model}".encode(errors="replace")).digest()[:12]
        self._caller = self._route + caller
        self._now = now

    def keys(self) -> list[bytes]:
        return [self._route, self._caller]

    def paused(self, memory: Memory) -> set[str]:
        records = filter(None, (memory.get(self._route, Refusals), memory.get(self._caller, Refusals)))
        return {edit for record in records for edit, at in record.refused.items() if self._now - at < PAUSE}

    def accepted(self, edits: tuple[str, ...], memory: Memory, writes: Writes) -> None:
        record = memory.get(self._route, Refusals) or Refusals({}, {})
        if any(
            edit in record.refused or self._now - record.accepted.get(edit, -_REFRESH) >= _REFRESH for edit in edits
        ):
            refused = {edit: at for edit, at in record.refused.items() if edit not in edits}
            accepted = record.accepted | dict.fromkeys(edits, self._now)
            memory.put(self._route, Refusals(accepted, refused), writes, busy=True)

    def refused(self, edits: tuple[str, ...], memory: Memory, writes: Writes) -> str:
        """Pause these edits, and say how widely: an edit that passes for others is paused for this caller alone."""
        route = memory.get(self._route, Refusals) or Refusals({}, {})
        passing = [
            edit for edit in edits if edit in route.accepted and self._now - route.accepted[edit] < _ACCEPTED_FOR
        ]
        failing = [edit for edit in edits if edit not in passing]
        for key, paused in ((self._caller, passing), (self._route, failing)):
            if paused:
                record = memory.get(key, Refusals) or Refusals({}, {})
                refused = record.refused | dict.fromkeys(paused, self._now)
                memory.put(key, Refusals(record.accepted, refused), writes, busy=True)
        return "route" if failing else "caller"
