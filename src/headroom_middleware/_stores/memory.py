"""This process's memory. Every decision reads it; a shared store only refreshes it."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from cachetools import LRUCache
from lru import LRU

from .records import Conversation, Habits, Link, Record, Refusals

Kind = TypeVar("Kind", Link, Conversation, Habits, Refusals)

_MIB = 2**20


class Table(Generic[Kind]):
    """Two LRU tiers, so that a flood of conversations that never continue evicts only its own kind."""

    def __init__(self, new: Any, busy: Any) -> None:
        self._new, self._busy = new, busy

    def get(self, key: bytes) -> Kind | None:
        record: Kind | None = self._busy.get(key) or self._new.get(key)
        return record

    def put(self, key: bytes, record: Kind, busy: bool) -> None:
        if busy or key in self._busy:
            self._busy[key] = record
            if key in self._new:
                del self._new[key]
        else:
            self._new[key] = record


class Memory:
    """Not thread-safe. Records of one size are capped by count, in a faster cache than those capped in bytes."""

    def __init__(self) -> None:
        self.links = Table[Link](LRU(36_000), LRU(44_000))  # some 450 bytes each
        self.refusals = Table[Refusals](LRU(1024), LRU(2048))
        self.conversations = Table[Conversation](*_tiers(14 * _MIB, 18 * _MIB, _conversation_bytes))
        self.habits = Table[Habits](*_tiers(2 * _MIB, 6 * _MIB, _habits_bytes))

    def refresh(self, fetched: dict[bytes, Record]) -> None:
        """Take in other workers' records, but not over a later one of ours that is still on its way to the store."""
        tables: dict[type, Table[Any]]
        tables = {Link: self.links, Conversation: self.conversations, Habits: self.habits, Refusals: self.refusals}
        for key, theirs in fetched.items():
            table = tables[type(theirs)]
            ours = table.get(key[1:])
            if ours is None or _written_at(theirs) >= _written_at(ours):
                table.put(key[1:], theirs, busy=False)


def _tiers(new: int, busy: int, weight: Callable[[Any], int]) -> list[LRUCache[bytes, Any]]:
    return [LRUCache(new, weight), LRUCache(busy, weight)]


def _written_at(record: Record) -> float:
    if isinstance(record, Link):
        return record.seen
    if isinstance(record, Conversation):
        return max((branch.seen for branch in record.branches), default=0)
    if isinstance(record, Refusals):
        return record.changed
    return 0  # the store's habits sum up every worker's


def _habits_bytes(habits: Habits) -> int:
    return 700 + 700 * len(habits.tallies)


def _conversation_bytes(conversation: Conversation) -> int:
    total = 500
    for branch in conversation.branches:
        total += 700 + len(branch.message_marks) + 150 * len(branch.tools)
        for _, lines in branch.system_blocks:
            total += 150 + len(lines)
    return total
