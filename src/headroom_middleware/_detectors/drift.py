"""Whether a request continues its conversation, and if not, where it first departs."""

from hashlib import sha256

from .._prompt.chain import Chain
from .._prompt.model import MARK_BYTES
from .._result import Drift
from .._stores.memory import Memory
from .._stores.records import CONVERSATION, LINK, Branch, Conversation, Link, Writes
from .difference import Difference, first_difference

MAX_BRANCHES = 4
_RECENT_TURNS = 6  # how many turns another worker may have served before we lose the thread

# What a branch keeps in order to name a change. Past these a change is still seen, but placed at the limit.
_MAX_MESSAGES = 1024
_MAX_TOOLS = 512
_MAX_SYSTEM_BLOCKS = 64
_MAX_LINE_BYTES = 4096 * MARK_BYTES


class DriftWatch:
    """One request's place in its conversation."""

    def __init__(self, chain: Chain, caller: bytes, session: bytes | None, now: float) -> None:
        self.status = "first_seen"
        self.drift: Drift | None = None
        self.previous: Branch | None = None
        self.branch = branch_of(chain, now)
        self._chain, self._named = chain, session is not None

        # A conversation without a name is kept under its messages, where its next turn will look.
        blocks = chain.prompt.history.blocks
        self._earlier_turns: list[tuple[bytes, int]] = []
        self._key: bytes | None = None
        if session is not None:
            self._key = CONVERSATION + caller + session
        elif blocks and not chain.prompt.server_history:
            self._key = CONVERSATION + caller + blocks[-1].digest
            ends = reversed(chain.turn_ends(_RECENT_TURNS))
            self._earlier_turns = [(CONVERSATION + caller + chain.blocks[end].digest, end) for end in ends]

    def keys(self) -> list[bytes]:
        return [self._key, *(key for key, _ in self._earlier_turns)] if self._key else []

    def recall(self, memory: Memory) -> None:
        if self._key is None:
            return
        own = _branches(memory, self._key)
        changed: list[tuple[Difference, Branch]] = []
        for key, end in self._earlier_turns or [(self._key, -1)] * self._named:
            branches = own if key == self._key else _branches(memory, key)
            for branch in branches:
                difference = first_difference(branch, self.branch, self._chain)
                if difference is None:
                    self.status, self.previous = "stable", branch
                    return
                changed.append((difference, branch))
            # Many users open with the same words, and so crowd each other out. The prefix's own record remains.
            crowded = len(branches) == MAX_BRANCHES and end >= 0 and not any(each.absorbed for each, _ in changed)
            if crowded and memory.get(LINK + self._chain.link(end), Link):
                self.status = "stable"
                return
        if self._earlier_turns and any(first_difference(branch, self.branch, self._chain) is None for branch in own):
            self.status = "stable"  # a retry
        elif changed:
            difference, self.previous = max(changed, key=lambda pair: (pair[0].depth, pair[1].seen))
            self.status, self.drift = "drifted", difference.as_drift(self.branch.seen - self.previous.seen)

    def commit(self, memory: Memory, writes: Writes) -> None:
        if self._key is None:
            return
        others = [branch for branch in _branches(memory, self._key) if not self._supersedes(branch)]
        conversation = Conversation([self.branch, *others][:MAX_BRANCHES])
        memory.put(self._key, conversation, writes, busy=self.status != "first_seen")

    def _supersedes(self, branch: Branch) -> bool:
        return branch.messages <= self.branch.messages and first_difference(branch, self.branch, self._chain) is None


def _branches(memory: Memory, key: bytes) -> list[Branch]:
    conversation = memory.get(key, Conversation)
    return conversation.branches if conversation else []


def branch_of(chain: Chain, now: float) -> Branch:
    prompt = chain.prompt
    tools = prompt.tools if chain.system_start else None
    history = prompt.history
    count = 0 if prompt.server_history else len(history.messages) - history.leading
    system_blocks, room = [], _MAX_LINE_BYTES
    for each in prompt.system.blocks[:_MAX_SYSTEM_BLOCKS]:
        system_blocks.append((each.block.digest[:8], each.line_marks[:room]))
        room = max(0, room - len(each.line_marks))
    return Branch(
        now,
        sha256(prompt.model.name.encode()).digest()[:8],
        prompt.parameters,
        tools.sent.digest[:8] if tools else b"",
        chain.tools.digest[:8] if tools and chain.tools else b"",
        tools.marks[:_MAX_TOOLS] if tools else [],
        sha256(b"".join([each.block.digest for each in prompt.system.blocks])).digest()[:8],
        system_blocks,
        count,
        history.marks[: min(count, _MAX_MESSAGES) * MARK_BYTES],
        history.digest(count - 1),
        history.digest(count),
    )
