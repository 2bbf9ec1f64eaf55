"""OpenAI Responses."""

from collections.abc import Mapping
from typing import Any, ClassVar

from .._model.api import Api, Level
from .._model.json import Json, child, children, expect
from .._model.models import Model
from .._model.prompt import Carrier
from .._model.usage import Usage
from .openai import OpenAIShaped, read_cache_details

_HOSTED_CALLS = ("web_search_call", "file_search_call", "code_interpreter_call", "mcp_call", "tool_search_call")


class Responses(OpenAIShaped):
    name = "openai_responses"
    path_endings = ("/responses",)
    history_field = "input"
    system_field: ClassVar[str | None] = "instructions"
    history_may_be_text = True
    text_type = "input_text"
    field_types: ClassVar = {**OpenAIShaped.field_types, "previous_response_id": str, "conversation": (str, dict)}
    parameters: ClassVar[Mapping[str, Level]] = {
        "prompt_cache_key": "tools",
        "prompt": "tools",
        "parallel_tool_calls": "tools",
        "text": "tools",
        "reasoning": "tools",
        "tool_choice": "messages",
    }

    def dialect(self, model: Model, provider: str, fields: Json) -> Api:
        return _LATE_INSTRUCTIONS if model.vendor == "openai" and model.version >= (6, 2) else self

    def role(self, message: Json) -> str:
        if "role" in message:
            return super().role(message)
        kind = expect(message.get("type", "item_reference"), str)
        return "tool" if kind.endswith(("_output", "_response")) else "assistant"

    def is_strict(self, strict: bool | None) -> bool:
        # Unless told not to, this API turns a schema into a strict one.
        return strict is not False

    def carrier(self, message: Json, block: Json | str, unmarkable_calls: set[bytes]) -> Carrier | None:
        if message.get("role") not in ("user", "system", "developer"):
            return None
        if isinstance(block, str):
            return "string" if block else None
        return "block" if block["type"] in ("input_text", "input_image", "input_file") else None

    def server_history(self, fields: Json) -> Any:
        return fields.get("previous_response_id") or fields.get("conversation")

    def server_conversation(self, fields: Json) -> str | None:
        named = child(fields, "conversation").get("id") or fields.get("conversation")
        return named if named and isinstance(named, str) else None

    def read_usage(self, document: Json, usage: Usage) -> None:
        response = child(document, "response") or document
        counts = child(response, "usage")
        usage.count(counts, {"input_tokens": "input", "output_tokens": "output"})
        read_cache_details(child(counts, "input_tokens_details"), usage)
        if any(item.get("type") in _HOSTED_CALLS for item in children(response, "output")):
            usage.several_passes = True
        diagnostics = child(response, "prompt_cache_diagnostics")
        usage.describe(response)
        usage.diagnosed(diagnostics.get("reason") or diagnostics.get("type"))


class LateInstructions(Responses):
    """From GPT-6.2, `instructions` follow the input and so are no part of the prefix."""

    system_field = None


_LATE_INSTRUCTIONS = LateInstructions()
