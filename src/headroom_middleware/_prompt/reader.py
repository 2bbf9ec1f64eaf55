"""Turn a request body into the common prompt model."""

import secrets
from hashlib import sha256

import msgspec
from xxhash import xxh3_64_intdigest

from .._apis.base import Api
from .._caller import Caller
from .._models import MAX_NAME_LENGTH, identify
from .._routes import Match
from .._settings import Settings
from .._stabilizers.tool_order import ToolPolicy
from .history import HistoryReader, history_of_text
from .memo import Memo
from .model import MARK_BYTES, OPENING_BYTES, History, Json, Prompt, System, Toolbox
from .splice import Span, UnreadableError, expect, mask_lone_surrogates, members, parse
from .system import add_system_message, empty_system
from .tools import read_tools

_SEED = secrets.randbits(64)
_encode_sorted = msgspec.json.Encoder(order="sorted").encode


class PromptReader:
    def __init__(self, settings: Settings) -> None:
        self._aliases = settings.model_aliases or {}
        self._tool_policy = ToolPolicy(settings.sort_tools, settings.sort_schemas)
        self._history = HistoryReader()
        # Each entry keeps its input: a fast digest can be made to collide, and these hand back bytes.
        self._toolboxes: Memo[tuple[bytes, Toolbox | None]] = Memo(20 * 2**20)
        self._systems: Memo[tuple[bytes, System]] = Memo(8 * 2**20)

    def read(self, body: bytes, route: Match, caller: Caller) -> tuple[Api, Prompt]:
        """Return the dialect that the body is in, and its prompt. Raises UnreadableError."""
        try:
            return self._read(body, route, caller)
        except RecursionError:
            raise UnreadableError("too_deep") from None
        except msgspec.ValidationError:
            raise UnreadableError("wrong_shape") from None
        except (msgspec.DecodeError, UnicodeError):
            raise UnreadableError("invalid_json") from None

    def _read(self, body: bytes, route: Match, caller: Caller) -> tuple[Api, Prompt]:
        data, spans = _split(body)
        api = route.api
        if not api.carries(spans):
            raise UnreadableError("other_model")
        large = ("tools", api.system_field, api.history_field)
        fields = {key: parse(data[start:end]) for key, (start, end) in spans.items() if key not in large}
        for key, kinds in api.field_types.items():
            if fields.get(key) is not None:
                expect(fields[key], kinds)

        requested = (api.path_pattern and route.model) or fields.get("model") or route.model
        if not requested or len(requested) > MAX_NAME_LENGTH:
            raise UnreadableError("wrong_shape")
        model = identify(self._aliases.get(requested, requested))
        provider = route.provider or api.provider(model, route.path, caller.key_prefix)
        api = api.dialect(model, provider)

        history = self._read_history(api, data, spans.get(api.history_field), caller.id)
        system = _joined(self._read_system(api, data, spans.get(api.system_field or "")), history.system)
        tools = self._read_tools(api, body, data, spans.get("tools"), fields)
        rules = api.cache_rules(model, provider, fields)
        parameters = {
            name: sha256(_encode_sorted(value)).digest()[:MARK_BYTES]
            for name in api.parameters
            if (value := fields.get(name)) is not None and value != api.parameter_defaults.get(name)
        }
        server_history = api.has_server_history(fields)
        return api, Prompt(
            body,
            data,
            spans,
            fields,
            requested,
            model,
            provider,
            rules,
            tools,
            system,
            history,
            parameters,
            server_history,
        )

    def _read_history(self, api: Api, data: bytes, span: Span | None, caller: bytes) -> History:
        if span and data.startswith(b"[", span[0]):
            return self._history.read(api, data, span, caller)
        if span and api.history_may_be_text:
            return history_of_text(api, expect(parse(data[span[0] : span[1]]), str))
        raise UnreadableError("wrong_shape")

    def _read_system(self, api: Api, data: bytes, span: Span | None) -> System | None:
        if span is None or api.system_field is None:
            return None
        raw = data[span[0] : span[1]]
        key = api, xxh3_64_intdigest(raw, _SEED)
        if (known := self._systems.get(key)) and known[0] == raw:
            return known[1]
        system = empty_system()
        add_system_message(api, system, {"content": parse(raw)}, api.system_field, None)
        self._systems.put(key, (raw, system), 800 + len(raw) + system.weight)
        return system

    def _read_tools(self, api: Api, body: bytes, data: bytes, span: Span | None, fields: Json) -> Toolbox | None:
        if span is None or (raw := data[span[0] : span[1]]) == b"null":
            return None
        forcing = api.forces_tool(fields.get("tool_choice"))
        masked = data is not body and not body.startswith(raw, span[0])
        key = api, forcing, masked, xxh3_64_intdigest(raw, _SEED)
        if (known := self._toolboxes.get(key)) and known[0] == raw:
            return known[1]
        tools = read_tools(api, raw, self._tool_policy, forcing, masked)
        weight = 1200 + 2 * (len(raw) + OPENING_BYTES) + (200 * len(tools.marks) if tools else 0)
        self._toolboxes.put(key, (raw, tools), weight)
        return tools


def _split(body: bytes) -> tuple[bytes, dict[str, Span]]:
    whole = 0, len(body)
    try:
        return body, members(body, whole)
    except msgspec.DecodeError:
        masked = mask_lone_surrogates(body)
        if masked == body:
            raise
        return masked, members(masked, whole)


def _joined(field: System | None, leading: System) -> System:
    """The top-level system field, then the leading system messages."""
    if field is None:
        return leading
    if not leading.blocks and not leading.markers:
        return field
    markers = field.markers + [(len(field.blocks) + index, ttl) for index, ttl in leading.markers]
    return System(field.blocks + leading.blocks, markers, (field.opening + leading.opening)[:OPENING_BYTES])
