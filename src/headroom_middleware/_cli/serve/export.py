"""Where `serve` sends its telemetry: over OTLP, to a file, both or nowhere."""

import os
import sys
from collections.abc import Callable, Sequence

from opentelemetry import trace
from opentelemetry.exporter.otlp.json.file.trace_exporter import FileSpanExporter
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult

from ... import configure_opentelemetry
from ..._integrations.export import otlp_is_asked_for

if sys.platform != "win32":
    import fcntl

_DELAY_MILLISECONDS = 200  # the SDK's five seconds would keep the last requests out of a report made at once


def start_export(spans_path: str | None) -> Callable[[], None]:
    """Returns what to call at shutdown. The middleware flushes the OTLP exporters itself."""
    over_otlp = otlp_is_asked_for()
    if (over_otlp or spans_path) and "service.name" not in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", ""):
        os.environ.setdefault("OTEL_SERVICE_NAME", "headroom-middleware")
    if over_otlp:
        configure_opentelemetry()
    if spans_path is None:
        return lambda: None

    delay = None if os.environ.get("OTEL_BSP_SCHEDULE_DELAY") else _DELAY_MILLISECONDS
    try:
        processor = BatchSpanProcessor(_SharedFileExporter(spans_path), schedule_delay_millis=delay)
    except OSError as error:
        raise ValueError(f"--spans: cannot write to {spans_path}: {error.strerror}") from None
    provider = trace.get_tracer_provider()
    if not isinstance(provider, TracerProvider):
        provider = TracerProvider()
        trace.set_tracer_provider(provider)
    provider.add_span_processor(processor)
    return processor.shutdown


class _SharedFileExporter(FileSpanExporter):
    """Workers take turns, since a long line may need several writes, above all to a pipe."""

    def __init__(self, path: str) -> None:
        self._file = open(path, "a", encoding="utf-8")  # noqa: SIM115 - for the life of the worker
        super().__init__(stream=self._file)

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        if sys.platform == "win32":
            return super().export(spans)
        fcntl.flock(self._file, fcntl.LOCK_EX)
        try:
            return super().export(spans)
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)
