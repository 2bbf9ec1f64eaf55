"""All that is known of one exchange, for spans, metrics and logs to draw on."""

from msgspec import Struct

from .._analysis import Analysis
from .._detectors.diagnosis import Diagnosis
from .._gate import Auth
from .._response.usage import Usage
from .._result import Result
from .._routes import Match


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
