"""Cut blocks into pieces and digest them. Where a text is cut depends on the text, so a change moves no distant cut."""

from array import array
from collections.abc import Sequence
from heapq import nsmallest

from xxhash import xxh3_64_intdigest as _digest

from .._model.api import Api
from .._model.json import Json
from .._model.lines import CONTINUES_LINE, DIGEST_MASK, SIZE_MASK, SIZE_SHIFT, Passage, SystemLines, pack, size_of
from .._model.prompt import TEXT, Part, Prompt
from .content import IMAGE_SIZE, read_content
from .memo import Memo
from .splice import parse, parse_object

# The limits of the work. What lies past them counts as never sent before.
MAX_PIECES = 4096  # of a system prompt, a tool list or a message; a text with more lines gets coarser pieces
MAX_BLOCKS = 256  # of a system prompt or a message
MAX_BYTES = 8 * 2**20  # likewise

_MEMO_BYTES = 4 * 2**20
_LONG_LINE = 512
_SHORT_TEXT = 1024
_GRAIN = 256  # the least size of a piece that ends at no line or sentence
_SENTENCE_ENDS = ((b". ", b". \n"), ("。".encode(), "。\n".encode()))
# Rarest first, in any script. Two readers who start a little apart find the same one, and agree from there on.
_ANCHORS = tuple(b"\nzqjxk\xbf\x8e\x99v7b\xb1yw0 ")
_DIGITS = b"0123456789"
_SAMPLES = 3


class LineReader:
    """Safe for several threads. It reads from the prompt's body, which must still be there."""

    def __init__(self) -> None:
        self._systems: Memo[SystemLines] = Memo(_MEMO_BYTES, _system_weight)
        self._messages: Memo[list[Passage]] = Memo(_MEMO_BYTES, _passages_weight)

    def system(self, api: Api, prompt: Prompt) -> SystemLines:
        key = prompt.system.digest
        lines = self._systems.get(key)
        if lines is None:
            lines = self._systems[key] = _read_system(api, prompt)
        return lines

    def message(self, api: Api, prompt: Prompt, position: int) -> list[Passage]:
        """A passage for each block of a message that is no leading one. Empty if it is past the limits."""
        messages = prompt.history.messages
        message = messages[position]
        blocks = message.blocks_end - (messages[position - 1].blocks_end if position else 0)
        if blocks > MAX_BLOCKS or message.end - message.start > MAX_BYTES:
            return []
        passages = self._messages.get(message.digest)
        if passages is None:
            passages = self._messages[message.digest] = _read_message(api, prompt, position)
        return passages


def tool_pieces(prompt: Prompt) -> list[int]:
    start, end = prompt.tools_span
    return _cut(_as_lines(prompt.parsed[start : min(end, start + MAX_BYTES)]), MAX_PIECES)[0]


def samples(pieces: Sequence[int], count: int) -> list[int]:
    """The indices of some pieces, drawn by their digests and weighted by size: like texts draw the same ones."""
    ranks = [((piece & DIGEST_MASK) + 1) / ((piece >> SIZE_SHIFT & SIZE_MASK) or 1e-9) for piece in pieces]
    return nsmallest(count, range(len(ranks)), key=ranks.__getitem__)


def _read_system(api: Api, prompt: Prompt) -> SystemLines:
    blocks = [each.block for each in prompt.system.blocks[:MAX_BLOCKS]]
    total = sum([each.block.size for each in prompt.system.blocks])
    if total > MAX_BYTES:
        blocks = []
    holders = {block.message for block in blocks}
    parts_of = {position: _system_parts(api, prompt, position) for position in holders}
    parts = [parts_of[block.message][block.part] for block in blocks]
    passages = [_passage(index, b"", part, _room(part, total)) for index, part in enumerate(parts)]

    gist = pieces = [piece for passage in passages for piece in passage.pieces]
    if total < _SHORT_TEXT:  # here one clock or counter could be most of the text
        text = b"\n".join([part.form for part in parts]).translate(None, _DIGITS)
        gist = _digests(_at_sentences(text).split(b"\n")) if text else []
    distinct = list(set(gist))
    drawn = [distinct[index] for index in samples(distinct, _SAMPLES)]
    packed = pack(pieces)
    return SystemLines(passages, packed, packed if gist is pieces else pack(gist), size_of(gist), drawn)


def _system_parts(api: Api, prompt: Prompt, position: int | None) -> dict[int | None, Part]:
    if position is None:
        value = parse(memoryview(prompt.parsed)[slice(*prompt.system_span)])
        message = {api.content_field: value.get(api.content_field) if api.system_holds_content else value}
    else:
        message = _parsed_message(api, prompt, position)
    return {part.index: part for part in read_content(api, message, "system", set()).parts}


