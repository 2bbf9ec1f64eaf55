"""What the core asks of a wire format."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from .json import Json, expect
from .models import CacheRules, Model
from .prompt import LONG_TTL, SHORT_TTL, Carrier
from .usage import Usage

Level = Literal["tools", "system", "messages"]

_NUMBERS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "temperature", "top_p", "top_k", "n", "seed")


class Api(ABC):
    name: ClassVar[str]
    path_endings: ClassVar[tuple[str, ...]]
    path_pattern: ClassVar[str | None] = None  # must match too; its group `model` names the model

    # Where the parts are.
    history_field: ClassVar[str] = "messages"
    system_field: ClassVar[str | None] = None
    system_roles: ClassVar[frozenset[str]] = frozenset()  # leading messages of these roles are the system prompt
    history_may_be_text: ClassVar[bool] = False
    schema_key: ClassVar[str]
    text_type: ClassVar[str] = "text"
    field_types: ClassVar[Mapping[str, type | tuple[type, ...]]] = {
        "model": str,
        "stream": bool,
        **dict.fromkeys(_NUMBERS, (int, float)),
        "stop": (str, list),
        "stop_sequences": list,
        "stream_options": dict,
        "parallel_tool_calls": bool,
        "service_tier": str,
        "metadata": dict,
        "tool_choice": (str, dict),
        "cache_control": dict,
    }
    parameters: ClassVar[Mapping[str, Level]]  # the settings in the prefix, and the first part that each invalidates
    parameter_defaults: ClassVar[Mapping[str, Any]] = {}

    # How it is marked.
    marker_field: ClassVar[str] = "cache_control"
    top_level_marker: ClassVar[bool] = False

    # Which streamed events are worth parsing.
    usage_hint: ClassVar[re.Pattern[bytes]] = re.compile(rb'"usage"(?!\s*:\s*null)')

    def dialect(self, model: Model, provider: str) -> "Api":
        """The variant of this format that the model's host speaks."""
        return self

    def carries(self, spans: Mapping[str, object]) -> bool:
        """Whether a body with these top-level keys is in this format at all."""
        return True

    @abstractmethod
    def provider(self, model: Model, path: str, key_prefix: str) -> str:
        """The best guess at `gen_ai.provider.name`."""

    @abstractmethod
    def cache_rules(self, model: Model, provider: str, fields: Json) -> CacheRules: ...

    def role(self, message: Json) -> str:
        role: str = expect(message.get("role"), str)
        return role

    def tool_definition(self, tool: Json) -> Json:
        """The object that holds the tool's name and schema."""
        return tool

    def is_strict(self, strict: bool | None) -> bool:
        return strict is True

    @abstractmethod
    def forces_tool(self, choice: Any) -> bool: ...

    def can_mark_tool(self, tool: Json) -> bool:
        return False

    @abstractmethod
    def carrier(self, message: Json, block: Json | str, unmarkable_calls: set[str]) -> Carrier | None:
        """How this block would take a marker. Sees a prompt's blocks in order, and may add to `unmarkable_calls`."""

    def marker(self, ttl: int) -> bytes:
        return b'{"type":"ephemeral","ttl":"1h"}' if ttl == LONG_TTL else b'{"type":"ephemeral"}'

    def marker_ttl(self, marker: Any) -> int:
        return LONG_TTL if expect(marker, dict).get("ttl") == "1h" else SHORT_TTL

    def may_mark(self, model: Model) -> bool:
        return True

    def takes_cache_key(self, model: Model, provider: str, always: bool) -> bool:
        return False

    def server_history(self, fields: Json) -> Any:
        """What names the history that the provider holds, if it holds any."""
        return None

    def server_conversation(self, fields: Json) -> str | None:
        return None

    def follow_ups_must_match(self, fields: Json) -> bool:
        return False

    @abstractmethod
    def read_usage(self, document: Json, usage: Usage) -> None:
        """Fold one response body or streamed event into `usage`."""
