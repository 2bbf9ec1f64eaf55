"""Text as digests of its pieces: lines, or shorter stretches where a line is long."""

from array import array
from collections.abc import Sequence

from msgspec import Struct

# A piece is one 32-bit number: its size in bytes, and a digest so short that countless texts share it.
DIGEST_MASK = 0xFFFF
SIZE_SHIFT = 16
_PIECE_BYTES = 4


def size_of(pieces: Sequence[int]) -> int:
    return sum([piece >> SIZE_SHIFT for piece in pieces])


def pack(pieces: Sequence[int]) -> bytes:
    return array("I", pieces).tobytes()


def unpack(packed: bytes) -> Sequence[int]:
    return memoryview(packed)[: len(packed) - len(packed) % _PIECE_BYTES].cast("I").tolist()


class Passage(Struct, gc=False):
    """One block."""

    pieces: Sequence[int]  # the first has no size, and stands for the block's place
    lines: Sequence[int] | None  # the line on which each of the others starts, counted from 1; None if it is no text
    splittable: bool  # it is nothing but text, and takes a marker


class SystemLines(Struct, gc=False):
    passages: list[Passage]  # of the first blocks
    pieces: bytes  # of all those, packed
    gist: bytes  # what tells its application: the same, unless the prompt is short
    gist_size: int
    samples: list[int]  # pieces of the gist that a similar prompt is likely to choose too
