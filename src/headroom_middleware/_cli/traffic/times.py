"""Times as logs spell them."""

import re
from contextlib import suppress
from datetime import UTC, datetime

from ..messages import clipped
from ..records import Unreadable

_YEAR_5000 = 95_617_584_000  # a larger number is in a smaller unit
_UNITS = (1, 10**3, 10**6, 10**9)
# Not 1.79E+12, which a spreadsheet has rounded to the nearest four months.
_COUNT = re.compile(r"\d+(\.\d*)?|\d\.\d{9,}[eE]\+?\d+")


def seconds(time: object) -> float:
    """Since 1970. Raises `Unreadable`."""
    text = str(time).strip()
    with suppress(ValueError, StopIteration):
        if isinstance(time, float) or _COUNT.fullmatch(text):
            return next(float(text) / unit for unit in _UNITS if 0 <= float(text) / unit < _YEAR_5000)
        moment = datetime.fromisoformat(text.removesuffix(" UTC"))
        if 0 <= (count := moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()) < _YEAR_5000:
            return count
    raise Unreadable(f"the time is neither ISO 8601 nor a count since 1970: {clipped(str(time), 40)}")


def seconds_between(start: object, end: object) -> float | None:
    if start is None or end is None:
        return None
    with suppress(Unreadable):
        if (passed := seconds(end) - seconds(start)) >= 0:
            return passed
    return None
