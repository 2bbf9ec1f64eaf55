"""Take the spans out of JSON that arrives in pieces, holding one span at a time."""

from collections.abc import Iterator

import ijson

_DEEPEST = 100  # an export nests about 15 levels
_SLICE = 2**16  # characters parsed at once, which bounds the list of events
_EXPORT_KEYS = frozenset({"resourceSpans", "resourceMetrics", "resourceLogs", "spans"})
_DEPTH_CHANGES = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}


class Broken(Exception):
    """The text cannot be parsed any further. The message says why."""


class IncrementalParser:
    """A span is an object in an array named `spans`, however the export is wrapped."""

    def __init__(self) -> None:
        self.saw_export = False
        self._events = ijson.sendable_list()
        self._parser = ijson.basic_parse_coro(self._events, multiple_values=True, use_float=True)
        self._depth = 0
        self._key: object = None
        self._list_depth: int | None = None  # of the open array of spans
        self._span: ijson.ObjectBuilder | None = None

    @property
    def is_complete(self) -> bool:
        return self._depth == 0

    def feed(self, text: str) -> Iterator[object]:
        for start in range(0, len(text), _SLICE):
            problem = None
            try:
                self._parser.send(text[start : start + _SLICE].encode(errors="surrogateescape"))
            except (ijson.JSONError, UnicodeError) as error:
                is_encoding = isinstance(error, UnicodeError) or "UTF8" in str(error)
                problem = "not UTF-8 text" if is_encoding else "not JSON, or cut short"
            yield from self._take_events()
            if problem:
                raise Broken(problem)

    def _take_events(self) -> Iterator[object]:
        for event, value in self._events:
            self._depth += _DEPTH_CHANGES.get(event, 0)
            if self._depth > _DEEPEST:
                raise Broken(f"nested more than {_DEEPEST} levels deep")
            if self._span is None:
                self._look_for_span(event, value)
            if self._span is not None:
                self._span.event(event, value)
                if self._depth == self._list_depth:
                    yield self._span.value
                    self._span = None
        self._events.clear()

    def _look_for_span(self, event: str, value: object) -> None:
        if self._list_depth is None:
            if event == "start_array" and self._key == "spans":
                self._list_depth = self._depth
            self._key = value if event == "map_key" else None
            self.saw_export = self.saw_export or self._key in _EXPORT_KEYS
        elif self._depth < self._list_depth:
            self._list_depth = None
        else:
            self._span = ijson.ObjectBuilder()
