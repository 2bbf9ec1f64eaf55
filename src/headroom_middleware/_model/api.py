"""What the core asks of a wire format."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Literal

from .json import Json, expect
from .models import CacheRules, Model
from .prompt import LONG_TTL, SHORT_TTL, Part
from .usage import Usage

Level = Literal["tools", "system", "messages"]

_NUMBERS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "temperature", "top_p", "top_k", "n", "seed")


class Api(ABC):
    name: ClassVar[str]
    path_endings: ClassVar[tuple[str, ...]]
    path_pattern: ClassVar[str | None] = None  # must match too; its group `model` names the model
    stream_endings: ClassVar[tuple[str, ...]] = ()  # the paths that stream whatever the body says

    # Where the prompt lies.
    opened_fields: ClassVar[tuple[str, ...]] = ()  # objects whose members count as fields, named "outer.inner"
    tools_field: ClassVar[str] = "tools"
    tool_choice_field: ClassVar[str] = "tool_choice"
    history_field: ClassVar[str] = "messages"
    content_field: ClassVar[str] = "content"  # of a message
    system_field: ClassVar[str | None] = None
    system_roles: ClassVar[frozenset[str]] = frozenset()  # leading messages of these roles are the system prompt
    history_may_be_text: ClassVar[bool] = False
    schema_keys: ClassVar[tuple[str, ...]]  # of a tool's definition
    text_type: ClassVar[str | None] = None  # the "type" of a text block, where blocks have one

    # The other fields.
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
    marker_is_element: ClassVar[bool] = False  # it follows its block in the list, and is no member of it
    top_level_marker: ClassVar[bool] = False

    # How it answers.
    usage_field: ClassVar[str] = "usage"
    # Which streamed events are worth parsing.
    usage_hint: ClassVar[re.Pattern[bytes]] = re.compile(rb'"usage"(?!\s*:\s*null)')

    def spelling(self, keys: Collection[str]) -> "Api | None":
        """The variant of this format that has these top-level keys. None if the body is in another format."""
        return self

    def dialect(self, model: Model, provider: str, fields: Json) -> "Api":
        """The variant of this format that the model's host speaks."""
        return self

    @abstractmethod
    def provider(self, model: Model, path: str, key_prefix: str) -> str:
        """The best guess at `gen_ai.provider.name`."""

    @abstractmethod
    def cache_rules(self, model: Model, provider: str, fields: Json) -> CacheRules: ...

    def warms_up(self, fields: Json) -> bool:
        return False

    def system_message(self, value: Any) -> Json:
        """The system field's value, dressed as a message."""
        return {self.content_field: value}

    def system_path(self) -> str:
        """Where the system field's blocks lie."""
        return self.system_field or ""

    def role(self, message: Json) -> str:
        """The model's own turns are "assistant", and those that it answers "user" or "tool"."""
        role: str = expect(message.get("role"), str)
        return role

    @abstractmethod
    def parts(self, message: Json, unmarkable_calls: set[bytes]) -> list[Part]:
        """The blocks of a message, which this may change. Sees messages in order, and may add to `unmarkable_calls`."""

    def take_markers(self, holder: Json) -> list[int]:
        """Remove the markers that are members of this object or of one inside it, and return their lifetimes."""
        return []

    def tool_group(self, tool: Json) -> str | None:
        """The key under which this entry of the tool list holds further tools, if it does."""
        return None

    def tool_definition(self, tool: Json) -> Json:
        """The object that holds the tool's name and schema."""
        return tool

    def is_strict(self, strict: bool | None) -> bool:
        return strict is True

    @abstractmethod
    def forces_tool(self, choice: Any) -> bool: ...

    def can_mark_tool(self, tool: Json) -> bool:
        return False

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

    def unwrap_frame(self, payload: bytes) -> bytes:
        """The event in the payload of one frame of an AWS event stream."""
        return payload

    @abstractmethod
    def read_usage(self, document: Json, usage: Usage) -> None:
        """Fold one response body or streamed event into `usage`."""