def _read_message(api: Api, prompt: Prompt, position: int) -> list[Passage]:
    message = _parsed_message(api, prompt, position)
    role = api.role(message)
    content = read_content(api, message, role, set())
    rest = content.header[len(role.encode()) :]  # such as the calls of a message in Chat Completions
    total = len(rest) + sum([len(part.form) for part in content.parts])
    passages = []
    for index, part in enumerate(content.parts):
        passage = _passage(index, b"" if index else rest, part, _room(part, total))
        passage.splittable = passage.splittable and role == "user"
        passages.append(passage)
    return passages


def _parsed_message(api: Api, prompt: Prompt, position: int) -> Json:
    message, origin = prompt.history.messages[position], prompt.history_start
    if not message.end:  # a bare string stands in place of the array
        return {"role": "user", api.content_field: parse_object(prompt.parsed)[api.history_field]}
    parsed: Json = parse_object(memoryview(prompt.parsed)[origin + message.start : origin + message.end])
    return parsed


def _room(part: Part, total: int) -> int:
    return 1 + MAX_PIECES * len(part.form) // (total + 1)


def _passage(place: int, rest: bytes, part: Part, room: int) -> Passage:
    pieces, numbered = [place], False
    if rest:
        pieces += _cut(_as_lines(rest), MAX_PIECES)[0]
    if part.images:
        pieces.append(_digest(part.form) & DIGEST_MASK | min(part.images * IMAGE_SIZE, SIZE_MASK) << SIZE_SHIFT)
    elif part.form:
        own, numbered = _cut(part.form if part.tag == TEXT else _as_lines(part.form), room)
        pieces += own
    is_text = part.tag == TEXT
    splittable = is_text and part.carrier in ("block", "string")
    return Passage(array("I", pieces), numbered and is_text and not rest, splittable)


def _as_lines(json: bytes) -> bytes:
    """With a line for each member, and for each line inside a string."""
    return json.replace(b'",', b'"\n').replace(b"\\n", b" \n")


def _cut(text: bytes, room: int) -> tuple[list[int], bool]:
    """The pieces, about `room` at most, and whether they keep the lines."""
    if len(text) > room * _GRAIN or text.count(b"\n") > room:
        return _digests(_at_anchors(text, _coarse_grain(text, room)), gap=0), False
    lines = text.split(b"\n")
    if max(map(len, lines)) <= _LONG_LINE:
        return _digests(lines), True
    pieces = []
    for line in lines:
        if len(line) <= _LONG_LINE:
            pieces.append(_digest(line) & DIGEST_MASK | len(line) + 1 << SIZE_SHIFT)
        else:
            first, *others = _digests(_parts_of_line(line, room * len(line) // len(text)), gap=0)
            pieces += [first, *[piece | CONTINUES_LINE for piece in others]]
    return pieces, True


def _parts_of_line(line: bytes, room: int) -> list[bytes]:
    marked = _at_sentences(line)
    if len(marked) - len(line) > room:
        return _at_anchors(line, _GRAIN)
    parts: list[bytes] = []
    for sentence in marked.split(b"\n"):
        parts += _at_anchors(sentence, _GRAIN) if len(sentence) > _LONG_LINE else (sentence,)
    return parts


def _at_sentences(text: bytes) -> bytes:
    for end, marked in _SENTENCE_ENDS:
        if end[0] in text:  # one byte is much the quicker to search for
            text = text.replace(end, marked)
    return text


def _coarse_grain(text: bytes, room: int) -> int:
    """A power of two, so that texts of about one length are cut alike."""
    return max(_GRAIN, 1 << (len(text) // room).bit_length())


def _at_anchors(text: bytes, grain: int) -> list[bytes]:
    parts, start, find = [], 0, text.find
    while len(text) - start > 2 * grain:
        low, high = start + grain, start + 4 * grain
        for anchor in _ANCHORS:
            if (found := find(anchor, low, high)) >= 0:
                high = found + 1
                break
        parts.append(text[start:high])
        start = high
    parts.append(text[start:])
    return parts


def _digests(texts: list[bytes], gap: int = 1) -> list[int]:
    """`gap` is what the cut took away. No text is longer than `SIZE_MASK`, by the limits above."""
    return [_digest(text) & DIGEST_MASK | ((len(text) + gap or 1) & SIZE_MASK) << SIZE_SHIFT for text in texts]


def _passages_weight(passages: list[Passage]) -> int:
    return sum([200 + 4 * len(passage.pieces) for passage in passages])


def _system_weight(lines: SystemLines) -> int:
    return 400 + _passages_weight(lines.passages) + len(lines.pieces) + len(lines.gist)
