"""Pick the events that are worth parsing out of a stream of server-sent events, however it is split."""

import re

from ..._model.api import Api
from .document import Document, Sink, parse

# A line ends in LF, CRLF or CR, so every blank line shows as one of these pairs.
_BLANK_LINES = (b"\n\n", b"\n\r", b"\r\r")
_BLANK_LINE = re.compile(rb"\n[\n\r]|\r\r")
_EVENT_ENDS = (*_BLANK_LINES, b"\n\r\n")
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_ERROR_LINE = re.compile(rb"(?<![^\r\n])(?:event: ?error\b|error:)")  # whatever the API, and whatever its data
_MOST_EVENTS = 64  # worth parsing in one chunk, before we skip to its end
_CHUNK_END = 4 * 1024


class EventStream:
    def __init__(self, sink: Sink, api: Api) -> None:
        self._sink, self._usage_hint, self._usage_field = sink, api.usage_hint, api.usage_field
        self._unfinished: Document | None = None
        self.trouble: str | None = None

    def _hint_for(self, text: bytes | bytearray) -> re.Pattern[bytes]:
        if b"error" in text:  # the wider pattern is much slower
            return re.compile(self._usage_hint.pattern + b"|" + _ERROR_LINE.pattern)
        return self._usage_hint

    def feed(self, chunk: bytes) -> None:
        if self._unfinished is None and chunk.endswith(_EVENT_ENDS) and not self._hint_for(chunk).search(chunk):
            return
        if self._unfinished and bytes(self._unfinished.data[-1:]) + chunk[:1] in _BLANK_LINES:
            self.close()
        start, end = 0, _event_start(chunk, 0, len(chunk))
        if self._unfinished and end:
            start = _event_end(chunk, 0)
            self._add(chunk[:start])
            self.close()
        self._read_whole_events(chunk, start, end)
        if chunk[end:] not in (b"", b"\n") or self._unfinished:
            self._add(chunk[end:])

    def _read_whole_events(self, chunk: bytes, start: int, end: int) -> None:
        """Goes from hint to hint, so that the events between them cost nothing each."""
        count, hint = 0, self._hint_for(chunk)
        while found := hint.search(chunk, start, end):
            event_end = _event_end(chunk, found.start())
            self._add(chunk[_event_start(chunk, start, found.start()) : event_end])
            self.close()
            start, count = event_end, count + 1
            # A host that reports on every event gives running totals, so the last ones say it all.
            if count == _MOST_EVENTS and start < end - _CHUNK_END:
                start = _event_start(chunk, start, end - _CHUNK_END)

    def _add(self, piece: bytes) -> None:
        self._unfinished = self._unfinished or Document()
        self._unfinished.add(piece)

    def close(self) -> None:
        event, self._unfinished = self._unfinished, None
        if event and event.cut:
            self._sink(event.closing_usage(self._usage_field))
        elif event and self._hint_for(event.data).search(event.data):
            self._read(bytes(event.data).removeprefix(_BYTE_ORDER_MARK))

    def _read(self, event: bytes) -> None:
        data = [line.partition(b":")[2] for line in event.splitlines() if line.startswith((b"data:", b"error:"))]
        document = parse(b"\n".join(data) if data else event)  # Gemini's errors come bare
        self._sink(document)
        if b"error" in event and _ERROR_LINE.search(event):
            self._sink({"error": document or True})
        elif document is None:
            self.trouble = "an event is not whole JSON"


def _event_start(chunk: bytes, start: int, end: int) -> int:
    """Just after the last blank line in that range, or else its start."""
    for pair in _BLANK_LINES:
        if (found := chunk.rfind(pair, start, end)) >= 0:
            start = found + len(pair)
    return start


def _event_end(chunk: bytes, start: int) -> int:
    found = _BLANK_LINE.search(chunk, start)
    return found.end() if found else len(chunk)
