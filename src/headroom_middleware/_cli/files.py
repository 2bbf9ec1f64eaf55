"""Open what the user names: a file or standard input, gzipped or not."""

import gzip
import io
import json
import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from .messages import Trouble

STANDARD_INPUT = "-"
DAMAGE = (EOFError, gzip.BadGzipFile, zlib.error, UnicodeDecodeError)  # what reading a broken file raises

_GZIP = b"\x1f\x8b"
_BOM_BYTES = 3


@dataclass(frozen=True)
class Source:
    text: io.TextIOWrapper  # bytes that do not decode become lone surrogates, so that they spoil one line only
    size: int | None  # as stored; a pipe has none
    _stored: io.BufferedReader

    @property
    def position(self) -> int:
        return self._stored.tell() if self.size else 0


def label(name: str) -> str:
    return "standard input" if name == STANDARD_INPUT else name


@contextmanager
def open_source(name: str) -> Iterator[Source]:
    piped = name == STANDARD_INPUT
    with ExitStack() as stack:
        try:
            stored = stack.enter_context(open(sys.stdin.fileno() if piped else name, "rb", closefd=not piped))
            content = gzip.GzipFile(fileobj=stored) if stored.peek().startswith(_GZIP) else stored
            encoding = json.detect_encoding(content.peek(_BOM_BYTES)[:_BOM_BYTES])
        except DAMAGE as error:
            raise Trouble(f"{label(name)}: {describe_damage(error)}") from None
        except OSError as error:
            raise Trouble(f"{label(name)}: {error.strerror}") from None
        text = stack.enter_context(io.TextIOWrapper(content, encoding, errors="surrogateescape"))
        yield Source(text, os.fstat(stored.fileno()).st_size if stored.seekable() else None, stored)


def describe_damage(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        return f"the file is not valid {error.encoding} text"
    return "the gzip file is cut short" if isinstance(error, EOFError) else f"the gzip file is damaged ({error})"
