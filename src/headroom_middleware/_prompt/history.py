"""Read the message array. Most of it was read for the conversation's last request, so only the rest is parsed."""

from bisect import bisect_left, bisect_right
from hashlib import sha256
from operator import attrgetter

from .._apis.base import Api
from .blocks import IMAGE_SIZE, read_parts
from .memo import Memo, fingerprint
from .model import MARK_BYTES, OPENING_BYTES, Block, History, Json, Message, System
from .splice import Span, UnreadableError, elements, parse
from .system import add_system_message

_MEMO_BYTES = 22 * 2**20
_MEMO_PROBES = 8  # reaches back to a history a quarter as long; a shorter one would save little
_SHORTEST_KEPT = 512
_end = attrgetter("end")


class HistoryReader:
    def __init__(self) -> None:
        self._memo: Memo[History] = Memo(_MEMO_BYTES)

    def read(self, api: Api, data: bytes, span: Span, caller: bytes) -> History:
        origin = span[0]
        array = memoryview(data)[origin : span[1]]
        history = own_key = None
        # A history is kept under its bytes up to a round length, which its continuation has too.
        length = len(array)
        for _ in range(_MEMO_PROBES):
            if length <= _SHORTEST_KEPT:
                break
            shift = (length - 1).bit_length() - 3  # four round lengths to each doubling
            length = (length - 1) >> shift << shift
            key = api, caller, fingerprint(array[:length])
            own_key = own_key or key
            if known := self._memo.get(key):
                history = _common_part(known, length, array)
                break

        read_to = history.messages[-1].end if history else 0
        history = history or History(System())
        marks = [history.marks]
        for start, end in elements(data, span, origin + read_to if read_to else None):
            start, end = start - origin, end - origin
            marks.append(_add(api, history, parse(array[start:end]), start, end, fingerprint(array[read_to:end])))
            read_to = end
        history.marks = b"".join(marks)
        if not history.messages:
            raise UnreadableError("wrong_shape")
        if own_key:
            weight = 3000 + history.system.weight + 240 * (len(history.messages) + len(history.blocks))
            self._memo.put(own_key, history, weight)
        return history


def history_of_text(api: Api, text: str) -> History:
    """A bare string in place of the array. It is one user message, with nowhere to put a marker."""
    history = History(System())
    history.marks = _add(api, history, {"role": "user", "content": text}, 0, 0, 0)
    history.blocks[0].carrier = None
    return history


def _common_part(known: History, same_bytes: int, array: memoryview) -> History | None:
    """A copy of `known`, cut back to the messages that `array` has too."""
    messages = known.messages
    count = bisect_right(messages, same_bytes, key=_end)
    checked = messages[count - 1].end if count else 0
    for message in messages[count:]:
        if fingerprint(array[checked : message.end]) != message.fingerprint:
            break
        count, checked = count + 1, message.end
    if count <= known.leading or (known.unmarkable_calls and count < len(messages)):  # those are not kept by message
        return None
    last = messages[count - 1]
    return History(
        known.system,
        known.leading,
        messages[:count],
        known.blocks[: last.blocks_end],
        known.marks[: (count - known.leading) * MARK_BYTES],
        known.turn_ends[: bisect_left(known.turn_ends, last.blocks_end - 1)],
        known.markers[: bisect_left(known.markers, (last.blocks_end,))],
        set(known.unmarkable_calls),
        known.opening[: last.opening_end],
        known.first_image if (known.first_image or 0) < count else None,
    )


def _add(api: Api, history: History, message: Json, start: int, end: int, as_sent: int) -> bytes:
    """Append one message, and return its mark."""
    if type(message) is not dict:
        raise UnreadableError("wrong_shape")
    messages, blocks = history.messages, history.blocks
    role, position = api.role(message), len(messages)
    if blocks:
        before, size = blocks[-1].digest, blocks[-1].size
        if role == "assistant" and messages[-1].role != role:
            history.turn_ends.append(len(blocks) - 1)
    elif role in api.system_roles:
        add_system_message(api, history.system, message, f"{api.history_field}[{position}].content", position)
        history.leading += 1
        messages.append(Message(start, end, as_sent, role, 0, 0, False))
        return b""
    else:
        before, size = b"", 0
    header, parts, plain = read_parts(api, message, role, history.unmarkable_calls)
    own, opening = sha256(header), history.opening
    size += len(header)
    for part, form, images, carrier, markers, _ in parts:
        own.update(form)
        mark = own.digest()
        size += images * IMAGE_SIZE or len(form)
        if images and history.first_image is None:
            history.first_image = position
        if markers:
            history.markers += [(len(blocks), ttl) for ttl in markers]
        blocks.append(Block(sha256(before + mark).digest()[:12], size, position, part, carrier))
        if len(opening) < OPENING_BYTES:
            opening = history.opening = (opening + header + form[:OPENING_BYTES])[:OPENING_BYTES]
    messages.append(Message(start, end, as_sent, role, len(blocks), len(opening), plain))
    return mark[:MARK_BYTES]
