"""All that is known of one exchange, for spans, metrics and logs to draw on."""

from msgspec import Struct

from .._apis.routes import Match
from .._model.result import Result
from .._model.usage import Usage
from .._stages.analysis import Analysis
from .._stages.diagnose import Diagnosis
from .._stages.gate import Auth


class Report(Struct):
    route: Match
    result: Result
    started: int  # nanoseconds
    auth: Auth | None = None
    analysis: Analysis | None = None  # None if the body was not read, or we failed on it
    status: int | None = None
    accepted: bool = False  # a 2xx has started
    usage: Usage | None = None
    diagnosis: Diagnosis | None = None
    refused: tuple[str, ...] = ()
    pause_scope: str | None = None
    faults: list[tuple[str, str]] = []  # our own, as (stage, exception class)
    own_time: float = 0.0
