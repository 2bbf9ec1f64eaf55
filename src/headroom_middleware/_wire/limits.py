"""How much work and memory a body may take, judged before it is parsed. Both grow with its number of parts."""

from random import Random

from .._model.json import UnreadableError

MAX_FIELDS = 1024
MAX_SYSTEM_BLOCKS = 2048

# A parsed object takes some 300 bytes and any other value some 60. So there may be a fixed number of each, and beyond
# that only as many as the text can pay for. A separator is a comma, a colon or an opening bracket.
_FREE_OBJECTS, _BYTES_PER_OBJECT = 20_000, 50
_FREE_SEPARATORS, _BYTES_PER_SEPARATOR = 200_000, 8

# Nanoseconds for a body never seen before, at worst, and the characters that show where they go.
_HEAVY = 30_000_000
_PER_BYTE = 15
_PER_OBJECT = 8000
_PER_CHARACTER = {**dict.fromkeys(b",[:", 300), **dict.fromkeys(b"0123456789", 100), ord("\\"): 700}
_UNIT = 50
_COSTS = bytes(({**_PER_CHARACTER, ord("{"): _PER_OBJECT}).get(byte, 0) // _UNIT for byte in range(256))
_COSTLESS = bytes(byte for byte in range(256) if not _COSTS[byte])
_NEVER_HEAVY = _HEAVY // _PER_OBJECT

_STRIDES = (211, 223, 227, 229, 233, 239, 241, 251)  # primes, so that a repeated part is sampled at every offset
_STEP = 64 * 1024
_chance = Random()


def is_heavy(body: bytes) -> bool:
    """Whether reading might take more than about 30 ms, by a sample of the bytes."""
    size = len(body)
    if size < _NEVER_HEAVY:
        return False
    if size * _PER_BYTE > _HEAVY:
        return True
    stride = _stride()
    sampled = sum(body[::stride].translate(_COSTS, _COSTLESS))
    return size * _PER_BYTE + sampled * _UNIT * stride > _HEAVY


def check_parts(data: bytes, start: int, end: int) -> None:
    """Refuse JSON that would take many times its size once parsed. `start` lies outside any string."""
    size = end - start
    if size <= 2 * _FREE_OBJECTS:
        return
    most_objects = max(_FREE_OBJECTS, size // _BYTES_PER_OBJECT)
    most_separators = max(_FREE_SEPARATORS, size // _BYTES_PER_SEPARATOR)
    stride = _stride()
    sample = data[start:end:stride]
    if 2 * stride * sample.count(b"{") < most_objects and 2 * stride * _separators(sample) < most_separators:
        return

    # It may be only text that looks so, such as a table of numbers. Count what lies outside the strings.
    objects = separators = 0
    in_string, escape = False, b""
    for at in range(start, end, _STEP):
        piece = (escape + data[at : min(at + _STEP, end)]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        runs = piece.split(b'"')
        structure = b"".join(runs[1::2] if in_string else runs[::2])
        in_string ^= len(runs) % 2 == 0
        objects += structure.count(b"{")
        separators += _separators(structure)
        if objects > most_objects or separators > most_separators:
            raise UnreadableError("too_many_parts")


def check_count(count: int, most: int) -> None:
    if count > most:
        raise UnreadableError("too_many_parts")


def _stride() -> int:
    return _STRIDES[_chance.getrandbits(3)]


def _separators(text: bytes) -> int:
    return text.count(b",") + text.count(b":") + text.count(b"[")
