"""A prompt as it is forwarded: its blocks in one row, each with a link that names the whole prefix up to it."""

from hashlib import sha256

from .._apis.base import Api
from .model import Block, Carrier, Prompt, ToolLayout


class Chain:
    """Positions count the tools as one block, then the system blocks (together the head), then the history."""

    __slots__ = (
        "_head_links",
        "_head_sizes",
        "_history_salt",
        "api",
        "blocks",
        "head",
        "prompt",
        "root",
        "system_start",
        "tail",
        "tools",
    )

    def __init__(self, api: Api, prompt: Prompt, account: str, tools: ToolLayout | None) -> None:
        self.api, self.prompt, self.tools = api, prompt, tools
        salts = {"tools": b"", "system": b"", "messages": b""}
        for name, mark in prompt.parameters.items():
            salts[api.parameters[name]] += name.encode() + mark
        if prompt.server_history:  # the same words mean something else after another history
            salts["messages"] += repr(
                [prompt.fields.get(key) for key in ("previous_response_id", "conversation")]
            ).encode()
        scope = f"{account}\0{prompt.provider}\0{api.name}\0{prompt.model.name}\0".encode(errors="replace")
        link = self.root = sha256(scope + salts["tools"]).digest()[:12]

        self.blocks: list[Block] = []
        self._head_links: list[bytes] = []
        self._head_sizes: list[int] = []
        size = 0
        if tools and prompt.tools and prompt.tools.size:
            link, size = sha256(link + tools.digest).digest()[:12], prompt.tools.size
            self._add_head(Block(tools.digest, size, None, None, Carrier.BLOCK if tools.anchor else None), link, size)
        self.system_start = len(self.blocks)
        for each in prompt.system.blocks:
            link, size = sha256(link + salts["system"] + each.block.digest).digest()[:12], size + each.block.size
            self._add_head(each.block, link, size)
        self.head = len(self.blocks)
        self._history_salt = sha256(link + salts["system"] + salts["messages"]).digest()[:12]
        self.blocks += prompt.history.blocks

        # What follows the latest user message, such as a prefill, is not sent again.
        asked = next((m for m in reversed(prompt.history.messages) if m.role in ("user", "tool")), None)
        self.tail = (self.head + asked.blocks_end if asked else len(self.blocks)) - 1

    def _add_head(self, block: Block, link: bytes, size: int) -> None:
        self.blocks.append(block)
        self._head_links.append(link)
        self._head_sizes.append(size)

    def link(self, position: int) -> bytes:
        return self._head_links[position] if position < self.head else self._history_salt + self.blocks[position].digest

    def size(self, position: int) -> int:
        """Canonical bytes up to and including this position; 0 for -1."""
        if position < self.head:
            return self._head_sizes[position] if position >= 0 else 0
        return (self._head_sizes[-1] if self.head else 0) + self.blocks[position].size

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

    def ends_message(self, position: int) -> bool:
        return position + 1 == len(self.blocks) or self.blocks[position].message != self.blocks[position + 1].message

    def client_markers(self) -> list[tuple[int, int]]:
        """Where the client put markers, as (position, lifetime)."""
        prompt = self.prompt
        found = [(0, ttl) for ttl in prompt.tools.markers] if prompt.tools else []
        found += [(self.system_start + index, ttl) for index, ttl in prompt.system.markers]
        found += [(self.head + index, ttl) for index, ttl in prompt.history.markers]
        if (automatic := prompt.fields.get("cache_control")) is not None:
            found.append((len(self.blocks) - 1, self.api.marker_ttl(automatic)))
        return found
