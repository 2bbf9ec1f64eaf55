"""Name the first difference between two requests of a conversation, from digests alone."""

from collections.abc import Sequence
from typing import NamedTuple

from .._model.chain import Chain
from .._model.prompt import MARK_BYTES
from .._model.records import Branch
from .._model.result import Drift

_ORDER = ("model", "tools", "system", "parameters", "messages")


class Difference(NamedTuple):
    subsystem: str
    path: str
    cause: str
    previous: bytes
    new: bytes
    place: int = 0  # how far into the subsystem
    absorbed: bool = False
    line: int | None = None
    byte_offset: int | None = None
    volatile_kind: str | None = None

    @property
    def depth(self) -> tuple[bool, int, int]:
        """The later the difference, the nearer the two requests."""
        return self.absorbed, _ORDER.index(self.subsystem), self.place

    def as_drift(self, age: float) -> Drift:
        previous, new = self.previous.hex()[:16], self.new.hex()[:16]
        place = self.line, self.byte_offset, self.volatile_kind
        return Drift(self.subsystem, self.path, self.cause, self.absorbed, previous, new, max(age, 0.0), *place)


def first_difference(old: Branch, new: Branch, chain: Chain, *, last_message: bool = False) -> Difference | None:
    """`chain` is the new request's. The old one's last message counts only on request: clients often redo it."""
    if old.model != new.model:
        return Difference("model", "model", "model_switch", old.model, new.model)
    # Forcing a lone tool stops us sorting its properties. Then it is the parameter that the client changed.
    forced = old.tools_sent == new.tools_sent and old.parameters.get("tool_choice") != new.parameters.get("tool_choice")
    if old.tools_forwarded != new.tools_forwarded and not forced:
        return _in_tools(old, new)
    # The server holds the system messages of a history that it keeps.
    if old.system != new.system and (old.system_field != new.system_field or not chain.prompt.call.server_history):
        return _in_system(old, new, chain)
    if old.parameters != new.parameters:
        names = sorted(old.parameters.keys() | new.parameters.keys())
        name = next(name for name in names if old.parameters.get(name) != new.parameters.get(name))
        was, now = (branch.parameters.get(name, bytes(MARK_BYTES)) for branch in (old, new))
        return Difference("parameters", name, "parameter_changed", was, now)
    if difference := _in_messages(old, new, chain, last_message):
        return difference
    if old.tools_sent != new.tools_sent:
        return _in_tools(old, new)._replace(absorbed=True)
    return None


def _in_tools(old: Branch, new: Branch) -> Difference:
    old_names, new_names = ({name for name, _, _ in branch.tools} for branch in (old, new))
    old_contents, new_contents = ({content for _, content, _ in branch.tools} for branch in (old, new))
    candidates = (
        ("tool_added", [at for name, _, at in new.tools if name not in old_names]),
        ("tool_removed", [at for name, _, at in old.tools if name not in new_names]),
        # Built-in tools have no name, so only their number tells an added one from an edited one.
        (
            "tool_added",
            [at for _, mark, at in new.tools if mark not in old_contents and len(new.tools) > len(old.tools)],
        ),
        ("tool_edited", [at for _, mark, at in new.tools if mark not in old_contents]),
        ("tool_removed", [at for _, mark, at in old.tools if mark not in new_contents]),
        ("tools_reordered", [now[2] for was, now in zip(old.tools, new.tools, strict=False) if was[1] != now[1]]),
    )
    cause, places = next((pair for pair in candidates if pair[1]), ("schema_reordered", []))
    ours = old.tools_sent == new.tools_sent  # only one of the two was sorted
    previous, current = ((each.tools_forwarded if ours else each.tools_sent) or bytes(8) for each in (old, new))
    return Difference("tools", f"tools[{places[0]}]" if places else "tools", cause, previous, current)


def _in_system(old: Branch, new: Branch, chain: Chain) -> Difference:
    blocks = chain.prompt.system.blocks
    index = common_length(*([digest for digest, _ in branch.system_blocks] for branch in (old, new)))
    if index >= len(blocks):
        field = chain.api.system_field or chain.api.history_field
        return Difference("system", f"{field}[{index}]", "system_edited", old.system, new.system, index)
    block = blocks[index]
    old_lines = old.system_blocks[index][1] if index < len(old.system_blocks) else b""
    line = min(common_length(old_lines, block.line_marks) // MARK_BYTES, len(block.line_offsets) - 1)
    start, end = [*block.line_offsets[line : line + 2], block.block.size][:2]
    volatile = next((found.kind for found in block.findings if start <= found.byte_offset < end), None)
    return Difference(
        "system", block.path, "system_edited", old.system, new.system, index, False, line + 1, start, volatile
    )


def _in_messages(old: Branch, new: Branch, chain: Chain, last_message: bool) -> Difference | None:
    history = chain.prompt.history
    count, expected = (old.messages, old.whole) if last_message else (old.messages - 1, old.settled)
    if chain.prompt.call.server_history or count <= 0 or (new.messages >= count and history.digest(count) == expected):
        return None
    index = common_length(old.message_marks, new.message_marks) // MARK_BYTES
    if index == new.messages and not last_message:
        return None  # an earlier turn, sent again
    # If what now stands here stood later before, the messages between were cut.
    moved = new.message_marks[index * MARK_BYTES : (index + 1) * MARK_BYTES]
    later = range((index + 1) * MARK_BYTES, len(old.message_marks), MARK_BYTES)
    trimmed = not moved or any(old.message_marks.startswith(moved, at) for at in later)
    path = f"{chain.api.history_field}[{history.leading + index}]"
    return Difference("messages", path, "history_trimmed" if trimmed else "history_edited", old.whole, new.whole, index)


def common_length(old: Sequence[object], new: Sequence[object]) -> int:
    pairs = enumerate(zip(old, new, strict=False))
    return next((index for index, (was, now) in pairs if was != now), min(len(old), len(new)))
