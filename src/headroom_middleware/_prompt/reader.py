"""Turn a request body into the common prompt model, parsing only what earlier requests did not hold."""

from contextlib import suppress

import msgspec

from .._apis.base import Api
from .._caller import Caller
from .._routes import Match
from .._settings import Settings
from .._stabilizers.tool_order import ToolPolicy
from .history import HistoryReader, history_of_text
from .memo import Memo, fingerprint
from .model import OPENING_BYTES, Prompt, System, Toolbox
from .outline import Outline, Part, read_outline
from .splice import UnreadableError, expect, mask_lone_surrogates, parse
from .system import joined, read_system_field
from .tools import read_tools

_OUTLINE_KEY_BYTES = 384  # past the short fields, and into whichever long one comes first
_ABSENT = 0, 0


class PromptReader:
    def __init__(self, settings: Settings) -> None:
        self._aliases = dict(settings.model_aliases or {})
        self._tool_policy = ToolPolicy(settings.sort_tools, settings.sort_schemas)
        self._history = HistoryReader()
        self._outlines: Memo[Outline] = Memo(8 * 2**20)
        self._toolboxes: Memo[tuple[bytes, Toolbox | None]] = Memo(18 * 2**20)
        self._systems: Memo[tuple[bytes, System]] = Memo(8 * 2**20)

    def read(self, body: bytes, route: Match, caller: Caller) -> tuple[Api, Prompt]:
        """Return the dialect that the body is in, and its prompt. Raises UnreadableError."""
        key = route.path, caller.id, fingerprint(body[:_OUTLINE_KEY_BYTES])
        outline = self._outlines.get(key)
        if outline and outline.fits(body):
            # If what stands in the history's place is not one whole array, the slow way finds out what it is.
            with suppress(UnreadableError, ValueError, RecursionError):
                return outline.api, self._fill(outline, body, body, caller)
        try:
            data, outline = self._outline(body, route, caller)
            prompt = self._fill(outline, body, data, caller)
        except RecursionError:
            raise UnreadableError("too_deep") from None
        except msgspec.ValidationError:
            raise UnreadableError("wrong_shape") from None
        except (msgspec.DecodeError, UnicodeError):
            raise UnreadableError("invalid_json") from None
        if data is body:
            self._outlines.put(key, outline, outline.weight + len(route.path))
        return outline.api, prompt

    def _outline(self, body: bytes, route: Match, caller: Caller) -> tuple[bytes, Outline]:
        try:
            return body, read_outline(body, route, caller, self._aliases)
        except msgspec.DecodeError:
            masked = mask_lone_surrogates(body)
            if masked == body:
                raise
            return masked, read_outline(masked, route, caller, self._aliases)

    def _fill(self, outline: Outline, body: bytes, data: bytes, caller: Caller) -> Prompt:
        api, start, size = outline.api, outline.before, len(data)
        if data.startswith(b"[", start):
            history = self._history.read(api, data, (start, size - outline.after), caller.id)
        elif api.history_may_be_text:
            history = history_of_text(api, expect(parse(data[start : -outline.after]), str))
        else:
            raise UnreadableError("wrong_shape")

        tools, system, tools_span, system_span = None, history.system, _ABSENT, _ABSENT
        if part := outline.system:
            start = part.start % size
            system_span = start, start + part.length
            system = joined(self._read_system(api, part, data, start), system)
        if part := outline.tools:
            start = part.start % size
            tools_span = start, start + part.length
            tools = self._read_tools(api, part, body, data, start)
        return Prompt(body, data, outline.call, tools, system, history, tools_span, system_span, outline.before)

    def _read_system(self, api: Api, part: Part, data: bytes, start: int) -> System:
        if (known := self._systems.get(part.key)) and data.startswith(known[0], start):
            return known[1]
        raw = data[start : start + part.length]
        system = read_system_field(api, parse(raw))
        self._systems.put(part.key, (raw, system), len(raw) + system.weight)
        return system

    def _read_tools(self, api: Api, part: Part, body: bytes, data: bytes, start: int) -> Toolbox | None:
        if (known := self._toolboxes.get(part.key)) and body.startswith(known[0], start):
            return known[1]
        end = start + part.length
        raw = body[start:end]
        masked = not data.startswith(raw, start)
        tools = read_tools(api, data[start:end] if masked else raw, self._tool_policy, bool(part.key[-1]), masked)
        weight = 1200 + 2 * (len(raw) + OPENING_BYTES) + (200 * len(tools.marks) if tools else 0)
        self._toolboxes.put(part.key, (raw, tools), weight)
        return tools
