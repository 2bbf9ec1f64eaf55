"""OTLP receivers on loopback, for gateways that run in a process of their own."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import grpc
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2, metrics_service_pb2_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from opentelemetry.proto.trace.v1.trace_pb2 import Span as WireSpan
from werkzeug import Request, Response

from tests.support.servers import HOST, serve_wsgi, wait_until

OUR_SCOPE = "headroom_middleware"


@dataclass
class Span:
    trace_id: str
    id: str
    parent_id: str
    name: str
    kind: str
    scope: str
    service: str
    attributes: dict
    events: dict


class Trace:
    """A caller's trace, by which a test finds the spans of its own request."""

    def __init__(self):
        self.id, self.caller_id = secrets.token_hex(16), secrets.token_hex(8)
        self.headers = {"traceparent": f"00-{self.id}-{self.caller_id}-01"}


class Collector:
    def __init__(self):
        self.spans = []
        self.metrics = {}  # the latest of each name
        self.headers = []
        self.variables = {}  # what sends a gateway's telemetry here

    def span(self, trace, scope=OUR_SCOPE):
        """Wait for the one span that `scope` adds to `trace`."""

        def arrived():
            return [span for span in self.spans if span.trace_id == trace.id and span.scope == scope]

        wait_until(arrived)
        [span] = arrived()
        return span

    def take_spans(self, export):
        self.spans += [
            _span(span, scoped.scope.name, decode(resource.resource.attributes)["service.name"])
            for resource in export.resource_spans
            for scoped in resource.scope_spans
            for span in scoped.spans
        ]
        return trace_service_pb2.ExportTraceServiceResponse()

    def take_metrics(self, export):
        for resource in export.resource_metrics:
            self.metrics |= {metric.name: metric for scoped in resource.scope_metrics for metric in scoped.metrics}
        return metrics_service_pb2.ExportMetricsServiceResponse()


@contextmanager
def collect(protocol="http/protobuf"):
    collector = Collector()
    with {"http/protobuf": _serve_http, "grpc": _serve_grpc}[protocol](collector) as url:
        collector.variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": url,
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_BSP_SCHEDULE_DELAY": "20",
        }
        yield collector


def decode(attributes):
    return {attribute.key: _value(attribute.value) for attribute in attributes}


def _value(wrapped):
    kind = wrapped.WhichOneof("value")
    return list(map(_value, wrapped.array_value.values)) if kind == "array_value" else getattr(wrapped, kind)


def _span(span, scope, service):
    ids = span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex()
    kind = WireSpan.SpanKind.Name(span.kind).removeprefix("SPAN_KIND_")
    events = {event.name: decode(event.attributes) for event in span.events}
    return Span(*ids, span.name, kind, scope, service, decode(span.attributes), events)


def _serve_http(collector):
    signals = {
        "/v1/traces": (trace_service_pb2.ExportTraceServiceRequest, collector.take_spans),
        "/v1/metrics": (metrics_service_pb2.ExportMetricsServiceRequest, collector.take_metrics),
    }

    @Request.application
    def app(request):
        collector.headers.append({name.lower(): value for name, value in request.headers})
        message, take = signals[request.path]
        return Response(take(message.FromString(request.data)).SerializeToString(), mimetype="application/x-protobuf")

    return serve_wsgi(app)


@contextmanager
def _serve_grpc(collector):
    class Service:
        def __init__(self, take):
            self.take = take

        def Export(self, export, context):
            collector.headers.append(dict(context.invocation_metadata()))
            return self.take(export)

    server = grpc.server(ThreadPoolExecutor(2))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Service(collector.take_spans), server)
    metrics_service_pb2_grpc.add_MetricsServiceServicer_to_server(Service(collector.take_metrics), server)
    port = server.add_insecure_port(f"{HOST}:0")
    server.start()
    try:
        yield f"http://{HOST}:{port}"
    finally:
        server.stop(None).wait()
