"""The common prompt model: tools, system blocks and history, in the provider's prefix order."""

from enum import Enum, auto
from typing import Any

from msgspec import Struct

from .._models import CacheRules, Model
from .._result import Finding
from .splice import Span

Json = dict[str, Any]

MARK_BYTES = 4  # a short digest, enough to tell one line, tool or message from its neighbours
OPENING_BYTES = 2048
SHORT_TTL = 300
LONG_TTL = 3600


class Carrier(Enum):
    """How a block takes a marker."""

    BLOCK = auto()
    STRING = auto()  # once respelled as a text block
    MESSAGE = auto()  # on the message around it


class Block(Struct, gc=False):
    """One block of a message. In the history, `digest` and `size` cover all the history up to here."""

    digest: bytes
    size: int
    message: int | None  # None in the top-level system field
    part: int | None  # None where the content is a string
    carrier: Carrier | None


class SystemBlock(Struct, gc=False):
    block: Block
    path: str
    line_marks: bytes
    line_offsets: list[int]
    findings: list[Finding]


class System(Struct, gc=False):
    blocks: list[SystemBlock]
    markers: list[tuple[int, int]]  # the client's, as (block, lifetime)
    opening: bytes  # the first bytes of the canonical form

    @property
    def weight(self) -> int:
        """Roughly the memory that this holds."""
        return len(self.opening) + sum(
            600 + 48 * len(each.line_offsets) + sum(200 + len(found.text) for found in each.findings)
            for each in self.blocks
        )


class Message(Struct, gc=False):
    start: int  # offsets from the start of the array
    end: int
    fingerprint: int  # of the bytes as sent, from the end of the message before
    role: str
    blocks_end: int  # how many history blocks there are up to and including this message
    opening_end: int


class History(Struct, gc=False):
    """The message array. Its leading system messages are in `system`, and have no place in `blocks`."""

    system: System
    leading: int
    messages: list[Message]
    blocks: list[Block]
    marks: bytes  # one for each message after the leading ones
    turn_ends: list[int]  # the blocks after which the model answered: each was once the end of a request
    markers: list[tuple[int, int]]
    unmarkable_calls: set[str]
    opening: bytes

    def digest(self, count: int) -> bytes:
        """Of the first `count` messages after the leading ones."""
        return self.blocks[self.messages[self.leading + count - 1].blocks_end - 1].digest if count > 0 else b""


class ToolLayout(Struct, gc=False):
    """A tool list in one order."""

    digest: bytes
    opening: bytes
    anchor: Span | None  # the last tool that can carry a marker


class Toolbox(Struct, gc=False):
    sent: ToolLayout
    stable: ToolLayout
    stable_bytes: bytes | None  # None when there is nothing to change
    edits: tuple[str, ...]
    left_alone: str | None  # why, when we may not sort
    marks: list[tuple[bytes, bytes, int]]  # of each tool in the prefix, as sent: name, content, index
    size: int
    markers: list[int]


class Prompt(Struct):
    body: bytes
    parsed: bytes  # `body`, unless that needed its lone surrogates masked
    spans: dict[str, Span]
    fields: Json  # every top-level value but the tools, the system prompt and the history
    requested_model: str
    model: Model
    provider: str
    rules: CacheRules
    tools: Toolbox | None
    system: System
    history: History
    parameters: dict[str, bytes]  # digests of the settings that are part of the prefix
    server_history: bool
