"""Read the message array. Most of it was read for the conversation's last request, so only the rest is parsed."""

from bisect import bisect_left, bisect_right
from hashlib import sha256
from operator import attrgetter

from .._model.api import Api
from .._model.json import Json, Span, UnreadableError
from .._model.prompt import OPENING_BYTES, SHORT_DIGEST_BYTES, Block, ClientMarker, History, Message, System
from .blocks import IMAGE_SIZE, read_parts
from .memo import Memo
from .splice import SEED, fingerprint, objects, parse_object
from .system import add_system_message

_MEMO_BYTES = 22 * 2**20
_MEMO_PROBES = 8  # reaches back to a history a quarter as long; a shorter one would save little
_SHORTEST_KEPT = 512
_end, _covers = attrgetter("end"), attrgetter("covers")


class HistoryReader:
    def __init__(self) -> None:
        self._memo: Memo[History] = Memo(_MEMO_BYTES, _weight)

    def read(self, api: Api, data: bytes, span: Span, caller: bytes) -> History:
        origin = span[0]
        array = memoryview(data)[origin : span[1]]
        # A history is kept under its bytes up to a round length, which its continuation has too.
        length = keyed = _round_down(len(array))
        own_key = key = api, caller, fingerprint(array[:length], SEED)
        probes = 1
        while (known := self._memo.get(key)) is None and probes < _MEMO_PROBES and length > _SHORTEST_KEPT:
            length, probes = _round_down(length), probes + 1
            key = api, caller, fingerprint(array[:length], SEED)
        history = (known and _common_part(known, length, array)) or History(System())

        messages, marks = history.messages, [history.message_digests]
        read_to = messages[-1].end if messages else 0
        for start, end, raw in objects(data, span, origin + read_to if read_to else None):
            end -= origin
            as_sent = fingerprint(array[read_to:end], SEED) if end > keyed else None
            marks.append(_add(api, history, parse_object(raw), start - origin, end, as_sent))
            read_to = end
        history.message_digests = b"".join(marks)
        if not messages:
            raise UnreadableError("wrong_shape")
        if keyed >= _SHORTEST_KEPT:
            self._memo[own_key] = history
        return history


def history_of_text(api: Api, text: str) -> History:
    """A bare string in place of the array. It is one user message, with nowhere to put a marker."""
    history = History(System())
    history.message_digests = _add(api, history, {"role": "user", "content": text}, 0, 0, None)
    history.blocks[0].carrier = None
    return history


def _weight(history: History) -> int:
    return 3000 + history.system.weight + 220 * (len(history.messages) + len(history.blocks))


def _round_down(length: int) -> int:
    """The round length before this one. There are four to each doubling."""
    shift = max((length - 1).bit_length() - 3, 0)
    return (length - 1) >> shift << shift


def _common_part(known: History, same_bytes: int, array: memoryview) -> History | None:
    """A copy of `known`, cut back to the messages that `array` has too."""
    messages = known.messages
    count = bisect_right(messages, same_bytes, key=_end)
    checked = messages[count - 1].end if count else 0
    for message in messages[count:]:
        if fingerprint(array[checked : message.end], SEED) != message.fingerprint:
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
        known.message_digests[: (count - known.leading) * SHORT_DIGEST_BYTES],
        known.turn_ends[: bisect_left(known.turn_ends, last.blocks_end - 1)],
        known.markers[: bisect_right(known.markers, last.blocks_end, key=_covers)],
        set(known.unmarkable_calls),
        known.opening[: last.opening_end],
        known.first_image if (known.first_image or 0) < count else None,
    )


def _add(api: Api, history: History, message: Json, start: int, end: int, as_sent: int | None) -> bytes:
    """Append one message, and return its mark."""
    messages, blocks = history.messages, history.blocks
    role, position = api.role(message), len(messages)
    if blocks:
        digest, size = blocks[-1].digest, blocks[-1].size
        if role == "assistant" and messages[-1].role != role:
            history.turn_ends.append(len(blocks) - 1)
    elif role in api.system_roles:
        add_system_message(api, history.system, message, f"{api.history_field}[{position}].content", position)
        history.leading += 1
        messages.append(Message(start, end, as_sent, role, b"", 0, 0, False))
        return b""
    else:
        digest, size = b"", 0
    header, parts, plain = read_parts(api, message, role, history.unmarkable_calls)
    own, opening = sha256(header), history.opening
    size += len(header)
    for part, tag, form, images, carrier, markers, _ in parts:
        own.update(tag)
        own.update(form)
        mark = own.digest()
        digest = sha256(digest + mark).digest()[:12]
        if images:
            size += images * IMAGE_SIZE
            history.first_image = position if history.first_image is None else history.first_image
        else:
            size += len(form) + 1
        if markers:
            history.markers += [ClientMarker(len(blocks) + 1, ttl) for ttl in markers]
        blocks.append(Block(digest, size, position, part, carrier))
        if len(opening) < OPENING_BYTES:
            opening = history.opening = (opening + header + tag + form[:OPENING_BYTES])[:OPENING_BYTES]
    messages.append(Message(start, end, as_sent, role, digest, len(blocks), len(opening), plain))
    return mark[:SHORT_DIGEST_BYTES]
