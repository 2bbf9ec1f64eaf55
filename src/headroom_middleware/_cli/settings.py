"""Which of the middleware's settings `explain` and `replay` take from the environment."""

import os
from typing import Any

from opentelemetry.metrics import NoOpMeterProvider
from opentelemetry.trace import NoOpTracerProvider

_FOLLOWED = (
    "SORT_TOOLS",
    "SORT_SCHEMAS",
    "STABLE_HISTORY",
    "MAX_TTL",
    "RESPELL_STRINGS",
    "CACHE_KEY",
    "MODEL_ALIASES",
)

# An argument beats the environment. So a shell that is set up for a live gateway neither skews the result
# nor lets an offline run write to that gateway's store.
OFFLINE: dict[str, Any] = {
    "mode": "active",
    "placement": "adaptive",
    "split_text": False,
    "hold_cold": 0.0,
    "client_markers": "respect",
    "include_usage": False,
    "affinity_header": None,
    "labels": None,
    "retry_refused": True,
    "auth_mode": "payg",
    "cache_scope": "gateway",
    "holdout": 0.0,
    "store": None,
    "store_timeout": 1.0,
    "max_body_bytes": 2**30,
    "tracer_provider": NoOpTracerProvider(),
    "meter_provider": NoOpMeterProvider(),
}


def environment_notes() -> list[str]:
    variables = [f"HEADROOM_MIDDLEWARE_{name}" for name in _FOLLOWED]
    used = [variable for variable in variables if os.environ.get(variable, "").strip()]
    return [f"Settings taken from the environment: {', '.join(used)}."] if used else []
