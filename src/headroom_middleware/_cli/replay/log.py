"""Read a traffic file line by line. A line that cannot be replayed is noted, and the rest go on."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TextIO

from ..calls import Call, NotCovered, as_call, likely_api, stated_api
from ..files import DAMAGE, LONGEST_REQUEST, describe_damage
from ..messages import clipped
from ..records import Unreadable, find_record, parse
from .skipped import Skipped

_ARRAY = re.compile(r"\s*\[\s*(\{|$)")
_PIECE = 2**20
_YEAR_5000 = 95_617_584_000  # a larger number is in a smaller unit
_UNITS = (1, 10**3, 10**6, 10**9)


@dataclass(frozen=True, slots=True)
class Entry:
    line: int
    time: float | None
    call: Call


def read_log(text: TextIO, skipped: Skipped) -> Iterator[Entry]:
    number = 0
    try:
        for number, line in enumerate(_lines(text), 1):
            try:
                if not line.isspace():
                    yield _entry(number, line)
            except Unreadable as error:
                skipped.add("bad", str(error), number)
            except NotCovered as error:
                skipped.add("not_covered", str(error), number)
    except DAMAGE as error:
        skipped.add("bad", f"{describe_damage(error)}, so nothing from here on was read", number + 1)


def _lines(text: TextIO) -> Iterator[str]:
    """Of a line that is too long, only enough to tell so."""
    while line := text.readline(LONGEST_REQUEST + 1):
        yield line
        while line and not line.endswith("\n"):
            line = text.readline(_PIECE)


def _entry(number: int, line: str) -> Entry:
    if _ARRAY.match(line):
        raise Unreadable("a JSON array; put one request on each line with: jq -c '.[]'")
    if line.strip() == "{":
        raise Unreadable("pretty-printed JSON; put one request on each line with: jq -c .")
    record = find_record(parse(line))
    call = as_call(record, stated_api(record) or likely_api(record))
    return Entry(number, None if record.time is None else _seconds(record.time), call)


def _seconds(time: object) -> float:
    with suppress(ValueError, StopIteration):
        number = float(str(time))
        return next(number / unit for unit in _UNITS if 0 <= number / unit < _YEAR_5000)
    with suppress(ValueError):
        moment = datetime.fromisoformat(str(time).strip())
        if 0 <= (seconds := moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()) < _YEAR_5000:
            return seconds
    raise Unreadable(f"the time is neither ISO 8601 nor a count since 1970: {clipped(str(time), 40)}")
