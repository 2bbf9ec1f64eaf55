"""Which headers cross the proxy."""

from collections.abc import Sequence

from opentelemetry import propagate, trace
from opentelemetry.context import Context

Headers = Sequence[tuple[bytes, bytes]]

_HOP_BY_HOP = frozenset(
    {
        b"connection",
        b"keep-alive",
        b"proxy-authenticate",
        b"proxy-authorization",
        b"proxy-connection",
        b"te",
        b"trailer",
        b"transfer-encoding",
        b"upgrade",
    }
)


def for_upstream(headers: Headers) -> Headers:
    """The server has answered `expect`, and httpx sets `host`."""
    traced = _trace_headers()
    return [*_end_to_end(headers, b"expect", b"host", *traced), *traced.items()]


def for_client(headers: Headers) -> Headers:
    return _end_to_end(headers)


def _end_to_end(headers: Headers, *also_dropped: bytes) -> Headers:
    lowered = [(name.lower(), value) for name, value in headers]
    dropped = {*_HOP_BY_HOP, *also_dropped}
    for name, value in lowered:
        if name == b"connection":
            dropped.update(token.strip() for token in value.lower().split(b","))
        elif name == b"transfer-encoding":
            dropped.add(b"content-length")  # the chunks, and not this, said where the body ended
    return [(name, value) for name, value in lowered if name not in dropped]


def _trace_headers() -> dict[bytes, bytes]:
    """Makes our span the parent of the upstream's. Without one, the client's context passes as sent; baggage always."""
    span = trace.get_current_span()
    carrier: dict[str, str] = {}
    if span.is_recording():
        propagate.inject(carrier, trace.set_span_in_context(span, Context()))
    return {name.lower().encode(): value.encode() for name, value in carrier.items()}
