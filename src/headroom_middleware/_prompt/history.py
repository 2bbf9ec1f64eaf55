"""Read the message array. Most of it was read for the conversation's last request, so only the rest is parsed."""

import secrets
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from hashlib import sha256
from itertools import islice
from operator import attrgetter

from xxhash import xxh3_64_intdigest, xxh3_128_intdigest

from .._apis.base import Api
from .blocks import read_parts
from .memo import Memo
from .model import MARK_BYTES, OPENING_BYTES, Block, History, Json, Message
from .splice import Span, UnreadableError, elements, expect, parse
from .system import add_system_message, empty_system

_MEMO_BYTES = 24 * 2**20
_MEMO_PROBES = 8  # reaches back to a history a quarter as long; a shorter one would save little
_SEED = secrets.randbits(64)


class HistoryReader:
    def __init__(self) -> None:
        self._memo: Memo[History] = Memo(_MEMO_BYTES)

    def read(self, api: Api, data: bytes, span: Span, caller: bytes) -> History:
        origin = span[0]
        array = memoryview(data)[origin : span[1]]
        history = own_key = None
        for length in islice(_round_lengths(len(array) - 1), _MEMO_PROBES):
            # By caller too, so that a forged collision hurts only its author.
            key = api, caller, xxh3_128_intdigest(array[:length], _SEED)
            own_key = own_key or key
            if known := self._memo.get(key):
                history = _common_part(known, length, array)
                break

        read_to = history.messages[-1].end if history else 0
        history = history or _empty_history()
        marks = [history.marks]
        for start, end in elements(data, span, origin + read_to if read_to else None):
            start, end = start - origin, end - origin
            fingerprint = xxh3_64_intdigest(array[read_to:end], _SEED)
            marks.append(_add(api, history, expect(parse(array[start:end]), dict), start, end, fingerprint))
            read_to = end
        history.marks = b"".join(marks)
        if not history.messages:
            raise UnreadableError("wrong_shape")
        if own_key:
            weight = 1500 + len(history.opening) + history.system.weight
            self._memo.put(own_key, history, weight + 220 * (len(history.messages) + len(history.blocks)))
        return history


def history_of_text(api: Api, text: str) -> History:
    """A bare string in place of the array. It is one user message, with nowhere to put a marker."""
    history = _empty_history()
    history.marks = _add(api, history, {"role": "user", "content": text}, 0, 0, 0)
    history.blocks[0].carrier = None
    return history


def _empty_history() -> History:
    return History(empty_system(), 0, [], [], b"", [], [], set(), b"")


def _round_lengths(length: int) -> Iterator[int]:
    """Four to each doubling, longest first, so that a history and its continuation have one in common."""
    while length >= 512:
        shift = length.bit_length() - 3
        length = length >> shift << shift
        yield length
        length -= 1


def _common_part(known: History, same_bytes: int, array: memoryview) -> History | None:
    """A copy of `known`, cut back to the messages that `array` has too."""
    messages = known.messages
    count = bisect_right(messages, same_bytes, key=attrgetter("end"))
    checked = messages[count - 1].end if count else 0
    for message in messages[count:]:
        if xxh3_64_intdigest(array[checked : message.end], _SEED) != message.fingerprint:
            break
        count, checked = count + 1, message.end
    if count <= known.leading:
        return None
    last = messages[count - 1]
    return History(
        known.system,
        known.leading,
        messages[:count],
        known.blocks[: last.blocks_end],
        known.marks[: (count - known.leading) * MARK_BYTES],
        known.turn_ends[: bisect_left(known.turn_ends, last.blocks_end - 1)],
        [marker for marker in known.markers if marker[0] < last.blocks_end],
        set(known.unmarkable_calls),
        known.opening[: last.opening_end],
    )


def _add(api: Api, history: History, message: Json, start: int, end: int, fingerprint: int) -> bytes:
    """Append one message, and return its mark."""
    messages, blocks = history.messages, history.blocks
    role, position = api.role(message), len(messages)
    mark = b""
    if not blocks and role in api.system_roles:
        add_system_message(api, history.system, message, f"{api.history_field}[{position}].content", position)
        history.leading += 1
    else:
        before, size = (blocks[-1].digest, blocks[-1].size) if blocks else (b"", 0)
        if role == "assistant" and blocks and messages[-1].role != "assistant":
            history.turn_ends.append(len(blocks) - 1)
        header, parts = read_parts(api, message, role, history.unmarkable_calls)
        own = sha256(header)
        size += len(header)
        for part, form, form_size, carrier, markers, _ in parts:
            own.update(form)
            mark = own.digest()
            size += form_size
            if markers:
                history.markers += [(len(blocks), ttl) for ttl in markers]
            blocks.append(Block(sha256(before + mark).digest()[:12], size, position, part, carrier))
            if len(history.opening) < OPENING_BYTES:
                history.opening = (history.opening + header + form[:OPENING_BYTES])[:OPENING_BYTES]
    messages.append(Message(start, end, fingerprint, role, len(blocks), len(history.opening)))
    return mark[:MARK_BYTES]
