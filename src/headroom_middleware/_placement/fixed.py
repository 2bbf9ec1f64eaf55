"""The four fixed positions."""

from collections.abc import Iterator

from .._prompt.chain import Chain
from .._prompt.model import SHORT_TTL
from .marker import Marker, Sites


def fixed_positions(chain: Chain, stable_history: int) -> Iterator[tuple[int, str]]:
    """The most useful first."""
    yield chain.tail, "end of the latest user message"
    if chain.head > chain.system_start:
        yield chain.head - 1, "end of the system prompt"
    if chain.system_start:
        yield 0, "end of the tools"
    history = chain.prompt.history
    stable = len(history.messages) - 1 - stable_history
    if stable >= history.leading:
        yield chain.head + history.messages[stable].blocks_end - 1, "end of the stable history"


def place_fixed(chain: Chain, sites: Sites, stable_history: int) -> list[Marker]:
    markers: dict[int, Marker] = {}
    for position, reason in fixed_positions(chain, stable_history):
        if (site := sites.at_or_before(position)) >= 0:
            markers.setdefault(site, Marker(site, SHORT_TTL, reason))
    return sorted(markers.values())
