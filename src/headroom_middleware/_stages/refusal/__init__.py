"""Judge whether an error was the gateway's answer to one of our edits."""

from ..._memory.memory import Memory
from ..._model.decision import Decision
from ..._model.errors import ErrorAnswer, Suspicion
from ..._model.request import Request
from .blame import named_edits, suspect
from .reading import read_error


def worth_a_retry(decision: Decision, answer: ErrorAnswer, memory: Memory) -> Suspicion | None:
    suspicion = suspect(read_error(answer), decision.plan.edits, decision.request.prompt)
    with memory.lock:
        if suspicion and memory.futile.includes(decision.request, suspicion.kind):
            return None
    return suspicion


def learn_from_failed_retry(request: Request, suspicion: Suspicion, second: ErrorAnswer, memory: Memory) -> None:
    kind = read_error(second).kind
    with memory.lock:
        if kind.is_like(suspicion.kind):
            memory.futile.failed_alike(request, suspicion.kind)
        elif memory.futile.failed_otherwise(request):  # so the edit keeps drawing an error of its own
            memory.pauses.pause_for_caller(request, suspicion.edits)


def learn_from_late_error(decision: Decision, answer: ErrorAnswer, memory: Memory) -> None:
    """It cannot be retried. If it names an edit, the client's own next try should go without that."""
    edits = decision.plan.edits
    if edits and (named := named_edits(read_error(answer).text, edits)):
        with memory.lock:
            memory.pauses.pause_for_caller(decision.request, named)
