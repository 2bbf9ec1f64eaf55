"""Spans, metrics and log lines. No other part of the library imports OpenTelemetry."""

from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider

__all__ = ["MeterProvider", "TracerProvider"]

SCOPE = "headroom_middleware"
