"""Find the spans in a file of JSON documents: one to a line, pretty-printed, huge or damaged."""

from collections.abc import Iterator
from typing import NamedTuple, TextIO

import msgspec
from msgspec import Raw, Struct

from ..files import DAMAGE, describe_damage
from .incremental import Broken, IncrementalParser

_LONGEST_PIECE = 2**24  # characters; a longer line is parsed incrementally, which is slower


class Found(NamedTuple):
    line: int
    span: object  # raw JSON, or what it parses to


class BadLine(NamedTuple):
    line: int
    reason: str


class _Spans(Struct):
    spans: list[Raw]


class _Resource(Struct, rename="camel"):
    scope_spans: list[_Spans]


class _Export(Struct, rename="camel"):
    resource_spans: list[_Resource] = []
    data: list[_Spans] = []  # Jaeger's traces
    resource_metrics: Raw = Raw()
    resource_logs: Raw = Raw()


_decode_export = msgspec.json.Decoder(_Export).decode


class _Lines:
    """A file's lines, the long ones in pieces."""

    def __init__(self, text: TextIO) -> None:
        self._text = text
        self.piece = ""  # empty at the end of the file
        self.number = 0
        self.starts_line = self.ends_line = True

    def advance(self) -> None:
        self.starts_line = self.ends_line
        self.number += self.starts_line
        piece = self._text.readline(_LONGEST_PIECE)
        self.ends_line = len(piece) < _LONGEST_PIECE or piece.endswith("\n")
        # Files that were joined keep their byte-order marks.
        self.piece = piece.replace("\ufeff", "", 1) or " " if piece.startswith("\ufeff") else piece

    def next_line(self) -> None:
        while not self.ends_line:
            self.advance()
        self.advance()

    @property
    def may_open_document(self) -> bool:
        return self.starts_line and self.piece.startswith("{")


def find_spans(text: TextIO) -> Iterator[Found | BadLine]:
    lines = _Lines(text)
    try:
        lines.advance()
        while lines.piece:
            spans = _spans_of_line(lines.piece) if lines.ends_line else None
            if spans is None:
                yield from _parse_document(lines)
            else:
                yield from (Found(lines.number, span) for span in spans)
                lines.advance()
    except DAMAGE as error:
        yield BadLine(lines.number, describe_damage(error))


def _spans_of_line(line: str) -> list[Raw] | None:
    """The quick way, for a line that is a whole export of a usual shape."""
    if line.isspace():
        return []
    try:
        export = _decode_export(line)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
    lists = [*export.data, *(scope for resource in export.resource_spans for scope in resource.scope_spans)]
    if not (lists or export.resource_metrics or export.resource_logs):
        return None
    return [span for each in lists for span in each.spans]


def _parse_document(lines: _Lines) -> Iterator[Found | BadLine]:
    """Read on to where the next document may start. The whole spans before any damage are kept."""
    first, parser = lines.number, IncrementalParser()
    pretty = lines.piece.strip() in ("{", "[")
    while True:
        try:
            yield from (Found(lines.number, span) for span in parser.feed(lines.piece))
        except Broken as broken:
            yield _pass_damage(lines, first, str(broken))
            return
        complete = parser.is_complete and lines.ends_line
        lines.advance()
        if complete:
            if not parser.saw_export:
                yield BadLine(first, "JSON, but neither OTLP nor Jaeger's; a log of requests is for `replay`")
            return
        if not lines.piece or (lines.may_open_document and not pretty):
            yield BadLine(first, "cut short")
            return


def _pass_damage(lines: _Lines, first: int, reason: str) -> BadLine:
    damaged = lines.number
    if damaged == first:
        lines.next_line()
        return BadLine(damaged, reason)
    if lines.may_open_document:
        return BadLine(first, "cut short")
    while lines.piece and not lines.may_open_document:
        lines.next_line()
    return BadLine(damaged, f"{reason}; the rest of the document from line {first} is left out")
