"""A cache that writes only at chosen blocks, mostly for a surcharge: Claude's, Nova's, and OpenAI's from GPT-5.6."""

from collections import Counter
from collections.abc import Iterable, Mapping

from .models import Terms
from .prompt import Prompt
from .store import Receipt, Store, Usage, Write

FIVE_MINUTES, HALF_HOUR, HOUR, TWELVE_HOURS = 300, 1800, 3600, 43200
_WRITE_PRICE = {FIVE_MINUTES: 1.25, HOUR: 2.0, HALF_HOUR: 1.25, TWELVE_HOURS: 2.5}


def bill_breakpoints(
    store: Store, prompt: Prompt, terms: Terms, now: float, *, write_at: Mapping[int, int], look_at: Iterable[int]
) -> Receipt:
    """Read the deepest entry among the blocks `look_at`, then write up to each of `write_at` (block -> lifetime)."""
    blocks = prompt.blocks
    held = store.surviving([block.prefix for block in blocks], now)
    cursor = max((index + 1 for index in look_at if index < len(held) and held[index].readable), default=0)
    read = blocks[cursor - 1].end if cursor else 0
    for renewed in held[:cursor]:
        renewed.last_used = now

    writes: list[Write] = []
    written: Counter[int] = Counter()
    for point, lifetime in sorted(write_at.items()):
        if blocks[point].end < terms.minimum_tokens:
            continue
        if point < cursor:  # inside what was read: a free entry, which keeps the lifetime already paid for
            held[point].readable = True
            continue
        written[lifetime] += blocks[point].end - blocks[cursor].start
        writes += (Write(blocks[index].prefix, lifetime, index == point) for index in range(cursor, point + 1))
        cursor = point + 1

    plain = prompt.tokens - read - written.total()
    writing = sum(_WRITE_PRICE[lifetime] * tokens for lifetime, tokens in written.items())
    bill = plain + terms.read_price * read + (writing if terms.surcharges_writes else written.total())
    return Receipt(Usage(prompt.tokens, read, dict(written), bill), writes, now)
