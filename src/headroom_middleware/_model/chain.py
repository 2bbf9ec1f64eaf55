"""A prompt as it is forwarded: its blocks in one row, each with a link that names the whole prefix up to it."""

from bisect import bisect_left
from hashlib import sha256

from .api import Api
from .prompt import Block, ClientMarker, Head, Prompt, ToolLayout

_HEAD_ENDS = 4  # from each end of the head
_LINK_BYTES = 12


class Chain:
    """Positions count the tools as one block, then the system blocks (together the head), then the history."""

    __slots__ = (
        "_head",
        "api",
        "blocks",
        "head",
        "head_ends",
        "history_salt",
        "prompt",
        "rules",
        "shape",
        "system_start",
        "tail",
        "tools",
    )

    def __init__(self, api: Api, prompt: Prompt, account: str, tools: ToolLayout | None) -> None:
        self.api, self.prompt, self.tools, self.rules = api, prompt, tools, prompt.call.rules
        head, made_for = prompt.system.last_head, (account, prompt.call.salts, tools and (tools.digest, not tools.slot))
        if head is None or head.made_for != made_for:
            head = prompt.system.last_head = _link_head(made_for, prompt, account, tools)
        self._head, self.head_ends, self.system_start, self.shape = head, head.ends, head.system_start, head.shape
        self.head, self.history_salt = len(head.blocks), head.history_salt
        self.blocks = head.blocks + prompt.history.blocks

        # What follows the latest user message, such as a prefill, is not sent again.
        self.tail = len(self.blocks) - 1
        for message in reversed(prompt.history.messages):
            if message.role in ("user", "tool"):
                self.tail = self.head + message.blocks_end - 1
                break

    def link(self, position: int) -> bytes:
        if position < self.head:
            return self._head.links[position]
        return self.history_salt + self.blocks[position].digest

    def size_through(self, position: int) -> int:
        """Canonical bytes up to and including this position."""
        if position < self.head:
            return self._head.sizes[position + 1]
        return self._head.sizes[-1] + self.blocks[position].size

    def size_before(self, position: int) -> int:
        """Canonical bytes of the first `position` blocks."""
        return self.size_through(position - 1) if position else 0

    def path(self, position: int) -> str:
        if position < self.system_start:
            return "tools"
        if position < self.head:
            return self.prompt.system.blocks[position - self.system_start].path
        block = self.blocks[position]
        message = f"{self.api.history_field}[{block.message}]"
        return message if block.part is None else f"{message}.content[{block.part}]"

    def turn_ends(self, most: int) -> list[int]:
        """The latest positions after which the model answered."""
        return [self.head + index for index in self.prompt.history.turn_ends[-most:]]

    def turns_from(self, position: int, most: int) -> int:
        """How often the model answered after the first `position` blocks had been sent."""
        ends = self.prompt.history.turn_ends
        return min(most, len(ends) - bisect_left(ends, position - 1 - self.head))

    def ends_message(self, position: int) -> bool:
        return position + 1 == len(self.blocks) or self.blocks[position].message != self.blocks[position + 1].message

    def client_markers(self) -> list[ClientMarker]:
        """The client's markers, each with how many of the chain's blocks it covers."""
        prompt, found = self.prompt, []
        if prompt.tools and prompt.tools.markers:
            found += [ClientMarker(1, lifetime) for lifetime in prompt.tools.markers]
        if prompt.system.markers:
            found += [ClientMarker(self.system_start + each.covers, each.lifetime) for each in prompt.system.markers]
        if prompt.history.markers:
            found += [ClientMarker(self.head + each.covers, each.lifetime) for each in prompt.history.markers]
        if (top_level := prompt.call.fields.get("cache_control")) is not None:
            found.append(ClientMarker(len(self.blocks), self.api.marker_ttl(top_level)))
        return found


def _link_head(made_for: object, prompt: Prompt, account: str, tools: ToolLayout | None) -> Head:
    tools_salt, system_salt, history_salt = prompt.call.salts
    link = root = sha256(account.encode(errors="replace") + b"\0" + tools_salt).digest()[:_LINK_BYTES]
    blocks = []
    if tools and prompt.tools and prompt.tools.size:
        blocks.append(Block(tools.digest, prompt.tools.size, None, None, "block" if tools.slot else None))
    system_start = len(blocks)
    blocks += [each.block for each in prompt.system.blocks]
    links, sizes = [], [0]
    for at, block in enumerate(blocks):
        link = sha256(link + (b"" if at < system_start else system_salt) + block.digest).digest()[:_LINK_BYTES]
        links.append(link)
        sizes.append(sizes[-1] + block.size)
    ends = {at: link for at, link in enumerate(links) if not _HEAD_ENDS <= at < len(links) - _HEAD_ENDS}
    salt = sha256(link + system_salt + history_salt).digest()[:_LINK_BYTES]
    shape = sha256(b"%b %d %d" % (root, len(prompt.tools.digests) if prompt.tools else 0, len(blocks))).digest()
    return Head(made_for, shape[:_LINK_BYTES], blocks, links, sizes, ends, system_start, salt)
