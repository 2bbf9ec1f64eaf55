"""Spans, metrics and log lines. No other part of the library imports OpenTelemetry."""

from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider

__all__ = ["MeterProvider", "TracerProvider"]

SCOPE = "headroom_middleware"


def is_real(provider: object) -> bool:
    """False for the API's own stand-ins, which would drop all that we work out for them."""
    return not type(provider).__module__.startswith(("opentelemetry.trace", "opentelemetry.metrics"))
