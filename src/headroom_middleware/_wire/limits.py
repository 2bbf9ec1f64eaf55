"""How many parts a body may have, judged before it is parsed. Memory grows with them, and not only with its bytes."""

from random import Random

from msgspec import Struct

from .._model.json import UnreadableError


class Limit(Struct, frozen=True):
    """There may be `count` of a thing, and more only in a text that has `bytes_each` for every one."""

    count: int
    bytes_each: int | None = None

    def most(self, size: int) -> int:
        return max(self.count, size // self.bytes_each) if self.bytes_each else self.count

    def check(self, count: int, size: int = 0) -> None:
        if count > self.count and count > self.most(size):
            raise UnreadableError("too_many_parts")


# Once read, an object takes some 500 bytes, a tool 1,400 and any other value up to 130.
OBJECTS = Limit(16_384, 80)
SEPARATORS = Limit(131_072, 12)  # commas, colons and opening brackets
TOOLS = Limit(4096, 256)
SYSTEM_BLOCKS = Limit(2048)
FIELDS = Limit(1024)  # of the body, and of a message or block that takes a marker

_STRIDES = (211, 223, 227, 229, 233, 239, 241, 251)  # primes, so that a repeated part is sampled at every offset
_STEP = 64 * 1024
_chance = Random()


class Sample(Struct, gc=False):
    """Roughly how many of each a text holds, those inside its strings included."""

    objects: int
    separators: int


def sample(data: bytes, start: int, end: int) -> Sample:
    stride = _STRIDES[_chance.getrandbits(3)]
    picked = data[start:end:stride]
    return Sample(stride * picked.count(b"{"), stride * _separators(picked))


def check_parts(data: bytes, start: int, end: int) -> None:
    """Refuse JSON that would take many times its size once parsed. `start` lies outside any string."""
    size = end - start
    if size <= 2 * OBJECTS.count:
        return
    rough = sample(data, start, end)
    if 2 * rough.objects < OBJECTS.most(size) and 2 * rough.separators < SEPARATORS.most(size):
        return

    # It may be only text that looks so, such as a table of numbers. Count what lies outside the strings.
    objects = separators = 0
    in_string, escape = False, b""
    for at in range(start, end, _STEP):
        piece = (escape + data[at : min(at + _STEP, end)]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        runs = piece.split(b'"')
        structure = b"".join(runs[1::2] if in_string else runs[::2])
        if len(runs) % 2 == 0:
            in_string = not in_string
        objects += structure.count(b"{")
        separators += _separators(structure)
        OBJECTS.check(objects, size)
        SEPARATORS.check(separators, size)


def _separators(text: bytes) -> int:
    return text.count(b",") + text.count(b":") + text.count(b"[")
