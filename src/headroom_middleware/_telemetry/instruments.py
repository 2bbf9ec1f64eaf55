"""Metrics. Every label takes its values from a small set."""

from collections.abc import Callable

from opentelemetry import metrics

from .._model.report import Report
from .._model.settings import Settings
from .._version import VERSION
from . import SCOPE
from .attributes import MAX_VALUE_LENGTH, Attributes
from .labels import OTHER, MetricLabels
from .providers import ProviderWatch

MAX_MODEL_LABELS = 40  # with a price, and as many again without, so that invented names cannot crowd out real ones
_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0)


class Instruments:
    def __init__(self, settings: Settings, rates: Callable[[str, str, int, float], object]) -> None:
        provider = settings.meter_provider
        self._own_labels = MetricLabels(settings.labels if isinstance(settings.labels, dict) else ())
        self._rates = rates
        self.wanted = ProviderWatch(provider, metrics.get_meter_provider).found
        meter = metrics.get_meter(SCOPE, VERSION, provider)
        counter = meter.create_counter
        self._requests = counter("headroom.requests", "{request}", "Requests, by cache outcome and miss cause")
        self._tokens = counter("headroom.tokens", "{token}", "Tokens, by kind; the kinds do not overlap")
        self._tokens_lost = counter("headroom.lost.tokens", "{token}", "Tokens that could have been read from cache")
        self._cost = counter("headroom.cost", "{USD}", "Cost at list prices")
        self._cost_lost = counter("headroom.lost.cost", "{USD}", "What the lost tokens cost over reading them")
        self._saving = meter.create_up_down_counter("headroom.saving", "{USD}", "Net saving against no caching")
        self._edits = counter("headroom.edits", "{request}", "Requests edited, by edit")
        self._skips = counter("headroom.skips", "{request}", "Requests passed on unchanged, by reason")
        self._retries = counter("headroom.retries", "{request}", "Requests sent again unedited, by the edit refused")
        self._errors = counter("headroom.errors", "{error}", "The middleware's own errors, by stage")
        self._drift = counter("headroom.prefix_drift.detected", "{request}", "Requests whose prefix drifted")
        self._volatile = counter("headroom.volatile.detected", "{finding}", "Volatile values in system prompts")
        self._duration = meter.create_histogram(
            "headroom.overhead", "s", "Time spent in the middleware", explicit_bucket_boundaries_advisory=_SECONDS
        )
        self._models: tuple[set[str], set[str]] = set(), set()

    def error(self, stage: str, report: Report | None = None) -> None:
        own = self._own_labels.capped(report.result.labels, report.accepted) if report else {}
        self._errors.add(1, {**own, "headroom.error.stage": stage})

    def record(self, report: Report) -> None:
        result = report.result
        own = self._own_labels.capped(result.labels, report.accepted) if result.labels else {}
        labels = self._labels(report) | own
        cause = {"headroom.cache.miss_cause": result.miss_cause} if result.miss_cause else {}
        self._requests.add(1, {**labels, "headroom.cache.outcome": result.outcome, **cause})
        self._duration.record(report.own_time, {**own, "headroom.api": report.api})
        for edit in result.edits:
            self._edits.add(1, {**labels, "headroom.edit": edit})
        for edit in report.refused:
            self._retries.add(1, {**labels, "headroom.edit": edit})
        if result.skip_reason:
            self._skips.add(1, {**labels, "headroom.skip.reason": result.skip_reason})
        if not report.accepted:
            return

        if drift := result.drift:
            kind: Attributes = {"headroom.drift.subsystem": drift.subsystem, "headroom.drift.absorbed": drift.absorbed}
            self._drift.add(1, {**labels, **kind})
        for found in result.findings:
            self._volatile.add(1, {**labels, "headroom.volatile.kind": found.kind})
        if (usage := report.usage) and not usage.inconsistent:
            uncached = usage.input and usage.input - (usage.read or 0) - (usage.write or 0)
            counts = ("uncached", uncached), ("cache_read", usage.read), ("cache_write", usage.write)
            for name, count in (*counts, ("output", usage.output)):
                if count:
                    self._tokens.add(count, {**labels, "headroom.token.kind": name})
        if report.diagnosis and report.diagnosis.remedy:
            cause["headroom.cache.remedy"] = report.diagnosis.remedy
        if result.tokens_lost:
            self._tokens_lost.add(result.tokens_lost, labels | cause)
        if result.cost_lost:
            self._cost_lost.add(result.cost_lost, labels | cause)
        if result.cost is not None:
            self._cost.add(result.cost, labels)
        if result.saving is not None:
            self._saving.add(result.saving, labels)

    def _labels(self, report: Report) -> Attributes:
        if report.decision is None:
            return {"gen_ai.provider.name": report.provider or OTHER, "gen_ai.request.model": OTHER}
        request = report.decision.request
        call = request.prompt.call
        model = call.requested_model[:MAX_VALUE_LENGTH]
        unpriced, priced = self._models
        if model not in priced and model not in unpriced:
            listed = report.result.cost and self._rates(call.provider, call.model.name, 0, request.now)
            admitted = priced if listed else unpriced
            if report.accepted and len(admitted) < MAX_MODEL_LABELS:
                admitted.add(model)
            else:
                model = OTHER
        labels = {"gen_ai.provider.name": call.provider, "gen_ai.request.model": model}
        if request.arm:
            labels["headroom.holdout.arm"] = request.arm
        return labels
