"""The records of this process. Every decision reads them; a shared store only refreshes them."""

from typing import Any

from .._model.records import Conversation, Habits, Link, Record, Refusals
from .._wire.memo import ENTRY_BYTES
from .quota import Quota
from .table import Table

_MIB = 2**20
_PROMOTIONS, _PROMOTION_PERIOD = 500, 600


class Tables:
    """Write to them from one thread at a time."""

    def __init__(self) -> None:
        self.links = Table[Link](32_000, 40_000)  # some 500 bytes each
        self.refusals = Table[Refusals](1024, 2048)
        self.conversations = Table[Conversation](14 * _MIB, 18 * _MIB, _conversation_bytes)
        self.habits = Table[Habits](2 * _MIB, 6 * _MIB, _habits_bytes)
        self._promotions = Quota(_PROMOTION_PERIOD, 4096)

    def may_promote(self, caller: bytes, now: float) -> bool:
        """Whether one more of this caller's conversations may count as busy, so that no caller fills that tier."""
        return self._promotions.take(caller, now, _PROMOTIONS)

    def refresh(self, fetched: dict[bytes, Record]) -> None:
        """Take in other workers' records, but not over a later one of ours that is still on its way to the store."""
        tables: dict[type, Table[Any]]
        tables = {Link: self.links, Conversation: self.conversations, Habits: self.habits, Refusals: self.refusals}
        for key, theirs in fetched.items():
            table = tables[type(theirs)]
            ours = table.get(key[1:])
            if theirs != ours and (ours is None or _written_at(theirs) >= _written_at(ours)):
                table.put(key[1:], theirs, busy=False)


def _written_at(record: Record) -> float:
    if isinstance(record, Link):
        return record.sent_at
    if isinstance(record, Conversation):
        return max((branch.sent_at for branch in record.branches), default=0)
    if isinstance(record, Refusals):
        return record.changed
    return 0  # the store's habits sum up every worker's


def _habits_bytes(habits: Habits) -> int:
    return ENTRY_BYTES + 200 + 750 * len(habits.tallies)


def _conversation_bytes(conversation: Conversation) -> int:
    total = ENTRY_BYTES + 100
    for branch in conversation.branches:
        total += 700 + len(branch.message_digests) + 150 * len(branch.tools)
        for block in branch.system_blocks:
            total += 150 + len(block.lines)
    return total
