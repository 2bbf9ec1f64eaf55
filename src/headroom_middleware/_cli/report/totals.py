"""Sums over requests, and a table of them that stays within bounds."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from .request import Request

MOST_ROWS = 20_000

Key = TypeVar("Key", bound=Hashable)


@dataclass(slots=True)
class Totals:
    requests: int = 0
    priced_requests: int = 0
    cost: float = 0.0
    saving: float = 0.0
    lost: float = 0.0
    input_tokens: int = 0
    read_tokens: int = 0
    lost_tokens: int = 0

    @property
    def hit_rate(self) -> float | None:
        return self.read_tokens / self.input_tokens if self.input_tokens else None

    def add(self, request: Request) -> None:
        self.requests += 1
        self.priced_requests += request.cost is not None
        self.cost += request.cost or 0.0
        self.saving += request.saving
        self.lost += request.lost
        self.lost_tokens += request.lost_tokens
        if request.input_tokens and not request.inconsistent:
            self.input_tokens += request.input_tokens
            self.read_tokens += request.read_tokens

    def merge(self, other: "Totals") -> None:
        self.requests += other.requests
        self.priced_requests += other.priced_requests
        self.cost += other.cost
        self.saving += other.saving
        self.lost += other.lost
        self.input_tokens += other.input_tokens
        self.read_tokens += other.read_tokens
        self.lost_tokens += other.lost_tokens


@dataclass(slots=True)
class Row:
    example: Request  # the one that lost most
    labels: dict[str, str]  # those that all its requests share, as with the model and the path
    model: str | None
    path: str | None
    totals: Totals = field(default_factory=Totals)

    def add(self, request: Request) -> None:
        self.totals.add(request)
        if (request.lost, request.lost_tokens) > (self.example.lost, self.example.lost_tokens):
            self.example = request
        if request.model != self.model:
            self.model = None
        if request.path != self.path:
            self.path = None
        if self.labels and request.labels != self.labels:
            self.labels = {name: value for name, value in self.labels.items() if request.labels.get(name) == value}


class Table(Generic[Key]):
    """When it is full, its cheaper half is merged into `rest`. One-off prompts can each be an application."""

    def __init__(self) -> None:
        self.rows: dict[Key, Row] = {}
        self.rest = Totals()

    def add(self, key: Key, request: Request) -> None:
        row = self.rows.get(key)
        if row is None:
            if len(self.rows) >= MOST_ROWS:
                self._merge_cheaper_half()
            row = self.rows[key] = Row(request, request.labels, request.model, request.path)
        row.add(request)

    def _merge_cheaper_half(self) -> None:
        def weight(key: Key) -> tuple[float, int]:
            totals = self.rows[key].totals
            return totals.cost + totals.lost, totals.input_tokens

        for key in sorted(self.rows, key=weight)[: MOST_ROWS // 2]:
            self.rest.merge(self.rows.pop(key).totals)
