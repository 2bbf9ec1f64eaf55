"""What to send so that a given model should cache it."""

import random
import secrets
from dataclasses import dataclass, replace

from .. import core
from .dialects import Marker, Probe
from .endpoint import Endpoint

_USUAL_MINIMUM = 1024
_MARGIN = 1.25
_LONGEST_PREFIX = int(4096 * _MARGIN)  # the highest minimum of any model
_SETTLING = 2.0  # seconds

# Each, with its space, is four bytes and about one token for any model.
_WORDS = "bag bed box bus cap car cup egg fan hat jar key map net oil pan pen pin pot tea toy van".split()  # noqa: SIM905
_WORDS_A_LINE = 16


@dataclass(frozen=True, slots=True)
class Recipe:
    prefix_tokens: int
    marker: Marker | None
    pause: float  # after the first request: only Claude promises that an entry can be read at once

    def fresh_prefix(self) -> str:
        lines = (" ".join(random.choices(_WORDS, k=_WORDS_A_LINE)) for _ in range(self.prefix_tokens // _WORDS_A_LINE))
        return f"{secrets.token_hex(8)} is the number of this stock list. It needs no comment.\n" + "\n".join(lines)

    def probe(self, prefix: str, number: int, *, stream: bool = False) -> Probe:
        """The question differs each time, so that no cache of whole answers can reply."""
        return Probe((prefix,) if self.marker else prefix, f"Once more, please: {number}", self.marker, stream)


@dataclass(frozen=True, slots=True)
class Plan:
    recipe: Recipe
    fallback: Recipe | None  # for a name that may hide a model with a higher minimum, or one that needs a marker
    price: float | None  # dollars for a token that is not read


def plan_for(endpoint: Endpoint, model: str) -> Plan:
    """`model` is the name behind any alias."""
    layout, _ = core.lay_out(endpoint.call(Probe("Rules", "Question")))
    is_claude, is_gemini = "claude" in model.lower(), "gemini" in model.lower()
    least = max(layout.minimum_tokens, _USUAL_MINIMUM) + layout.step_tokens
    marker: Marker | None = None
    if layout.marker_field:
        marker = "breakpoint" if layout.marker_field == "prompt_cache_breakpoint" else "claude"
    recipe = Recipe(int(least * _MARGIN), marker, 0 if is_claude else _SETTLING)
    if prices := core.token_prices(layout, recipe.prefix_tokens):
        return Plan(recipe, None, prices.written)
    if is_gemini or endpoint.api == "gemini_generate":  # a marker would become a cache object, billed by the hour
        return Plan(replace(recipe, prefix_tokens=max(recipe.prefix_tokens, _LONGEST_PREFIX)), None, None)
    return Plan(recipe, Recipe(_LONGEST_PREFIX, "claude", recipe.pause), None)
