"""The names and values on the span and its events. docs/telemetry.md lists them all."""

from typing import Any

from opentelemetry.trace import Span

from .._model.result import Drift
from .._stages.analysis import Analysis
from .._stages.placement.marker import Wish
from .report import Report

Attributes = dict[str, Any]

MAX_VALUE_LENGTH = 256  # of what a client chooses
_STREAM_PATHS = "-stream", ":streamRawPredict"
_LIFETIMES = {300: "5m", 1800: "30m", 3600: "1h", 43200: "12h"}


def opening_attributes(report: Report) -> Attributes:
    """Given at the start, where a sampler sees them."""
    attributes: Attributes = {"gen_ai.operation.name": "chat", "headroom.api": report.route.api.name}
    if analysis := report.analysis:
        call = analysis.prompt.call
        attributes["gen_ai.provider.name"] = call.provider
        attributes["gen_ai.request.model"] = call.requested_model[:MAX_VALUE_LENGTH]
        attributes["gen_ai.request.stream"] = bool(call.fields.get("stream")) or report.route.path.endswith(
            _STREAM_PATHS
        )
        if analysis.conversation:
            attributes["gen_ai.conversation.id"] = analysis.conversation[:MAX_VALUE_LENGTH]
    elif report.route.provider:
        attributes["gen_ai.provider.name"] = report.route.provider
    return attributes


def closing_attributes(report: Report) -> Attributes:
    result = report.result
    attributes: Attributes = {
        "http.response.status_code": report.status,
        "headroom.auth.mode": report.auth and report.auth.mode,
        "headroom.edits": result.edits or None,
        "headroom.skip.reason": result.skip_reason,
        "headroom.affinity_key": result.affinity_key,
        "headroom.overhead": report.own_time,
        "headroom.retry.refused_edits": report.refused or None,
        "headroom.retry.pause_scope": report.pause_scope,
        "headroom.error.stages": [stage for stage, _ in report.faults] or None,
        "headroom.error.types": [kind for _, kind in report.faults] or None,
        "headroom.cache.outcome": result.outcome,
        "headroom.cache.miss_cause": result.miss_cause,
        "headroom.cache.tokens_lost": result.tokens_lost,
        "headroom.cache.advice": result.advice,
        "headroom.cost.usd": result.cost,
        "headroom.cost.saving_usd": result.saving,
        "headroom.cost.lost_usd": result.cost_lost,
    }
    if diagnosis := report.diagnosis:
        attributes["headroom.cache.not_marked_by"] = diagnosis.unmarked_by
        attributes["headroom.cache.idle_seconds"] = diagnosis.idle
    if usage := report.usage:
        rate = None
        if usage.input and usage.read is not None:
            rate = min(1.0, usage.read / usage.input)
        attributes |= {
            "gen_ai.response.id": usage.response_id,
            "gen_ai.response.model": usage.response_model,
            "gen_ai.response.finish_reasons": usage.finish_reasons,
            "gen_ai.usage.input_tokens": usage.input,
            "gen_ai.usage.output_tokens": usage.output,
            "gen_ai.usage.cache_read.input_tokens": usage.read,
            "gen_ai.usage.cache_write.input_tokens": usage.write,
            "gen_ai.usage.cache_creation.input_tokens": usage.write,  # the older name, which some backends want
            "headroom.usage.cache_write.short_tokens": usage.short_write,
            "headroom.usage.cache_write.long_tokens": usage.long_write,
            "headroom.usage.inconsistent": usage.inconsistent or None,
            "headroom.cache.hit_rate": rate,
            "headroom.cache.provider_diagnostic": usage.diagnostic,
        }
    if report.analysis:
        attributes |= _prompt_attributes(report.analysis)
    if result.drift:
        attributes |= _drift_attributes(result.drift)
    return _known(attributes)


def add_events(span: Span, report: Report) -> None:
    if drift := report.result.drift:
        span.add_event("prefix_drift", _known(_drift_attributes(drift)), report.started)
    for found in report.result.findings:
        attributes: Attributes = {
            "headroom.volatile.kind": found.kind,
            "headroom.volatile.path": found.path,
            "headroom.volatile.byte_offset": found.byte_offset,
            "headroom.volatile.recommendation": found.recommendation,
        }
        span.add_event("volatile_content", attributes, report.started)


def _prompt_attributes(analysis: Analysis) -> Attributes:
    plan, tools, path = analysis.plan, analysis.prompt.tools, analysis.chain.path
    marked = sorted(plan.markers)
    lifetimes = [_LIFETIMES[plan.write_points[at]] for at in marked]
    declined = []
    if plan.chooser == "middleware" and analysis.chain.rules.style == "markers":
        declined = [
            f"{path(cut.position)}: {cut.habit.short:.0%} likely to come back within 5m"
            for cut in analysis.cuts
            if cut.habit and cut.position > max(marked, default=-1)
        ]
    return {
        "headroom.prefix.status": analysis.watch.status,
        "headroom.holdout.arm": analysis.arm,
        "headroom.tools.skip_reason": tools and tools.left_alone,
        "headroom.retry.paused_edits": sorted(analysis.paused) or None,
        "headroom.volatile.count": len(analysis.findings),
        "headroom.markers.chosen_by": plan.chooser,
        "headroom.markers.paths": list(map(path, marked)) or None,
        "headroom.markers.ttls": lifetimes or None,
        "headroom.markers.reasons": list(map(_reason, map(plan.markers.__getitem__, marked), lifetimes)) or None,
        "headroom.markers.declined": declined or None,
    }


def _reason(wish: Wish, lifetime: str) -> str:
    _, reason, chance = wish
    return reason if chance is None else f"{chance:.0%} {reason} within {lifetime}"


def _drift_attributes(drift: Drift) -> Attributes:
    return {
        "headroom.drift.subsystem": drift.subsystem,
        "headroom.drift.path": drift.path,
        "headroom.drift.cause": drift.cause,
        "headroom.drift.absorbed": drift.absorbed,
        "headroom.drift.previous_hash": drift.previous_hash,
        "headroom.drift.new_hash": drift.new_hash,
        "headroom.drift.age": drift.age,
        "headroom.drift.line": drift.line,
        "headroom.drift.byte_offset": drift.byte_offset,
        "headroom.drift.volatile_kind": drift.volatile_kind,
    }


def _known(attributes: Attributes) -> Attributes:
    return {name: value for name, value in attributes.items() if value is not None}
