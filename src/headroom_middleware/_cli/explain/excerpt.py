"""Cut two texts down to the first lines that differ."""

from dataclasses import dataclass
from difflib import SequenceMatcher

from ..core import common_length
from ..messages import clipped

_CONTEXT_LINES = 2
_MOST_LINES = 8
_SEARCHED_LINES = 200  # for where the two agree again
_LEAD = 40  # characters of a long line, before the first that differs
_LONGEST = 200


@dataclass(frozen=True)
class Excerpt:
    line: int  # the first that differs, from 1
    before: list[str]
    a: list[str]
    b: list[str]


def excerpt(a: str | None, b: str | None) -> Excerpt:
    old, new = ([] if text is None else text.split("\n") for text in (a, b))
    start = common_length(old, new)
    before = [clipped(line, _LONGEST) for line in old[max(0, start - _CONTEXT_LINES) : start]]
    old, new = (lines[start : start + _SEARCHED_LINES] for lines in (old, new))
    agreement = SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks()[0]
    old, new = old[: agreement.a], new[: agreement.b]
    column = common_length(old[0], new[0]) if old and new else 0
    return Excerpt(start + 1, before, _shortened(old, column), _shortened(new, column))


def _shortened(lines: list[str], column: int) -> list[str]:
    if column > 2 * _LEAD:
        lines = ["..." + lines[0][column - _LEAD :], *lines[1:]]
    return [clipped(line, _LONGEST) for line in lines[:_MOST_LINES]] + ["..."] * (len(lines) > _MOST_LINES)
