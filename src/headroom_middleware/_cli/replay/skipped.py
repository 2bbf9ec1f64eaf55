"""The lines that were not replayed, counted in bounded memory."""

from bisect import insort
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from ..messages import clipped

Kind = Literal["bad", "not_covered", "not_billed", "refused"]

_MOST_REASONS = 20  # of each kind
_MOST_LINES = 100  # named for each reason
_LONGEST_REASON = 200
_VERBS = {
    "bad": "",
    "not_covered": " is for an API that is not covered",
    "not_billed": " was not billed",
    "refused": " would be refused",
}


@dataclass
class Group:
    kind: Kind
    reason: str
    count: int = 0
    lines: list[int] = field(default_factory=list)


class Skipped:
    def __init__(self) -> None:
        self.counts_entries = False  # the file holds lists, so its numbers are not those of lines
        self._groups: dict[tuple[Kind, str], Group] = {}
        self._reasons: Counter[Kind] = Counter()

    @property
    def groups(self) -> list[Group]:
        return sorted(self._groups.values(), key=lambda group: (group.kind, group.lines[0]))

    @property
    def unit(self) -> str:
        return "entry" if self.counts_entries else "line"

    def add(self, kind: Kind, reason: str, line: int) -> None:
        key = kind, clipped(reason, _LONGEST_REASON)
        if key not in self._groups:
            self._reasons[kind] += 1
            key = key if self._reasons[kind] <= _MOST_REASONS else (kind, "other reasons")
        group = self._groups.setdefault(key, Group(*key))
        group.count += 1
        insort(group.lines, line)
        del group.lines[_MOST_LINES:]

    def first(self) -> str | None:
        group = min(self._groups.values(), key=lambda group: group.lines[0], default=None)
        if group is None:
            return None
        return f"{self.unit} {group.lines[0]}{_VERBS[group.kind]}: {group.reason}"
