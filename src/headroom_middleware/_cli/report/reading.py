"""Read the named files as one stream of requests, each of them once."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import msgspec
from xxhash import xxh3_64_intdigest

from ..files import STANDARD_INPUT, label, open_source
from ..messages import Trouble, clipped
from ..terminal import progress_bar
from .documents import BadLine, find_spans
from .request import Request
from .spans import read_span

_MOST_NAMED_LINES = 1000
_LONGEST_REASON = 200
_PROGRESS_EVERY = 500  # spans


@dataclass(frozen=True)
class NamedLine:
    file: str
    line: int
    reason: str

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}: {self.reason}"


@dataclass
class Skipped:
    other_spans: int = 0
    repeated_spans: int = 0
    bad_line_count: int = 0
    bad_lines: list[NamedLine] = field(default_factory=list)
    files_without_requests: list[str] = field(default_factory=list)


def read_requests(names: Sequence[str], skipped: Skipped) -> Iterator[Request]:
    if STANDARD_INPUT in names and sys.stdin.isatty():
        raise Trouble("name a file of spans, or pipe one in")
    seen: set[int] = set()
    for name in names:
        is_empty = True
        for request in _read_file(name, skipped):
            is_empty = False
            identity = xxh3_64_intdigest((request.trace_id + request.span_id).encode())
            if request.span_id and identity in seen:
                skipped.repeated_spans += 1
            else:
                seen.add(identity)
                yield request
        if is_empty:
            skipped.files_without_requests.append(label(name))


def _read_file(name: str, skipped: Skipped) -> Iterator[Request]:
    last_bad_line = None

    def note_bad_line(line: int, reason: str) -> None:
        nonlocal last_bad_line
        if line != last_bad_line:
            last_bad_line = line
            skipped.bad_line_count += 1
            if len(skipped.bad_lines) < _MOST_NAMED_LINES:
                skipped.bad_lines.append(NamedLine(label(name), line, clipped(reason, _LONGEST_REASON)))

    with open_source(name) as source, progress_bar("Read {task.fields[count]:,} spans") as progress:
        task = progress.add_task("", total=source.size, count=0)
        for count, found in enumerate(find_spans(source.text)):
            if count % _PROGRESS_EVERY == 0:
                progress.update(task, completed=source.position, count=count)
            if isinstance(found, BadLine):
                note_bad_line(found.line, found.reason)
                continue
            try:
                request = read_span(found.span)
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                note_bad_line(found.line, f"a span is left out: {error}")
                continue
            if request is None:
                skipped.other_spans += 1
            else:
                yield request
