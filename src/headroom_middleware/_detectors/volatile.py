"""Find values in a system prompt that look as if they change from one request to the next."""

from collections.abc import Iterable
from itertools import islice

import regex

from .._result import Finding

MAX_FINDINGS = 16  # for each request
_MAX_CANDIDATES = 256  # for each block and kind
_EPOCH_RANGE = 366 * 86400

_MONTH = (
    rb"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    rb"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\b\.?"
)
_DAY = rb"\d\d?(?:st|nd|rd|th)?"
_DATE = (
    rb"(?:%b {1,2}%b(?:,? \d{4})?|%b[ -](?:of )?%b(?:,?[ -]\d{4})?" % (_MONTH, _DAY, _DAY, _MONTH)
    + rb"|\d\d?[/.]\d\d?[/.]\d{4}|\d\d?/\d\d?/\d\d|\d{4}[/-]\d\d?[/-]\d\d?)"
)
_SPACE = rb"(?: |\xe2\x80\xaf)?"  # browsers put a narrow no-break space before AM and PM
_CLOCK = rb"(?:\d\d?:\d\d(?::\d\d)?(?:%b[ap]\.?m\b)?|\d\d?%b[ap]\.?m\b)" % (_SPACE, _SPACE)
_WEEKDAY = rb"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6},? )?"
# Every form is found from a digit, so prose is passed over quickly. A date before the clock is looked back for.
_TIMESTAMP = (
    rb"(?<!\d)(?=\d[\d:\xe2 ap])(?:\d{4}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d(?:[.,]\d{1,9})?)?(?:Z|[+-]\d\d(?::?\d\d)?)?"
    rb"|\d{4}[01]\d[0-3]\dT\d{6}Z?"
    rb"|(?=%b)(?:(?<=\b(%b),? (?:at |- |@ )?)%b|\b%b(?: [a-z]{3,4})?,? (?:on )?%b%b\b))"
    % (_CLOCK, _DATE, _CLOCK, _CLOCK, _WEEKDAY, _DATE)
)

_AS_DIGITS = bytes.maketrans(b"123456789APMp\xe2", b"000000000aama ")
_AS_HEX = bytes.maketrans(b"123456789abcdefABCDEF", b"0" * 21)

# Each kind: which view of the text to look at first, what it must hold for a match to be possible, and the pattern.
# Plain prose fails the cheap test, and every pattern is anchored or bounded, so the scan is linear.
_KINDS = (
    ("jwt", "hex", (b"0yJ",), rb"(?<![\w-])eyJ[\w-]{4,}+\.[\w-]{4,}+\.[\w-]*+"),
    ("uuid", "hex", (b"0-0000-0000-0",), rb"(?i)(?<![0-9a-f])[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}(?![0-9a-f])"),
    ("timestamp", "digits", (b"0:00", b"00T00", b"0 am", b"0am", b"0 a.m"), b"(?i)" + _TIMESTAMP),
    ("build_hash", "hex", (b"0" * 32,), rb"(?i)(?:(?<![0-9a-z])|(?<=0x))[0-9a-f]{32,}+(?![0-9a-z])"),
    ("epoch", "digits", (b"0" * 10,), rb"(?<![a-zA-Z0-9.,+#$-])\d{10}(?:\d{3}|\.\d{1,9})?(?![\w-]|[.,]\d)"),
)
_PATTERNS = [(kind, view, hints, regex.compile(pattern)) for kind, view, hints, pattern in _KINDS]
_LABELLED_NUMBER = regex.compile(
    rb"(?:(?i:(?<![a-z])(?:order|invoice|ticket|account|tracking|phone|tel|call|fax|id|no|number|ref))|Id|Number)"
    rb"(?i: is| us| at| on)*[ .:#=\"']*\Z"
)

_RECOMMENDATIONS = {
    "timestamp": "Move the time into the latest user message, or keep only the date.",
    "epoch": "Move the time into the latest user message.",
    "uuid": "Move the identifier into the latest user message or the request's metadata.",
    "jwt": "Take the token out of the prompt: it rotates, and the model can repeat it.",
    "build_hash": "Move the hash to the end of the prompt, or leave it out.",
}


def scan(text: bytes, path: str) -> list[Finding]:
    """Every candidate in UTF-8 text, in order. Whether a number is a time depends on the clock: see `current`."""
    views = {"digits": text.translate(_AS_DIGITS), "hex": text.translate(_AS_HEX)}
    has_digits = b"0" in views["digits"]
    matches: list[tuple[int, int, str]] = []
    for kind, view, hints, pattern in _PATTERNS:
        if (has_digits or view == "hex") and any(hint in views[view] for hint in hints):
            for match in islice(pattern.finditer(text, concurrent=True), _MAX_CANDIDATES):
                start = match.start(match.lastindex or 0)
                if kind != "epoch" or not _LABELLED_NUMBER.search(text[max(0, start - 24) : start]):
                    matches.append((start, match.end(), kind))
    findings: list[Finding] = []
    covered = line = 0
    for start, end, kind in sorted(matches, key=lambda match: (match[0], -match[1])):
        if start >= covered:
            # A place is known by how its line opens: what stands just before a value tends to vary with it.
            line = text.rfind(b"\n", covered, start) + 1 or line
            place = hash((path, kind, len(findings), text[line : min(start, line + 4)].translate(_AS_DIGITS)))
            findings.append(Finding(kind, path, start, text[start:end].decode(), _RECOMMENDATIONS[kind], place))
            covered = end
    return findings


def current(candidates: Iterable[Finding], now: float) -> list[Finding]:
    """Drop the numbers that are not times near `now`."""
    timely = (found for found in candidates if found.kind != "epoch" or abs(int(found.text[:10]) - now) < _EPOCH_RANGE)
    return list(islice(timely, MAX_FINDINGS))
