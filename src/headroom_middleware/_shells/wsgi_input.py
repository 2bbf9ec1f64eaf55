"""Read a WSGI request body, and put a stream back in its place."""

import io
from collections.abc import Callable
from typing import Any
from wsgiref.types import InputStream, WSGIEnvironment

from .._exchange import Exchange

_PIECE = 256 * 1024


def read_body(exchange: Exchange, environ: WSGIEnvironment) -> bytes | None:
    """Return the whole body. If we may not have it, return None and leave the gateway a stream of all of it."""
    if exchange.result.skip_reason:
        return None
    length = environ.get("CONTENT_LENGTH") or ""
    if length.isascii() and length.isdecimal():
        remaining: int | None = int(length)
    elif not length and environ.get("wsgi.input_terminated"):
        remaining = None
    else:
        exchange.skip("unknown_length")  # to read on could block the worker
        return None

    stream, body, failure = environ["wsgi.input"], io.BytesIO(), None
    while remaining != 0 and not exchange.result.skip_reason:
        try:
            piece = stream.read(min(_PIECE, remaining or _PIECE))
        except Exception as error:  # the server's, for the gateway to meet when it reads
            piece, failure = b"", error
        if piece:
            body.write(piece)
            remaining = remaining and remaining - len(piece)
            exchange.take(len(piece), more=remaining != 0)
        elif remaining is None and failure is None:
            remaining = 0
            exchange.take(0, more=False)
        else:
            exchange.skip("incomplete_body")
    if not exchange.result.skip_reason:
        return body.getvalue()
    environ["wsgi.input"] = io.BufferedReader(_Resumed(body.getvalue(), stream, remaining, failure))
    return None


class _Resumed(io.RawIOBase):
    """What we have read, then the rest of the server's stream."""

    def __init__(self, start: bytes, stream: InputStream, remaining: int | None, failure: Exception | None):
        self._start = memoryview(start)
        self._stream, self._remaining, self._failure = stream, remaining, failure

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        piece: bytes | memoryview
        if self._start:
            piece = self._start[: len(buffer)]
            self._start = self._start[len(buffer) :] or memoryview(b"")  # an empty slice would keep it all
        elif self._failure:
            raise self._failure
        elif self._remaining == 0:
            return 0
        else:
            piece = self._stream.read(min(len(buffer), self._remaining or len(buffer)))
            self._remaining = self._remaining and self._remaining - len(piece)
        buffer[: len(piece)] = piece
        return len(piece)


class Input(io.BytesIO):
    """A whole body. The environ outlives it, by as long as the response streams."""

    def let_go_if_read(self) -> bool:
        if not self.closed:
            position = self.tell()
            if self.seek(0, io.SEEK_END) > position:
                self.seek(position)
                return False
            self.truncate(self.seek(0))
        return True


def watched(body: Input, on_first_read: Callable[[], None]) -> io.BufferedReader:
    return io.BufferedReader(_Watched(body, on_first_read))


class _Watched(io.RawIOBase):
    def __init__(self, body: Input, on_first_read: Callable[[], None]) -> None:
        self._body, self._pending = body, [on_first_read]

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._pending:
            self._pending.pop()()
        return self._body.readinto(buffer)
