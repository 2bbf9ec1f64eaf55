"""Text as digests of its pieces: lines, or shorter stretches where a line is long."""

from array import array
from collections.abc import Sequence

from msgspec import Struct

# A piece is one 32-bit number: a flag, its size in bytes, and a digest so short that countless texts share it.
DIGEST_MASK = 0xFFFF
SIZE_SHIFT, SIZE_MASK = 16, 0x7FFF
CONTINUES_LINE = 1 << 31
_PIECE_BYTES = 4


def size_of(pieces: Sequence[int]) -> int:
    return sum([piece >> SIZE_SHIFT & SIZE_MASK for piece in pieces])


def pack(pieces: Sequence[int]) -> bytes:
    return array("I", pieces).tobytes()


def unpack(packed: bytes) -> Sequence[int]:
    return memoryview(packed)[: len(packed) - len(packed) % _PIECE_BYTES].cast("I").tolist()


class Passage(Struct, gc=False):
    """One block."""

    pieces: Sequence[int]  # the first has no size, and stands for the block's place
    numbered: bool  # the pieces keep the lines of a text, so that these can be counted
    splittable: bool  # it is nothing but text

    def line_of(self, index: int) -> int:
        """The line on which the piece at this index lies, counted from 1."""
        return max(1, sum([piece < CONTINUES_LINE for piece in self.pieces[1 : index + 1]]))

    def line_start(self, index: int) -> int:
        """The index of the first piece on that line."""
        index = min(index, len(self.pieces) - 1)
        while self.pieces[index] >= CONTINUES_LINE:
            index -= 1
        return index


class SystemLines(Struct, gc=False):
    passages: list[Passage]  # of the first blocks
    pieces: bytes  # of all those, packed
    gist: bytes  # what tells its application: the same, unless the prompt is short
    gist_size: int
    samples: list[int]  # pieces of the gist that a similar prompt is likely to choose too
