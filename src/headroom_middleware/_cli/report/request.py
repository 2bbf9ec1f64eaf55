"""What the span of one request says. docs/telemetry.md describes the attributes."""

from collections.abc import Mapping
from typing import Annotated

import msgspec
from msgspec import Meta, Struct, field

LABEL_PREFIX = "headroom.label."

# The bounds keep out NaN and infinity, which would spoil every sum.
_Dollars = Annotated[float, Meta(ge=0, le=1e12)]
_SignedDollars = Annotated[float, Meta(ge=-1e12, le=1e12)]
_Count = Annotated[int, Meta(ge=0, le=10**15)]


class Request(Struct, gc=False):
    api: str | None = field(default=None, name="headroom.api")
    model: str | None = field(default=None, name="gen_ai.request.model")
    app: str | None = field(default=None, name="headroom.app")
    caller: str | None = field(default=None, name="headroom.caller")
    conversation: str | None = field(default=None, name="headroom.affinity_key")
    arm: str | None = field(default=None, name="headroom.holdout.arm")
    status: int | None = field(default=None, name="http.response.status_code")
    error: str | None = field(default=None, name="error.type")
    is_check: bool = field(default=False, name="headroom.check")
    skip_reason: str | None = field(default=None, name="headroom.skip.reason")

    input_tokens: _Count | None = field(default=None, name="gen_ai.usage.input_tokens")
    read_tokens: _Count = field(default=0, name="gen_ai.usage.cache_read.input_tokens")
    lost_tokens: _Count = field(default=0, name="headroom.cache.tokens_lost")
    inconsistent: bool = field(default=False, name="headroom.usage.inconsistent")
    cost: _Dollars | None = field(default=None, name="headroom.cost.usd")
    saving: _SignedDollars = field(default=0.0, name="headroom.cost.saving_usd")
    lost: _Dollars = field(default=0.0, name="headroom.cost.lost_usd")

    outcome: str | None = field(default=None, name="headroom.cache.outcome")
    cause: str | None = field(default=None, name="headroom.cache.miss_cause")
    path: str | None = field(default=None, name="headroom.cache.path")
    line: int | None = field(default=None, name="headroom.cache.line")
    remedy: str | None = field(default=None, name="headroom.cache.remedy")
    advice: str | None = field(default=None, name="headroom.cache.advice")

    # These stand in for the place and the remedy on the spans of a version that gave neither.
    unmarked_by: str | None = field(default=None, name="headroom.cache.not_marked_by")
    drift_cause: str | None = field(default=None, name="headroom.drift.cause")
    drift_path: str | None = field(default=None, name="headroom.drift.path")
    drift_line: int | None = field(default=None, name="headroom.drift.line")

    # Not from single attributes.
    labels: dict[str, str] = {}
    trace_id: str = ""
    span_id: str = ""
    time: float | None = None
    sampled_share: float = 1.0  # below 1 if a sampler says that it kept only this share of such spans


def read_request(attributes: Mapping[str, object]) -> Request | None:
    """None for a span that is not the middleware's. A number may come as a string, as it does through Zipkin."""
    if "headroom.api" not in attributes and "headroom.cost.usd" not in attributes:
        return None
    ours: dict[str, object] = {}
    labels: dict[str, str] = {}
    for name, value in attributes.items():
        if name in ATTRIBUTES:
            ours[name] = value
        elif name.startswith(LABEL_PREFIX):
            labels[name.removeprefix(LABEL_PREFIX)] = str(value)
    request = msgspec.convert(ours, Request, strict=False)
    request.labels = labels
    return request


ATTRIBUTES = frozenset(name for name in Request.__struct_encode_fields__ if "." in name)
