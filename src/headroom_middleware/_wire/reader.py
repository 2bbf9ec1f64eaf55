"""Turn a request body into the common prompt model, parsing only what earlier requests did not hold."""

from typing import Generic

import msgspec

from .._apis.routes import Match
from .._model.api import Api
from .._model.caller import Caller
from .._model.json import UnreadableError, expect
from .._model.prompt import OPENING_BYTES, Prompt, System, Toolbox
from .._model.settings import Settings
from .history import HistoryReader, history_of_text
from .limits import is_heavy
from .memo import Memo, Value
from .outline import Outline, Section, read_outline
from .splice import mask_lone_surrogates, parse
from .system import joined, read_system_field
from .tool_order import ToolPolicy
from .tools import read_tools

_OUTLINE_KEY_BYTES = 384  # past the short fields, and into whichever long one comes first
_NOWHERE = (0, 0)


class _Known(msgspec.Struct, Generic[Value], gc=False):
    """A section as it was sent, and as it was read."""

    raw: bytes
    value: Value


class PromptReader:
    def __init__(self, settings: Settings) -> None:
        self._aliases = {} if settings.model_aliases is None else settings.model_aliases  # its owner may change it
        self._tool_policy = ToolPolicy(settings.sort_tools, settings.sort_schemas)
        self._history = HistoryReader()
        self._outlines: Memo[Outline] = Memo(8 * 2**20, _outline_weight)
        self._toolboxes: Memo[_Known[Toolbox | None]] = Memo(18 * 2**20, _toolbox_weight)
        self._systems: Memo[_Known[System]] = Memo(8 * 2**20, _system_weight)

    is_heavy = staticmethod(is_heavy)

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
            system = self._read_system(outline, data)
            tools = self._read_tools(outline, body, data)
            prompt = self._fill(outline, body, data, caller, system, tools)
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
        requested = outline.call.requested_model
        if (self._aliases.get(requested) or requested) != outline.call.model.name:
            return None
        for run in outline.runs:
            if not body.startswith(run.text, run.place):
                return None
        system = tools = None
        if outline.system:
            known_system = _known(self._systems, outline.system, body)
            if known_system is None:
                return None
            system = known_system.value
        if outline.tools:
            known_tools = _known(self._toolboxes, outline.tools, body)
            if known_tools is None:
                return None
            tools = known_tools.value
        return self._fill(outline, body, body, caller, system, tools)

    def _outline(self, body: bytes, route: Match, caller: Caller) -> tuple[bytes, Outline]:
        """Return the bytes that parsed, too."""
        try:
            return body, read_outline(body, route, caller.key_prefix, self._aliases, self._tool_policy)
        except msgspec.DecodeError:
            masked = mask_lone_surrogates(body)
            if masked == body:
                raise
            return masked, read_outline(masked, route, caller.key_prefix, self._aliases, self._tool_policy)

    def _fill(
        self, outline: Outline, body: bytes, data: bytes, caller: Caller, system: System | None, tools: Toolbox | None
    ) -> Prompt:
        api, size = outline.api, len(data)
        start, end = outline.before, size - outline.after
        if data.startswith(b"[", start):
            history = self._history.read(api, data, (start, end), caller.id)
        elif api.history_may_be_text:
            history = history_of_text(api, expect(parse(data[start:end]), str))
        else:
            raise UnreadableError("wrong_shape")
        if system is None:
            system = history.system
        elif history.leading:
            system = joined(system, history.system)
        tools_span = outline.tools.span(size) if outline.tools else _NOWHERE
        system_span = outline.system.span(size) if outline.system else _NOWHERE
        return Prompt(body, data, outline.call, tools, system, history, tools_span, system_span, start)

    def _read_system(self, outline: Outline, data: bytes) -> System | None:
        section = outline.system
        if section is None:
            return None
        if known := _known(self._systems, section, data):
            return known.value
        start, end = section.span(len(data))
        system = read_system_field(outline.api, parse(memoryview(data)[start:end]))
        self._systems[section.key] = _Known(data[start:end], system)
        return system

    def _read_tools(self, outline: Outline, body: bytes, data: bytes) -> Toolbox | None:
        section = outline.tools
        if section is None:
            return None
        if known := _known(self._toolboxes, section, body):
            return known.value
        start, end = section.span(len(body))
        raw = body[start:end]
        masked = not data.startswith(raw, start)
        tools = read_tools(outline.api, data[start:end] if masked else raw, outline.tool_policy, masked)
        self._toolboxes[section.key] = _Known(raw, tools)
        return tools


def _known(memo: Memo[_Known[Value]], section: Section, body: bytes) -> _Known[Value] | None:
    known = memo.get(section.key)
    if known and len(known.raw) == section.length and body.startswith(known.raw, section.place):
        return known
    return None


def _outline_weight(outline: Outline) -> int:
    names = len(outline.call.requested_model) + len(outline.call.model.name)  # one from the path is in no run
    parsed = 32 * sum(len(run.text) for run in outline.runs)  # parsed JSON takes up to some thirty times its text
    return 3500 + 8 * names + parsed


def _toolbox_weight(known: _Known[Toolbox | None]) -> int:
    tools = known.value
    entries = len(tools.digests) + len(tools.markers) + len(tools.paths or ()) if tools else 0
    return 1200 + 2 * (len(known.raw) + OPENING_BYTES) + 200 * entries


def _system_weight(known: _Known[System]) -> int:
    return len(known.raw) + known.value.weight
