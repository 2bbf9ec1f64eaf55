from functools import partial

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from headroom_middleware import HeadroomMiddleware, HeadroomWSGIMiddleware


@pytest.fixture
def exporter():
    return InMemorySpanExporter()


@pytest.fixture
def ended(exporter):
    """Returns the spans that have ended so far."""
    return exporter.get_finished_spans


@pytest.fixture
def tracer_provider(exporter, caplog):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    yield provider
    # The SDK only logs a span that is ended twice, or a context that is detached in the wrong task or thread.
    assert [record for record in caplog.get_records("call") if record.name.startswith("opentelemetry")] == []


@pytest.fixture
def asgi(tracer_provider):
    return partial(HeadroomMiddleware, tracer_provider=tracer_provider, placement="fixed")


@pytest.fixture
def wsgi(tracer_provider):
    return partial(HeadroomWSGIMiddleware, tracer_provider=tracer_provider, placement="fixed")
