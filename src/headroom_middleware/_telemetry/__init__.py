"""Spans, metrics and log lines. No other part of the library imports OpenTelemetry."""

from collections.abc import Callable
from functools import partial
from typing import Any

from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider

__all__ = ["MeterProvider", "TracerProvider"]

SCOPE = "headroom_middleware"


def watch_for_provider(given: object, get_global: Any, name: str) -> Callable[[], object]:
    """A test of whether there is a provider yet, since the global one may be set at any time.

    Asking the API costs a look at the environment on every call, so this reads the API's own variable. Should that
    be renamed, the answer is always yes.
    """
    return partial(get_global.__globals__.get, name, True) if given is None else partial(bool, True)
