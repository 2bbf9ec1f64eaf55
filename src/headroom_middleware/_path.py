"""The path of one request, from top to bottom. It pauses wherever it needs the store, the gateway or the answer."""

from collections.abc import Generator
from typing import Any

from ._apis.routes import Match
from ._engine import Engine
from ._memory.memory import Memory
from ._model.caller import Headers
from ._model.decision import Decision
from ._model.json import UnreadableError
from ._model.records import LINK, Writes
from ._model.report import Report
from ._model.request import Policy, Request
from ._model.steps import Fetch, Forward, Step
from ._model.usage import Usage
from ._stages.admit import admit, lay_out
from ._stages.diagnose import diagnose
from ._stages.drift import remember, revise
from ._stages.gate import classify
from ._stages.placement.cuts import foresee, habit_keys
from ._stages.placement.learning import learn
from ._stages.plan import decide
from ._stages.recall import look_up, recall_keys
from ._stages.record import correct, links_to_write, record
from ._stages.refusal import HeldAnswer
from ._stages.result import show_decision
from ._wire import volatile
from ._wire.writer import write_body

# It yields None to let the answer pass, and is then resumed when the response has ended.
Path = Generator[Step | None, Any, None]


def follow(engine: Engine, route: Match, headers: Headers, body: bytes, report: Report) -> Path:
    settings, memory, writes = engine.settings, engine.memory, Writes()

    auth = classify(headers, settings)
    report.auth_mode = auth.mode
    request = admit(body, headers, auth, route, engine.reader, settings)
    del body  # the prompt has it, and lets it go once the response starts

    if engine.store:
        report.stage = "store"
        fetched = yield Fetch(_store_keys(engine, request))
        with memory.lock:
            memory.tables.refresh(fetched)

    report.stage = "rewrite"
    policy = Policy(settings, request.hands_off, memory.pauses.paused(request))
    decision = _decide(request, policy, memory)
    try:
        edited = _write(decision)
    except UnreadableError as error:  # a block that was to be marked repeats a key
        decision, edited = _decide(request, Policy(settings, error.args[0], policy.paused), memory), None

    held: HeldAnswer | None = yield from _forward(decision, Forward(edited), memory, report)
    del edited
    if held:
        report.stage = "refusal"
        report.refused = held.blamed(decision.plan.edits)
        if report.refused:
            decision = _decide(request, Policy(settings, "refused", policy.paused), memory)
            yield from _forward(decision, Forward(), memory, report)
    request.prompt.body = request.prompt.parsed = b""  # a stream may go on for minutes
    if not report.accepted:
        return

    report.stage = "remember"
    with memory.lock:
        busy = remember(request, decision.recall, memory.tables, writes)
        written = record(decision, memory.tables.links, busy)
        if decision.plan.edits:
            memory.pauses.accepted(request, decision.plan.edits, writes)
        if report.refused:
            report.pause_scope = memory.pauses.refused(request, report.refused, writes)
        if request.prompt.system.findings:
            report.unwarned = memory.steadiness.commit(volatile.current(request.prompt.system.findings, request.now))

    usage: Usage = yield None

    report.stage = "diagnose"
    if usage.inconsistent:
        usage = Usage()
    with memory.lock:
        report.diagnosis = diagnosis = diagnose(decision, usage, memory.tables)
        learn(decision, written, usage, memory.ledger, writes)
        correct(decision, written, usage, missed=diagnosis.cause == "provider")
        revise(request, decision.recall, usage, memory.tables, writes)
    if engine.store:
        writes.records.update((LINK + decision.recall.chain.link(at), link) for at, link in written.links.items())
        engine.store.push(writes)


def _store_keys(engine: Engine, request: Request) -> list[bytes]:
    """All that a shared store may know about this request."""
    pauses = engine.memory.pauses
    policy = Policy(engine.settings, request.hands_off, pauses.paused(request))
    chain = lay_out(request, policy)
    return [*recall_keys(request, chain), *habit_keys(request, chain, policy), *pauses.keys(request)]


def _decide(request: Request, policy: Policy, memory: Memory) -> Decision:
    chain, candidates = lay_out(request, policy), request.prompt.system.findings
    with memory.lock:
        recall = look_up(request, chain, memory.tables)
        outlook = foresee(request, recall, policy, memory.ledger)
        findings = memory.steadiness.unsteady(volatile.current(candidates, request.now)) if candidates else ()
        pending_blocks = memory.in_flight.pending_blocks(recall.sought)
    plan = decide(request, recall, outlook, policy)
    return Decision(request, policy, recall, outlook, plan, findings, pending_blocks)


def _write(decision: Decision) -> bytes | None:
    plan = decision.plan
    return write_body(decision.recall.chain, plan.block_markers, plan.fields) if plan.edits else None


def _forward(decision: Decision, step: Forward, memory: Memory, report: Report) -> Generator[Step, Any, Any]:
    """The request is in flight until the gateway answers."""
    links = links_to_write(decision.recall, decision.plan)
    show_decision(report, decision)
    try:
        memory.in_flight.announce(links)
        return (yield step)
    finally:
        memory.in_flight.withdraw(links)
