"""Read usage from a copy of the response's chunks. The chunks themselves are never held or changed."""

import zlib
from collections.abc import Callable
from typing import Any

from ..._model.api import Api
from ..._model.usage import Usage
from .framing import AwsEventStream, EventStream, JsonBody

GZIP_OR_ZLIB = 47  # by its header
_INFLATE_STEP = 256 * 1024
_MAX_INFLATION = 200  # times the compressed size, past the first 16 MiB
_FREE_INFLATION = 16 * 2**20


class Tap:
    def __init__(self, api: Api, content_type: str, encoding: str) -> None:
        usage = self.usage = Usage()

        def take(document: Any) -> None:
            if type(document) is dict:
                api.read_usage(document, usage)

        self._framing: AwsEventStream | EventStream | JsonBody
        if "event-stream" in content_type:
            self._framing = EventStream(take, api.usage_hint)
        elif "amazon.eventstream" in content_type:
            self._framing = AwsEventStream(take, api.usage_hint)
        else:
            self._framing = JsonBody(take)

        self.feed: Callable[[bytes], None] = self._framing.feed
        if encoding in ("gzip", "x-gzip", "deflate"):
            self.feed = _Inflater(self._framing.feed).feed
        elif encoding not in ("", "identity"):
            self.feed = ignore

    def close(self) -> Usage:
        self._framing.close()
        return self.usage


def ignore(chunk: bytes) -> None:
    """The tap of a response that we cannot read."""


class _Inflater:
    def __init__(self, feed: Callable[[bytes], None]) -> None:
        self._feed = feed
        self._stream = zlib.decompressobj(GZIP_OR_ZLIB)
        self._allowance = _FREE_INFLATION

    def feed(self, chunk: bytes) -> None:
        if self._allowance < 0:
            return
        self._allowance += _MAX_INFLATION * len(chunk)
        try:
            while self._allowance >= 0:
                piece = self._stream.decompress(chunk, _INFLATE_STEP)
                self._allowance -= len(piece)
                self._feed(piece)
                chunk = self._stream.unconsumed_tail
                if self._stream.eof:  # some servers compress each event by itself
                    chunk, self._stream = self._stream.unused_data, zlib.decompressobj(GZIP_OR_ZLIB)
                    self._allowance -= len(chunk)  # it was copied
                if not piece and not chunk:
                    return
        except zlib.error:
            self._allowance = -1
