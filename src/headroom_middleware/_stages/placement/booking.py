"""Work out what a request would have cost under each strategy of the running account."""

from ..._model.account import FIXED_LIFETIMES, Costs, Strategy
from ..._model.chain import Chain
from ..._model.models import WRITE_PRICES
from ..._model.plan import Alternatives, Outlook
from ..._model.recall import BYTES_PER_TOKEN, Recall
from ..._model.usage import Usage

_CLEARLY_MORE = 1.1  # than a count of tokens that may be an estimate


def costs_of(recall: Recall, outlook: Outlook, alternatives: Alternatives, usage: Usage) -> Costs | None:
    """None for a request that is too short to be cached."""
    chain, followed = recall.chain, alternatives.followed
    size = chain.size_through(len(chain.blocks) - 1)
    bytes_per_token = size / usage.input if usage.input and not usage.several_passes else BYTES_PER_TOKEN
    minimum = chain.rules.minimum * bytes_per_token
    if size < minimum or not alternatives.fixed:
        return None

    costs = Costs(size, {"unmarked": size}, followed, {})
    for strategy, found, markers in _requests(recall, outlook, alternatives):
        read = 0.0 if found is None else chain.size_through(found)
        if read < minimum:
            read = 0.0
        elif found is not None:
            read *= outlook.head_kept if found < chain.head else outlook.history_kept
        # The provider may hold more than we know of, written through other workers.
        if strategy == followed and usage.read and not usage.several_passes:
            expected = 0 if found is None else recall.tokens_through(found, usage)
            if usage.read > _CLEARLY_MORE * expected:
                read = min(size, usage.read * bytes_per_token)
        premiums = _premiums(chain, markers, read, minimum)
        costs.by_strategy[strategy] = size - read * (1 - chain.rules.read_price) + sum(premiums.values())
        if strategy == followed:
            costs.premiums = premiums
    return costs


def _requests(
    recall: Recall, outlook: Outlook, alternatives: Alternatives
) -> list[tuple[Strategy, int | None, dict[int, int]]]:
    """For each strategy that marks: the deepest entry that it would find, and the lifetimes that it would ask for."""
    found = max(outlook.entries) if outlook.entries and alternatives.learned else None
    requests: list[tuple[Strategy, int | None, dict[int, int]]] = [("learned", found, alternatives.learned)]
    end = max(alternatives.fixed)
    for strategy, lifetime in FIXED_LIFETIMES.items():
        if lifetime <= alternatives.longest_lifetime:
            since = recall.now - lifetime
            found = max([at for at, link in recall.links.items() if link.fixed_at >= since], default=None)
            requests.append((strategy, found, {end: lifetime}))
    return requests


def _premiums(chain: Chain, markers: dict[int, int], read: float, minimum: float) -> dict[int, float]:
    """By lifetime, what writing costs above the input price."""
    premiums: dict[int, float] = {}
    cached = read
    for position in sorted(markers):
        size, lifetime = chain.size_through(position), markers[position]
        if size > cached and size >= minimum:
            premiums[lifetime] = premiums.get(lifetime, 0.0) + (size - cached) * (WRITE_PRICES[lifetime] - 1)
            cached = size
    return premiums
