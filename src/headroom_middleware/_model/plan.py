"""What is done to a request, and what that leaves in the provider's cache."""

from msgspec import Struct

from .habits import Evidence, Habit
from .records import Link, Visit


class Wish(Struct, gc=False):
    """A position that should be marked."""

    position: int
    reason: str
    chance: float | None = None  # that its prefix comes back, where that is the reason


class Cut(Struct, gc=False):
    """The end of a part of the prompt that may have a future of its own."""

    position: int
    size: int  # of the prompt up to here
    visit: Visit
    evidence: Evidence
    habit: Habit | None  # None where the provider holds the prefix already


class Outlook(Struct, frozen=True):
    """What placement has learned that bears on one request."""

    cuts: list[Cut]


class Plan(Struct, frozen=True):
    chooser: str  # whose choice the markers were
    lifetimes: dict[int, int]  # by position, of every entry that the request asks for, whoever chose it
    edits: tuple[str, ...] = ()
    markers: dict[int, Wish] = {}  # ours, by position
    block_markers: dict[int, int] = {}  # the lifetimes of those of them that are written on blocks
    fields: dict[str, bytes] = {}  # what we add at the top level, as JSON
    declined: list[Cut] = []  # the cuts past our last marker


class Return(Struct, gc=False):
    """A prefix that has come back."""

    position: int
    link: Link  # as its last use left it
    visit: Visit


class Written(Struct, frozen=True):
    links: dict[int, Link]  # by position, as the request leaves them
    returns: list[Return]
