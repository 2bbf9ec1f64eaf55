"""Anthropic Messages."""

import re
from collections.abc import Mapping
from hashlib import sha256
from typing import Any, ClassVar

from .._model.api import Api, Level
from .._model.json import Json, UnreadableError, child, children, expect
from .._model.models import CacheRules, Model
from .._model.prompt import Carrier
from .._model.usage import Usage
from .typed_blocks import TypedBlocks

# A type that we do not know passes its marker on: a refusal costs more than a shorter prefix.
_MARKABLE = frozenset(
    {"image", "document", "search_result", "container_upload", "compaction", "tool_addition", "tool_removal"}
)
_MATCHED_FIELDS = ("thread", "resumption", "fallback_credit_token")
MATCHED_BETAS = re.compile("message-threads-|resumption-|fallback-credit-")

_OPENING_COUNTS = {
    "input_tokens": "uncached",
    "cache_read_input_tokens": "read",
    "cache_creation_input_tokens": "write",
}
_COUNTS = {**_OPENING_COUNTS, "output_tokens": "output"}  # a stream opens with a placeholder for this one
WRITES_BY_LIFETIME = {"ephemeral_5m_input_tokens": "short_write", "ephemeral_1h_input_tokens": "long_write"}


class AnthropicMessages(TypedBlocks):
    name = "anthropic_messages"
    path_endings: ClassVar[tuple[str, ...]] = ("/v1/messages",)
    system_field = "system"
    schema_keys = ("input_schema",)
    top_level_marker = True
    field_types: ClassVar = {**Api.field_types, "tool_choice": dict, "thinking": dict}
    parameters: ClassVar[Mapping[str, Level]] = {
        "speed": "system",
        "tool_choice": "messages",
        "thinking": "messages",
        "output_config": "messages",
        "output_format": "messages",
        "context_management": "messages",
    }
    parameter_defaults: ClassVar = {
        "speed": "standard",
        "tool_choice": {"type": "auto"},
        "thinking": {"type": "disabled"},
        "output_config": {"effort": "high"},
    }

    def provider(self, model: Model, path: str, key_prefix: str) -> str:
        return {"openai": "openai", "google": "gcp.gemini"}.get(model.vendor or "", "anthropic")

    def cache_rules(self, model: Model, provider: str, fields: Json) -> CacheRules:
        # A gateway may translate this API for others. Gemini's host turns a marker into a billed cache object.
        if model.vendor in ("openai", "google"):
            return CacheRules("automatic", minimum=1024, rounding=128)
        return model.claude_rules

    def warms_up(self, fields: Json) -> bool:
        return fields.get("max_tokens") == 0

    def role(self, message: Json) -> str:
        role = message.get("role")
        if type(role) is not str or (message.get("content") is None and role != "system"):
            raise UnreadableError("wrong_shape")
        return role

    def forces_tool(self, choice: Any) -> bool:
        return bool(choice) and choice.get("type") in ("tool", "any")

    def can_mark_tool(self, tool: Json) -> bool:
        return True

    def carrier(self, message: Json, block: Json | str, unmarkable_calls: set[bytes]) -> Carrier | None:
        if "clear_at" in message:
            return None
        if isinstance(block, str):
            return "string" if has_text(block) else None
        kind = block["type"]
        if kind == "text":
            markable = has_text(block["text"])
        elif kind.endswith("tool_use"):
            markable = "caller" not in block or child(block, "caller").get("type", "direct") == "direct"
            if not markable:
                unmarkable_calls.add(_call_digest(block.get("id")))
        elif kind.endswith("tool_result"):
            markable = not unmarkable_calls or _call_digest(block.get("tool_use_id")) not in unmarkable_calls
        else:
            markable = kind in _MARKABLE
        return "block" if markable else None

    def follow_ups_must_match(self, fields: Json) -> bool:
        announced = MATCHED_BETAS.search(str(fields.get("anthropic_beta")))
        return bool(announced) or any(fields.get(name) is not None for name in _MATCHED_FIELDS)

    def read_usage(self, document: Json, usage: Usage) -> None:
        starting = document.get("type") == "message_start"
        message = child(document, "message") if starting else document
        counts = child(message, "usage")
        usage.count(counts, _OPENING_COUNTS if starting else _COUNTS)
        if "cache_creation" in counts:
            usage.count(child(counts, "cache_creation"), WRITES_BY_LIFETIME)
        if usage.uncached is not None:
            total = usage.uncached + (usage.read or 0) + (usage.write or 0)
            grown = bool(usage.input) and total > (usage.input or 0) and bool(counts.get("server_tool_use"))
            usage.input, usage.several_passes = total, usage.several_passes or grown or _ran_tools(message, counts)
        delta = child(document, "delta") if "delta" in document else message
        usage.describe(message)
        usage.finished(delta.get("stop_reason"))
        if "diagnostics" in message or "diagnostics" in delta:
            diagnostics = child(message, "diagnostics") or child(delta, "diagnostics")
            usage.diagnosed(child(diagnostics, "cache_miss_reason").get("type"))


def _call_digest(call_id: Any) -> bytes:
    return sha256(expect(call_id, str).encode()).digest()[:8]


def _ran_tools(message: Json, counts: Json) -> bool:
    if "iterations" in counts and len(children(counts, "iterations")) > 1:
        return True
    # Code execution has no counter of its own.
    return "server_tool_use" in counts and (
        any(child(counts, "server_tool_use").values())
        or any(block.get("type") in ("server_tool_use", "mcp_tool_use") for block in children(message, "content"))
    )


def has_text(text: str) -> bool:
    """Claude refuses a marker on an empty text block, and a block of white space altogether."""
    return bool(text) and not text.isspace()
