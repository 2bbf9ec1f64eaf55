"""Read a system prompt: its blocks, a digest of each line, and what looks volatile in it."""

from hashlib import sha256
from itertools import accumulate
from typing import Any

from .._model.api import Api
from .._model.json import Json
from .._model.prompt import OPENING_BYTES, SHORT_DIGEST_BYTES, Block, ClientMarker, System, SystemBlock
from .._model.records import BlockDigest
from .blocks import IMAGE_SIZE, TEXT, read_parts
from .volatile import scan

# A change past these is still seen, but is placed at the limit.
_MAX_LINES = 2048  # of one block; the rest counts as one more line
_MAX_MARKED_BLOCKS = 64
_MAX_MARKED_LINES = 4096

# Claude Code puts this first and varies it; Anthropic removes it before caching.
_BILLING_BLOCK = "x-anthropic-billing-header:"


def read_system_field(api: Api, content: Any) -> System:
    system = System()
    add_system_message(api, system, {"content": content}, api.system_field or "", None)
    system.field_digest = system.digest
    return system


def add_system_message(api: Api, system: System, message: Json, path: str, position: int | None) -> None:
    """Add a leading message, or with no `position` the top-level system field dressed as one."""
    header, parts, _ = read_parts(api, message, message.get("role", "system"), set())
    for part, tag, form, images, carrier, markers, text in parts:
        if text is not None and not system.blocks and text.startswith(_BILLING_BLOCK) and "\n" not in text.strip():
            system.markers += [ClientMarker(0, ttl) for ttl in markers or ()]
            continue
        system.markers += [ClientMarker(len(system.blocks) + 1, ttl) for ttl in markers or ()]
        if position is None and not form:
            continue  # an empty system prompt is none
        where = path if part is None else f"{path}[{part}]"
        encoded = form if tag == TEXT else (text or "").encode()
        digest = sha256(header + tag)
        digest.update(form)
        each = SystemBlock(
            Block(digest.digest(), len(header) + (images * IMAGE_SIZE or len(form) + 1), position, part, carrier),
            where,
            *_lines(encoded),
            scan(encoded, where),
        )
        _append(system, each)
        system.opening = (system.opening + header + tag + form[:OPENING_BYTES])[:OPENING_BYTES]


def _lines(text: bytes) -> tuple[bytes, list[int]]:
    """A mark for each line, and where each starts."""
    lines = text.split(b"\n", _MAX_LINES)
    marks = b"".join([sha256(line).digest()[:SHORT_DIGEST_BYTES] for line in lines])
    return marks, [0, *accumulate([len(line) + 1 for line in lines[:-1]])]


def joined(field: System, leading: System) -> System:
    """The top-level system field, then the leading system messages."""
    system = System(opening=(field.opening + leading.opening)[:OPENING_BYTES], field_digest=field.digest)
    system.markers = field.markers + [
        ClientMarker(len(field.blocks) + each.covers, each.lifetime) for each in leading.markers
    ]
    for each in (*field.blocks, *leading.blocks):
        _append(system, each)
    return system


def _append(system: System, each: SystemBlock) -> None:
    system.blocks.append(each)
    system.digest = sha256(system.digest + each.block.digest).digest()[:8]
    system.findings += each.findings
    if len(system.block_digests) < _MAX_MARKED_BLOCKS:
        room = _MAX_MARKED_LINES * SHORT_DIGEST_BYTES - sum(len(known.lines) for known in system.block_digests)
        system.block_digests.append(BlockDigest(each.block.digest[:8], each.line_digests[:room]))
    system.weight += 900 + min(each.block.size, OPENING_BYTES) + 48 * len(each.line_offsets)
    system.weight += sum(200 + len(found.text) for found in each.findings)
