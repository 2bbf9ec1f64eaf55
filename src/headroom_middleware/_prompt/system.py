"""Read a system prompt: its blocks, a digest of each line, and what looks volatile in it."""

from hashlib import sha256
from itertools import accumulate

from .._apis.base import Api
from .._detectors.volatile import scan
from .blocks import TEXT, read_parts
from .model import MARK_BYTES, OPENING_BYTES, Block, Json, System, SystemBlock

MAX_LINES = 2048  # of one block; the rest counts as one more line

# Claude Code puts this first and varies it; Anthropic removes it before caching.
_BILLING_BLOCK = "x-anthropic-billing-header:"


def empty_system() -> System:
    return System([], [], b"")


def add_system_message(api: Api, system: System, message: Json, path: str, position: int | None) -> None:
    """Add a leading message, or with no `position` the top-level system field dressed as one."""
    header, parts = read_parts(api, message, message.get("role", "system"), set())
    for part, form, size, carrier, markers, text in parts:
        if text is not None and not system.blocks and text.startswith(_BILLING_BLOCK) and "\n" not in text.strip():
            system.markers += [(-1, ttl) for ttl in markers or ()]
            continue
        system.markers += [(len(system.blocks), ttl) for ttl in markers or ()]
        if position is None and form in (b"", TEXT):
            continue  # an empty system prompt is none
        where = path if part is None else f"{path}[{part}]"
        encoded = b"" if text is None else text.encode()
        lines = encoded.split(b"\n", MAX_LINES)
        digest = sha256(header)
        digest.update(form)
        system.blocks.append(
            SystemBlock(
                Block(digest.digest(), size + len(header), position, part, carrier),
                where,
                b"".join([sha256(line).digest()[:MARK_BYTES] for line in lines]),
                [0, *accumulate([len(line) + 1 for line in lines[:-1]])],
                scan(encoded, where),
            )
        )
        system.opening = (system.opening + header + form[:OPENING_BYTES])[:OPENING_BYTES]
