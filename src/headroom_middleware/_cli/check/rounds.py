"""Write one prefix and try to read it back, and name the likeliest reason if that fails."""

import time
from dataclasses import dataclass, replace
from typing import Literal

from .dialects import Probe
from .endpoint import Counts, Endpoint, Refusal
from .recipe import Recipe

Reason = Literal["markers_refused", "markers_dropped", "several_deployments", "no_usage", "false_usage", "never_read"]

# By whether it streams. Two deployments picked at random pass all five reads once in 32 checks.
REQUESTS = {False: 4, True: 3}


@dataclass(frozen=True, slots=True)
class Round:
    recipe: Recipe
    prefix: str
    stream: bool
    counts: list[Counts]  # the write, and then the reads
    refusal: str | None = None  # of the marker

    def has_read(self, counts: Counts) -> bool:
        """By what is left unread: hosts round a read down, and a gateway may put cached text of its own first."""
        if not counts.input or not counts.read:
            return False
        return counts.input - counts.read < self.recipe.prefix_tokens / 2

    @property
    def reason(self) -> Reason | None:
        """None if every request after the first read the prefix."""
        if self.refusal:
            return "markers_refused"
        first, *later = self.counts
        if self.has_read(first):
            return "false_usage"
        reads = [self.has_read(counts) for counts in later]
        if all(reads):
            return None
        # A total that leaves the prefix out means that it was cached, and the count of that was lost.
        if any((counts.input or 0) < self.recipe.prefix_tokens / 2 for counts in self.counts):
            return "no_usage"
        if any(reads):
            return "several_deployments"
        if all(counts.read is None for counts in self.counts):
            return "no_usage"
        if self.recipe.marker == "claude" and any(counts.written for counts in self.counts):
            return "several_deployments"
        # A cache with breakpoints also writes without one, so there a write proves nothing.
        return "markers_dropped" if self.recipe.marker else "never_read"


def run_round(endpoint: Endpoint, recipe: Recipe, *, stream: bool) -> Round:
    prefix = recipe.fresh_prefix()
    first, *later = (recipe.probe(prefix, number, stream=stream) for number in range(REQUESTS[stream]))
    try:
        counts = [endpoint.send(first)]
    except Refusal as refusal:
        return _without_the_refused_field(endpoint, Round(recipe, prefix, stream, []), first, later, refusal)
    return _read_back(endpoint, Round(recipe, prefix, stream, counts), later)


def _read_back(endpoint: Endpoint, begun: Round, probes: list[Probe]) -> Round:
    time.sleep(begun.recipe.pause)
    return replace(begun, counts=[*begun.counts, *map(endpoint.send, probes)])


def _without_the_refused_field(
    endpoint: Endpoint, empty: Round, first: Probe, later: list[Probe], refusal: Refusal
) -> Round:
    """If the plainer request is refused too, caching is not the trouble."""
    if first.stream and endpoint.api == "openai_chat":  # the marker has passed already, in the round before
        first, *later = (replace(probe, asks_for_usage=False) for probe in (first, *later))
        return _read_back(endpoint, replace(empty, counts=[endpoint.send(first)]), later)
    if first.marker:
        endpoint.send(replace(first, system=empty.prefix, marker=None))
        return replace(empty, refusal=str(refusal))
    raise refusal
