"""Why a request read what it did from the cache."""

from msgspec import Struct


class Diagnosis(Struct, frozen=True):
    outcome: str
    cause: str | None = None
    tokens_lost: int | None = None
    advice: str | None = None
    unmarked_by: str | None = None
    idle: float | None = None
    path: str | None = None  # where the loss starts
    line: int | None = None
    remedy: str | None = None
    client_advice: str | None = None  # in place of `advice`, where that tells of other callers' traffic
    harmless_drift: bool = False  # the conversation changed, but usage shows that nothing was lost by it
