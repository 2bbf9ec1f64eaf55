"""One exchange from start to end, the same for both shells. No fault in here reaches the request."""

import re
from collections.abc import Callable
from time import perf_counter, time_ns
from typing import TypeVar, TypeVarTuple

from ._apis.routes import Match
from ._engine import Pipeline
from ._memory.budget import PROCESS_BUDGET
from ._model.caller import Headers
from ._model.json import UnreadableError
from ._model.records import Record
from ._model.result import Result
from ._model.usage import Usage
from ._stages import caller as _caller
from ._stages import gate as _gate
from ._stages.analysis import Analysis
from ._stages.refusal import HeldAnswer
from ._telemetry.report import Report
from ._telemetry.spans import RequestSpan
from ._wire.response.tap import Tap, ignore

RESULT_KEY = "headroom"
ACTIVE_KEY = "headroom.active"  # there while a middleware has the request, so that wrapping twice acts once

_OTHER_CHARSET = re.compile(r'charset\s*=(?!\s*"?utf-?8\b)', re.IGNORECASE)

Arguments = TypeVarTuple("Arguments")
Value = TypeVar("Value")


class Exchange:
    """A shell calls `hold` for each piece of the body, then `read`, `rewrite`, `start_span`, `respond`, `feed` for
    each chunk, and always `finish`."""

    def __init__(self, pipeline: Pipeline, route: Match, headers: Headers) -> None:
        self._pipeline, self._headers = pipeline, headers
        self.result = Result()
        self.report = Report(route, self.result, time_ns())
        self.span: RequestSpan | None = None
        self._tap: Tap | None = None
        self._held = 0
        self.feed: Callable[[bytes], None] = ignore
        self._unfinished = {"once": True}  # popping is atomic, so `finish` acts once from whichever thread

        length = headers.get("content-length", "")
        if ("content-encoding" in headers or ";" in headers.get("content-type", "")) and _is_encoded(headers):
            self.skip("encoded_body")
        elif length.isdecimal() and (len(length) > 18 or int(length) > pipeline.settings.max_body_bytes):
            self.skip("too_large")

    def attempt(self, stage: str, step: Callable[[*Arguments], Value], *arguments: *Arguments) -> Value | None:
        """Run a step of ours. If it fails, count that and return None."""
        started = perf_counter()
        try:
            return step(*arguments)
        except Exception as error:
            self.failed(stage, error)
            return None
        finally:
            self.report.own_time += perf_counter() - started

    def failed(self, stage: str, error: Exception) -> None:
        self._pipeline.report(stage, error)
        self.report.faults.append((stage, type(error).__name__))

    def skip(self, reason: str) -> None:
        self.result.skip_reason = reason

    def hold(self, size: int) -> None:
        """Ask to keep this much more of the body. If not, the rest streams through unread."""
        limit = self._pipeline.settings.max_body_bytes
        if self._held + size > limit:
            self.skip("too_large")
        elif PROCESS_BUDGET.take(size, limit):
            self._held += size
        else:
            self.skip("busy")

    def read(self, body: bytes) -> list[bytes] | None:
        """Return the keys to fetch from the shared store, if there is one."""
        analysis = self.report.analysis = self.attempt("read", self._read, body)
        if analysis is None:
            self.skip(self.result.skip_reason or "error")
            return None
        return self.attempt("store", analysis.keys) if self._pipeline.store else None

    def _read(self, body: bytes) -> Analysis | None:
        pipeline, headers, route = self._pipeline, self._headers, self.report.route
        self.report.auth = auth = _gate.classify(headers, pipeline.settings)
        caller = _caller.identify(headers, pipeline.settings)
        try:
            api, prompt = pipeline.reader.read(body, route, caller)
        except UnreadableError as error:
            self.skip(error.args[0])
            return None
        hands_off = _gate.reason_to_only_observe(headers, auth, prompt.call, pipeline.settings)
        return Analysis(pipeline.settings, pipeline.state, api, prompt, route.key, headers, caller, hands_off)

    def rewrite(self, fetched: dict[bytes, Record] | None = None) -> bytes | None:
        """Return the new body, or None if the original goes on."""
        analysis, result = self.report.analysis, self.result
        if analysis is None:
            return None
        plan = self.attempt("rewrite", analysis.make_plan, fetched)
        if plan is None:
            self.attempt("rewrite", analysis.withdraw)
            self.report.analysis, result.edits, result.skip_reason = None, (), "error"
            return None
        result.affinity_key, result.edits = analysis.affinity_key, plan.edits
        result.findings, result.drift = analysis.findings, analysis.watch.drift
        if not plan.edits:
            unchanged = "client_markers" if plan.chooser == "client" else "nothing_to_change"
            result.skip_reason = analysis.hands_off or ("paused" if analysis.paused else unchanged)
        body, plan.body = plan.body, None
        return body

    def start_span(self) -> RequestSpan | None:
        if self.span is None and self._pipeline.spans.wanted():
            self.span = self.attempt("telemetry", self._pipeline.spans.start, self.report, self._headers)
        return self.span

    def suspects(self, status: int) -> bool:
        """Whether an answer with this status may be a refusal of our edits, and so should be held."""
        return status in (400, 422) and bool(self.result.edits) and self._pipeline.settings.retry_refused

    def should_retry(self, answer: HeldAnswer) -> bool:
        """If so, the shell drops that answer and calls the gateway again with the original body."""
        report = self.report
        report.refused = self.attempt("refusal", answer.blamed, self.result.edits) or ()
        if report.refused and report.analysis:
            self.attempt("refusal", report.analysis.step_aside, "refused")
            self.rewrite()
        return bool(report.refused)

    def respond(self, status: int, content_type: str, encoding: str) -> None:
        """The response that the client will see has started."""
        report = self.report
        first, report.status, report.accepted = report.status is None, status, 200 <= status < 300
        if first and report.accepted:
            self._tap = self.attempt("response", Tap, report.route.api, content_type.lower(), encoding.strip().lower())
            self.feed = self._tap.feed if self._tap else ignore
            if report.analysis:
                self.attempt("remember", self._admit, report.analysis)
        self._release()

    def _admit(self, analysis: Analysis) -> None:
        report, unwarned = self.report, analysis.admit()
        if report.refused:
            report.pause_scope = analysis.pause(report.refused)
        if unwarned or report.result.drift or analysis.hands_off:
            self._pipeline.log.admitted(report, unwarned)

    def tap_failed(self, error: Exception) -> None:
        """Shells guard `feed` themselves, since one more call for every chunk would double its cost."""
        self.failed("response", error)
        self.feed, self._tap = ignore, None

    def _release(self) -> None:
        held, self._held = self._held, 0
        if held:
            PROCESS_BUDGET.give_back(held)
            if analysis := self.report.analysis:
                if analysis.announced:
                    self.attempt("remember", analysis.withdraw)
                analysis.prompt.body = analysis.prompt.parsed = b""  # a stream may go on for minutes

    def finish(self, error: BaseException | None = None) -> None:
        if not self._unfinished.pop("once", False):
            return
        report = self.report
        if self._held:
            self._release()
        if report.accepted:
            report.usage = (self._tap and self.attempt("response", self._tap.close)) or Usage()
            self.attempt("diagnose", self._conclude, report.usage)
        if span := self.span or (report.status is None and self.start_span()):
            self.attempt("telemetry", span.end, report, error)
        if self._pipeline.instruments.wanted():
            self.attempt("telemetry", self._pipeline.instruments.record, report)

    def _conclude(self, usage: Usage) -> None:
        result, analysis, pipeline = self.result, self.report.analysis, self._pipeline
        result.input_tokens, result.output_tokens = usage.input, usage.output
        result.cache_read_tokens, result.cache_write_tokens = usage.read, usage.write
        provider, model, long_write = self.report.route.provider or "", "", usage.long_write
        if usage.inconsistent:
            usage = Usage()
        if analysis:
            provider, model = analysis.prompt.call.provider, analysis.prompt.call.model.name
            self.report.diagnosis = diagnosis = analysis.conclude(usage)
            result.outcome, result.miss_cause = diagnosis.outcome, diagnosis.cause
            result.tokens_lost, result.advice = diagnosis.tokens_lost, diagnosis.advice
            if usage.write and long_write is None:
                long_write = analysis.long_write(usage)
            if pipeline.store:
                pipeline.store.push(analysis.for_the_store())
        long_write = min(long_write, usage.write or 0) if long_write else 0
        now = analysis.now if analysis else pipeline.settings.clock()
        if bill := pipeline.prices.bill(provider, model, usage, long_write, result.tokens_lost, now):
            result.cost, result.saving, result.cost_lost = bill.cost, bill.saving, bill.lost


def _is_encoded(headers: Headers) -> bool:
    compressed = headers.get("content-encoding", "").strip().lower() not in ("", "identity")
    return compressed or bool(_OTHER_CHARSET.search(headers.get("content-type", "")))
