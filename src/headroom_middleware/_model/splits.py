"""What `split_text` remembers: digests and offsets, never text. Their JSON form is the Redis format."""

from typing import Literal

from msgspec import Struct


class Cuts(Struct, gc=False):
    """Where one text is cut, in bytes of UTF-8. Often nowhere."""

    sent_at: float
    offsets: tuple[int, ...]


class Fork(Struct, gc=False, array_like=True):
    """A line end at which a block has ended, so that the provider may hold the text up to it."""

    mark: bytes
    offsets: tuple[int, ...]  # every cut up to this one: a text reads that entry only with the very same blocks
    basis: Literal["observed", "guessed", "end"]


class Stretch(Struct, gc=False):
    """How the texts with one beginning went on, for the next few thousand bytes."""

    sent_at: float
    marks: bytes  # for each line end, a short digest of all that leads up to it; the latest first
    forks: list[Fork]


class Parting(Struct, gc=False, array_like=True):
    """A place where two texts parted, described so that it can be looked for in another."""

    mark: bytes
    line_before: bytes  # a short digest of the last shared line that is not blank
    label_after: bytes | None  # likewise of how the next such line opens, if with a label such as "Question:"
    lines_after: int


class Partings(Struct, gc=False):
    """Where the texts in one place of an application's requests have parted."""

    sent_at: float
    latest: list[Parting]
    guesses_left: int


SplitRecord = Cuts | Stretch | Partings
