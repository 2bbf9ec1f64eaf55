"""Say why a request missed, where, and what would win the loss back."""

from msgspec.structs import replace

from ..._memory.tables import Tables
from ..._model.decision import Decision
from ..._model.diagnosis import Diagnosis
from ..._model.repeats import Repeats
from ..._model.usage import Usage
from .advice import drift_advice
from .case import Case
from .causes import HIT, by_prefix
from .client import client_advice
from .suspects import excuse
from .unknown import without_counts
from .unstable import with_repeats

__all__ = ["diagnose", "drift_advice"]

_HARMLESS = replace(HIT, harmless_drift=True)


def diagnose(decision: Decision, repeats: Repeats, usage: Usage, tables: Tables) -> Diagnosis:
    if usage.input is None or usage.read is None:
        return without_counts(decision, usage)
    request, drift = decision.request, decision.recall.continuity.drift
    call = request.prompt.call
    host = tables.hosts.get(request.caller.account, call.provider, call.model.digest)
    if usage.read:
        host.saw_read(usage.read)
    case = Case(decision, repeats, usage, host, usage.input, usage.read)

    diagnosis = by_prefix(case)
    if repeats.size:
        diagnosis = with_repeats(case, diagnosis)
    if diagnosis is HIT:
        excuse(case)
        return _HARMLESS if drift and drift.subsystem == "parameters" else HIT
    return replace(diagnosis, client_advice=client_advice(case, diagnosis, tables))
