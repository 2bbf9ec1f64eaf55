"""Whether a request continues its conversation, and if not, where it first departs."""

from collections.abc import Iterator

from .._memory.tables import Memory
from .._model.chain import Chain
from .._model.prompt import SHORT_DIGEST_BYTES
from .._model.records import CONVERSATION, Branch, Conversation, Writes
from .._model.result import Drift
from .difference import Difference, first_difference

IMAGES = "images"  # whether there are any acts on Claude's cache as a parameter does
MAX_BRANCHES = 4
_RECENT_TURNS = 6  # how many turns another worker may have served before we lose the thread

# What a branch keeps in order to name a change. Past these a change is still seen, but placed at the limit.
_MAX_MESSAGES = 1024
_MAX_TOOLS = 512


class DriftWatch:
    """One request's place in its conversation."""

    def __init__(self, chain: Chain, memory: Memory, caller: bytes, session: bytes | None, now: float) -> None:
        self.status = "first_seen"
        self.drift: Drift | None = None
        self.previous: Branch | None = None
        self._previous_key = b""
        self.branch = branch_of(chain, now)
        self._chain, self._memory, self._caller, self._named = chain, memory, caller, session is not None
        # A conversation without a name is kept under its messages, where its next turn will look.
        name = session or self.branch.whole
        self._key = name and caller + name

    def keys(self) -> list[bytes]:
        return [CONVERSATION + key for key in {self._key, *(key for key, _ in self._places())}] if self._key else []

    def _places(self) -> Iterator[tuple[bytes, int]]:
        """Where an earlier request of this conversation would be kept, and the position at which it ended."""
        if self._named:
            yield self._key, -1
        else:
            history = self._chain.prompt.history
            for end in history.turn_ends[: -_RECENT_TURNS - 1 : -1]:
                yield self._caller + history.blocks[end].digest, self._chain.head + end

    def _branches(self, key: bytes) -> list[Branch]:
        conversation = self._memory.conversations.get(key)
        return conversation.branches if conversation else []

    def recall(self) -> None:
        if not self._key:
            return
        chain, end = self._chain, -1
        changed: list[tuple[Difference, Branch]] = []
        for key, end in self._places():
            branches = self._branches(key)
            for branch in branches:
                difference = first_difference(branch, self.branch, chain)
                if difference is None:
                    self.status, self.previous, self._previous_key = "stable", branch, key
                    return
                changed.append((difference, branch))
            # Many users open with the same words, and so crowd each other out. The prefix's own record remains.
            crowded = len(branches) == MAX_BRANCHES and end >= 0 and not any(each.absorbed for each, _ in changed)
            if crowded and self._memory.links.get(chain.link(end)):
                self.status = "stable"
                return
        if end >= 0 and any(
            first_difference(branch, self.branch, chain) is None for branch in self._branches(self._key)
        ):
            self.status = "stable"  # a retry
        elif changed:
            difference, self.previous = max(changed, key=lambda pair: (pair[0].depth, pair[1].sent_at))
            self.status, self.drift = "drifted", difference.as_drift(self.branch.sent_at - self.previous.sent_at)

    def commit(self, writes: Writes) -> bool:
        """Return whether the conversation counts as busy. Only its latest record does."""
        if not self._key:
            return False
        busy = self.status != "first_seen" and (
            self._memory.conversations.demote(self._previous_key or self._key)
            or self._memory.may_promote(self._caller, self.branch.sent_at)
        )
        branches = [self.branch]
        for branch in self._branches(self._key):
            superseded = branch.messages <= self.branch.messages and not first_difference(
                branch, self.branch, self._chain
            )
            if not superseded and len(branches) < MAX_BRANCHES:
                branches.append(branch)
        conversation = writes.records[CONVERSATION + self._key] = Conversation(branches)
        self._memory.conversations.put(self._key, conversation, busy)
        return busy


def branch_of(chain: Chain, now: float) -> Branch:
    prompt = chain.prompt
    tools = prompt.tools if chain.system_start else None
    history = prompt.history
    count = 0 if prompt.call.server_history else len(history.messages) - history.leading
    parameters = prompt.call.parameters
    if history.first_image is not None and chain.rules.style == "markers":
        parameters = {**parameters, IMAGES: b"\xff" * SHORT_DIGEST_BYTES}
    return Branch(
        now,
        prompt.call.model.digest,
        parameters,
        tools.sent.digest if tools else b"",
        chain.tools.digest if tools and chain.tools else b"",
        tools.digests[:_MAX_TOOLS] if tools else [],
        prompt.system.digest,
        prompt.system.field_digest,
        prompt.system.block_digests,
        count,
        history.message_digests[: min(count, _MAX_MESSAGES) * SHORT_DIGEST_BYTES],
        history.digest(count - 1),
        history.digest(count),
    )
