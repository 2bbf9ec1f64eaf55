"""This process's memory. Every decision reads it; a shared store only refreshes it."""

from threading import Lock
from typing import TypeVar

from cachetools import LRUCache

from .records import Conversation, Habits, Link, Record, Refusals, Writes

_NEW_BYTES = 32 * 2**20
_BUSY_BYTES = 40 * 2**20

Kind = TypeVar("Kind", Link, Conversation, Habits, Refusals)


class Memory:
    """Two tiers, so that a flood of conversations that never continue evicts only its own kind. Use under `lock`."""

    def __init__(self) -> None:
        self.lock = Lock()
        self._new: LRUCache[bytes, Record] = LRUCache(_NEW_BYTES, _weight)
        self._busy: LRUCache[bytes, Record] = LRUCache(_BUSY_BYTES, _weight)

    def get(self, key: bytes, kind: type[Kind]) -> Kind | None:
        record = self._busy.get(key) or self._new.get(key)
        return record if isinstance(record, kind) else None

    def put(self, key: bytes, record: Record, writes: Writes | None, *, busy: bool) -> None:
        if busy or key in self._busy:
            self._busy[key] = record
            if key in self._new:
                del self._new[key]
        else:
            self._new[key] = record
        if writes is not None:
            writes.records[key] = record

    def refresh(self, fetched: dict[bytes, Record]) -> None:
        """Take in other workers' records, but not over a later one of ours that is still on its way to the store."""
        for key, theirs in fetched.items():
            ours = self._busy.get(key) or self._new.get(key)
            if ours is None or _written_at(theirs) >= _written_at(ours):
                self.put(key, theirs, None, busy=False)


def _written_at(record: Record) -> float:
    if isinstance(record, Link):
        return record.seen
    if isinstance(record, Conversation):
        return max((branch.seen for branch in record.branches), default=0)
    if isinstance(record, Refusals):
        return max((*record.accepted.values(), *record.refused.values()), default=0)
    return 0  # the store's habits sum up every worker's


def _weight(record: Record) -> int:
    """Bytes held, the cache's own included."""
    if type(record) is Link:
        return 620
    if type(record) is Habits:
        return 700 + 700 * len(record.tallies)
    if type(record) is Conversation:
        return 500 + sum(
            700
            + len(branch.message_marks)
            + 150 * len(branch.tools)
            + sum(150 + len(lines) for _, lines in branch.system_blocks)
            for branch in record.branches
        )
    return 1000
