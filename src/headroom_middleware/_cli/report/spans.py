"""Read one span, in OTLP's spelling or Jaeger's."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct, field

from .request import ATTRIBUTES, LABEL_PREFIX, Request, read_request

_THRESHOLD = re.compile(r"\bot=(?:[^,]*;)?th:([0-9a-f]{1,14})\b")
_RATIO_SAMPLERS = ("probabilistic", "traceidratio")
_WANTED = ATTRIBUTES | {"w3c.tracestate", "sampler.type", "sampler.param", "SampleRate"}


class _Value(Struct, gc=False, rename="camel"):
    string_value: Any = None
    int_value: Any = None
    double_value: Any = None
    bool_value: Any = None


class _Attribute(Struct, gc=False):
    key: str
    value: _Value | None = None


class _Tag(Struct, gc=False):
    key: str
    value: Any = None


class _Span(Struct, gc=False, rename="camel"):
    trace_id: str = ""
    span_id: str = ""
    trace_state: str = ""
    start_time_unix_nano: Annotated[float, Meta(ge=0, le=2e19)] = 0
    attributes: list[_Attribute] | None = None

    jaeger_trace_id: str = field(default="", name="traceID")
    jaeger_span_id: str = field(default="", name="spanID")
    jaeger_microseconds: Annotated[float, Meta(ge=0, le=2e16)] = field(default=0, name="startTime")
    tags: list[_Tag] | None = None


_decode_span = msgspec.json.Decoder(_Span, strict=False).decode


def read_span(source: object) -> Request | None:
    """None for a span that is not the middleware's. Raises `msgspec.ValidationError`."""
    span = _decode_span(source) if isinstance(source, Raw) else msgspec.convert(source, _Span, strict=False)
    attributes = {
        each.key: each.value.string_value or _scalar(each.value)
        for each in span.attributes or ()
        if each.value and (each.key in _WANTED or each.key.startswith(LABEL_PREFIX))
    } or {each.key: each.value for each in span.tags or ()}
    request = read_request(attributes)
    if request is not None:
        request.trace_id = _in_full(span.trace_id or span.jaeger_trace_id, 32)
        request.span_id = _in_full(span.span_id or span.jaeger_span_id, 16)
        request.time = span.start_time_unix_nano / 1e9 or span.jaeger_microseconds / 1e6 or None
        request.sampled_share = _sampled_share(span.trace_state, attributes)
    return request


def _scalar(value: _Value) -> object:
    if value.int_value is not None:
        return value.int_value
    if value.double_value is not None:
        return value.double_value
    return value.string_value if value.bool_value is None else value.bool_value


def _in_full(identifier: str, digits: int) -> str:
    """Jaeger drops leading zeros, and OTLP allows either case."""
    return identifier and identifier.lower().zfill(digits)


def _sampled_share(trace_state: str, attributes: Mapping[str, Any]) -> float:
    """By OpenTelemetry's threshold in the trace state, Jaeger's sampler tags or Honeycomb's `SampleRate`."""
    share = 1.0
    state = trace_state or attributes.get("w3c.tracestate")
    if state and (threshold := _THRESHOLD.search(str(state))):
        digits = threshold[1]
        share = 1 - int(digits, 16) / 16 ** len(digits)
    elif attributes.get("sampler.type") in _RATIO_SAMPLERS:
        with suppress(KeyError, TypeError, ValueError):
            share = float(attributes["sampler.param"])
    elif "SampleRate" in attributes:
        with suppress(TypeError, ValueError, ZeroDivisionError):
            share = 1 / float(attributes["SampleRate"])
    return share if 1e-12 < share < 1 else 1.0
