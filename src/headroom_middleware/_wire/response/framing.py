"""Pick the JSON documents that may hold usage out of a response, however it is framed and split."""

import binascii
import json
import re
import struct
import zlib
from collections.abc import Callable
from typing import Any

import orjson

MAX_DOCUMENT_BYTES = 2 * 2**20  # of a longer body or event, only the end is kept
_KEPT_END = 64 * 1024

Sink = Callable[[Any], None]

_LAST_USAGE = re.compile(rb'.*[{,]\s*"usage"\s*:\s*(?={)', re.DOTALL)
_DATA_LINE = re.compile(rb"^(?:\xef\xbb\xbf)?data:(.*)", re.MULTILINE)
_PAYLOAD = re.compile(rb'"bytes"\s*:\s*"([^"]*)')
_PRELUDE = struct.Struct(">III")
_EVENT_ENDS = (b"\n\n", b"\r\n\r\n")


class _Document:
    """One JSON document as it arrives, in bounded memory."""

    def __init__(self) -> None:
        self.data = bytearray()
        self.cut = False

    def add(self, piece: bytes) -> None:
        self.data += piece[-MAX_DOCUMENT_BYTES - 1 :]
        if len(self.data) > MAX_DOCUMENT_BYTES:
            del self.data[:-_KEPT_END]
            self.cut = True

    def closing_usage(self) -> Any:
        """Providers put usage after the content, so the end of a document too long to keep still has it."""
        end = bytes(self.data[-_KEPT_END:])
        if not (found := _LAST_USAGE.match(end)):
            return None
        try:
            return {"usage": json.JSONDecoder().raw_decode(end[found.end() :].decode(errors="replace"))[0]}
        except (ValueError, RecursionError):
            return None


def _parse(text: bytes | bytearray) -> Any:
    try:
        return orjson.loads(text)
    except ValueError:
        pass
    try:  # slower, but takes the lone surrogate that a model's cut-off output can end in
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


class JsonBody:
    def __init__(self, sink: Sink) -> None:
        self._sink, self._document = sink, _Document()
        self.feed: Callable[[bytes], None] = self._document.add

    def close(self) -> None:
        document = self._document
        self._sink(document.closing_usage() if document.cut else _parse(document.data))


class EventStream:
    """Server-sent events."""

    def __init__(self, sink: Sink, hint: re.Pattern[bytes]) -> None:
        self._sink, self._hint = sink, hint.search
        self._unfinished: _Document | None = None

    def feed(self, chunk: bytes) -> None:
        if self._unfinished is None and chunk.endswith(_EVENT_ENDS) and not self._hint(chunk):
            return
        chunk = chunk.replace(b"\r", b"")
        if self._unfinished and self._unfinished.data.endswith(b"\n") and chunk.startswith(b"\n"):
            self.close()
        *events, rest = chunk.split(b"\n\n")
        for event in events:
            if self._unfinished or self._hint(event):
                self._add(event)
                self.close()
        if rest:
            self._add(rest)

    def _add(self, piece: bytes) -> None:
        self._unfinished = self._unfinished or _Document()
        self._unfinished.add(piece)

    def close(self) -> None:
        event, self._unfinished = self._unfinished, None
        if event and event.cut:
            self._sink(event.closing_usage())
        elif event and self._hint(event.data):
            self._sink(_parse(b"\n".join(_DATA_LINE.findall(event.data))))


class AwsEventStream:
    """Bedrock's binary frames, each around one base64 event."""

    def __init__(self, sink: Sink, hint: re.Pattern[bytes]) -> None:
        self._sink, self._hint = sink, hint.search
        self._buffer: bytearray | None = bytearray()  # None once we have lost the framing

    def feed(self, chunk: bytes) -> None:
        if (buffer := self._buffer) is None:
            return
        buffer += chunk
        while len(buffer) >= _PRELUDE.size:
            length, header_length, checksum = _PRELUDE.unpack_from(buffer)
            if zlib.crc32(buffer[:8]) != checksum or not 16 <= length <= MAX_DOCUMENT_BYTES:
                self._buffer = None
                return
            if len(buffer) < length:
                return
            self._read_frame(buffer[:length], _PRELUDE.size + header_length)
            del buffer[:length]

    def _read_frame(self, frame: bytearray, payload_start: int) -> None:
        if payload := _PAYLOAD.search(frame, min(payload_start, len(frame))):
            try:
                event = binascii.a2b_base64(payload[1])
            except binascii.Error:
                return
            if self._hint(event) and zlib.crc32(frame[:-4]) == int.from_bytes(frame[-4:]):
                self._sink(_parse(event))

    def close(self) -> None:
        self._buffer = None
