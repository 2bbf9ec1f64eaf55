"""Turn a request body into the common prompt model, parsing only what earlier requests did not hold."""

import msgspec

from .._apis.routes import Match
from .._model.api import Api
from .._model.caller import Caller
from .._model.json import Span, UnreadableError, expect
from .._model.prompt import OPENING_BYTES, Prompt, System, Toolbox
from .._model.settings import Settings
from .history import HistoryReader, history_of_text
from .memo import Memo, Value
from .outline import Outline, Part, read_outline
from .splice import mask_lone_surrogates, parse
from .system import joined, read_system_field
from .tool_order import ToolPolicy
from .tools import read_tools

_OUTLINE_KEY_BYTES = 384  # past the short fields, and into whichever long one comes first


class PromptReader:
    def __init__(self, settings: Settings) -> None:
        self._aliases = dict(settings.model_aliases or {})
        self._tool_policy = ToolPolicy(settings.sort_tools, settings.sort_schemas)
        self._history = HistoryReader()
        self._outlines: Memo[Outline] = Memo(8 * 2**20, _outline_weight)
        self._toolboxes: Memo[tuple[bytes, Toolbox | None]] = Memo(18 * 2**20, _toolbox_weight)
        self._systems: Memo[tuple[bytes, System]] = Memo(8 * 2**20, lambda entry: len(entry[0]) + entry[1].weight)

    def read(self, body: bytes, route: Match, caller: Caller) -> tuple[Api, Prompt]:
        """Return the dialect that the body is in, and its prompt. Raises UnreadableError."""
        key = route.key, caller.key_prefix, body[:_OUTLINE_KEY_BYTES]
        if outline := self._outlines.get(key):
            try:
                if prompt := self._recall(outline, body, caller):
                    return outline.api, prompt
            except (UnreadableError, msgspec.DecodeError, ValueError, RecursionError):
                pass  # what stands in the history's place is not one whole array, so the body has to be split
        try:
            data, outline = self._outline(body, route, caller)
            prompt = self._fill(
                outline, body, data, caller, self._read_system(outline, data), self._read_tools(outline, body, data)
            )
        except RecursionError:
            raise UnreadableError("too_deep") from None
        except msgspec.ValidationError:
            raise UnreadableError("wrong_shape") from None
        except (msgspec.DecodeError, UnicodeError):
            raise UnreadableError("invalid_json") from None
        if data is body:
            self._outlines[key] = outline
        return outline.api, prompt

    def _recall(self, outline: Outline, body: bytes, caller: Caller) -> Prompt | None:
        """The prompt, if this body differs from the outlined one only in its history."""
        if len(body) <= outline.before + outline.after:
            return None
        for run, start in outline.rest:
            if not body.startswith(run, start):
                return None
        system = outline.system and _held(self._systems, outline.system, body)
        tools = outline.tools and _held(self._toolboxes, outline.tools, body)
        if (outline.system and not system) or (outline.tools and not tools):
            return None
        return self._fill(outline, body, body, caller, system[1] if system else None, tools[1] if tools else None)

    def _outline(self, body: bytes, route: Match, caller: Caller) -> tuple[bytes, Outline]:
        try:
            return body, read_outline(body, route, caller, self._aliases)
        except msgspec.DecodeError:
            masked = mask_lone_surrogates(body)
            if masked == body:
                raise
            return masked, read_outline(masked, route, caller, self._aliases)

    def _fill(
        self, outline: Outline, body: bytes, data: bytes, caller: Caller, system: System | None, tools: Toolbox | None
    ) -> Prompt:
        api, start, size = outline.api, outline.before, len(data)
        if data.startswith(b"[", start):
            history = self._history.read(api, data, (start, size - outline.after), caller.id)
        elif api.history_may_be_text:
            history = history_of_text(api, expect(parse(data[start : -outline.after]), str))
        else:
            raise UnreadableError("wrong_shape")
        if system is None:
            system = history.system
        elif history.leading:
            system = joined(system, history.system)
        return Prompt(
            body,
            data,
            outline.call,
            tools,
            system,
            history,
            _span(outline.tools, size),
            _span(outline.system, size),
            start,
        )

    def _read_system(self, outline: Outline, data: bytes) -> System | None:
        if (part := outline.system) is None:
            return None
        if known := _held(self._systems, part, data):
            return known[1]
        raw = memoryview(data)[slice(*_span(part, len(data)))]
        system = read_system_field(outline.api, parse(raw))
        self._systems[part.key] = bytes(raw), system
        return system

    def _read_tools(self, outline: Outline, body: bytes, data: bytes) -> Toolbox | None:
        if (part := outline.tools) is None:
            return None
        if known := _held(self._toolboxes, part, body):
            return known[1]
        place = slice(*_span(part, len(body)))
        raw = body[place]
        masked = not data.startswith(raw, part.start)
        tools = read_tools(outline.api, data[place] if masked else raw, self._tool_policy, bool(part.key[-1]), masked)
        self._toolboxes[part.key] = raw, tools
        return tools


def _outline_weight(outline: Outline) -> int:
    return 2500 + 32 * sum(len(run) for run, _ in outline.rest)  # parsed JSON takes up to some thirty times its text


def _toolbox_weight(entry: tuple[bytes, Toolbox | None]) -> int:
    raw, tools = entry
    return 1200 + 2 * (len(raw) + OPENING_BYTES) + (200 * len(tools.digests) if tools else 0)


def _held(memo: Memo[tuple[bytes, Value]], part: Part, body: bytes) -> tuple[bytes, Value] | None:
    known = memo.get(part.key)
    return known if known and len(known[0]) == part.length and body.startswith(known[0], part.start) else None


def _span(part: Part | None, size: int) -> Span:
    return (part.start % size, part.start % size + part.length) if part else (0, 0)
