"""Inflate a copy of an encoded response, in bounded memory and with bounded work."""

import zlib
from collections.abc import Callable
from contextlib import suppress

_GZIP_OR_ZLIB = 47  # by its header
PLAIN = ("", "identity")

_BATCH = 4 * 1024  # encoded bytes; a call for each small chunk would cost more than the inflating
_STEP = 256 * 1024  # inflated bytes
_MAX_WINDOW = 16 * 2**20  # Brotli's own limit, and twice what HTTP allows Zstandard
_MAX_INFLATION = 200  # times the encoded size, past the first 16 MiB
_FREE_INFLATION = 16 * 2**20

Feed = Callable[[bytes], None]


class _StopError(Exception):
    """No more is to be inflated. The argument says why."""


_CORRUPT = "its encoding is corrupt"


class _Gzip:
    def __init__(self, emit: Feed) -> None:
        self._emit, self._stream = emit, zlib.decompressobj(_GZIP_OR_ZLIB)

    def feed(self, data: bytes) -> None:
        try:
            while True:
                piece = self._stream.decompress(data, _STEP)
                self._emit(piece)
                data = self._stream.unconsumed_tail
                if self._stream.eof:  # some servers compress each event by itself
                    data, self._stream = self._stream.unused_data, zlib.decompressobj(_GZIP_OR_ZLIB)
                if not data and len(piece) < _STEP:
                    return
        except zlib.error:
            raise _StopError(_CORRUPT) from None


class _Brotli:
    def __init__(self, emit: Feed) -> None:
        import brotli

        self._emit, self._stream, self._error = emit, brotli.Decompressor(), brotli.error

    def feed(self, data: bytes) -> None:
        try:
            while piece := self._stream.process(data, output_buffer_limit=_STEP):
                self._emit(piece)
                data = b""
        except self._error:
            raise _StopError(_CORRUPT) from None


class _Zstandard:
    def __init__(self, emit: Feed) -> None:
        import zstandard

        # Only the writer hands over its output in pieces of a bounded size.
        decompressor = zstandard.ZstdDecompressor(max_window_size=_MAX_WINDOW)
        self._stream = decompressor.stream_writer(_Writable(emit), _STEP)  # type: ignore[arg-type]
        self._error = zstandard.ZstdError

    def feed(self, data: bytes) -> None:
        try:
            self._stream.write(data)
        except self._error:
            raise _StopError(_CORRUPT) from None


class _Writable:
    def __init__(self, write: Feed) -> None:
        self.write = write


DECODERS: dict[str, Callable[[Feed], _Gzip | _Brotli | _Zstandard]] = {
    "gzip": _Gzip,
    "x-gzip": _Gzip,
    "deflate": _Gzip,
    "br": _Brotli,
    "zstd": _Zstandard,
}


class Inflater:
    """Gives `emit` the inflated bytes of what it is fed, the last of them on `close`."""

    def __init__(self, encoding: str, emit: Feed) -> None:
        self._emit = emit
        self._decoder: _Gzip | _Brotli | _Zstandard | None = DECODERS[encoding](self._take)
        self._waiting = bytearray()
        self._allowance = _FREE_INFLATION
        self.trouble: str | None = None

    def feed(self, chunk: bytes) -> None:
        self._waiting += chunk
        if len(self._waiting) >= _BATCH:
            self._inflate()

    def close(self) -> None:
        self._inflate()
        self._decoder = None  # it refers back to us, and its window should not wait for the collector

    def _inflate(self) -> None:
        data, self._waiting = self._waiting, bytearray()
        if self._decoder is None:
            return
        self._allowance += _MAX_INFLATION * len(data)
        try:
            # In slices, since zlib copies all the input that a call leaves over.
            for start in range(0, len(data), 4 * _BATCH):
                self._decoder.feed(bytes(data[start : start + 4 * _BATCH]))
        except _StopError as stop:
            self._decoder, self.trouble = None, stop.args[0]

    def _take(self, piece: bytes) -> None:
        self._emit(piece)
        self._allowance -= len(piece)
        if self._allowance < 0:
            raise _StopError(f"it inflates to over {_MAX_INFLATION} times its size")


def inflate_start(body: bytes, encoding: str, most: int) -> bytes | None:
    """The first bytes of a body, which may be cut short. None if we cannot read its `Content-Encoding`."""
    encoding = encoding.strip().lower()
    if encoding in PLAIN or not body:
        return body[:most]
    if encoding not in DECODERS:
        return None
    start = bytearray()

    def keep(piece: bytes) -> None:
        start.extend(piece[: most - len(start)])
        if len(start) >= most:
            raise _StopError("enough")

    with suppress(_StopError):
        DECODERS[encoding](keep).feed(body)
    return bytes(start) or None
