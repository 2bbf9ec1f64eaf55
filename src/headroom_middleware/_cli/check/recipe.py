"""What to send so that a given model should cache it."""

import random
import secrets
import time
from dataclasses import dataclass

from .. import core
from ..replay.arms import ARMS, Arm
from .dialects import Marker, Probe
from .endpoint import Endpoint

_USUAL_MINIMUM = 1024
_HIGHEST_MINIMUM = 4096
_MARGIN = 1.25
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
    minimum = max(layout.minimum_tokens, _USUAL_MINIMUM)
    is_claude = "claude" in model.lower()
    marker: Marker | None = None
    if not layout.matches_inside_blocks:
        marker = "claude" if is_claude or endpoint.api == "anthropic_messages" else "breakpoint"
    if "gemini" in model.lower():
        minimum = _HIGHEST_MINIMUM
    elif "gpt-5.5" in model.lower():
        minimum = 2048  # it writes in steps of this size
    recipe = Recipe(int(minimum * _MARGIN), marker, 0 if is_claude else _SETTLING)
    price = _price_of_writing(endpoint, recipe)
    # Gemini's host turns a marker into a cache object that is billed by the hour.
    known = price is not None or minimum == _HIGHEST_MINIMUM
    return Plan(recipe, None if known else Recipe(int(_HIGHEST_MINIMUM * _MARGIN), "claude", recipe.pause), price)


def _price_of_writing(endpoint: Endpoint, recipe: Recipe) -> float | None:
    """Of one token, from a rehearsal of the first request on the emulated provider."""
    call = endpoint.call(recipe.probe(recipe.fresh_prefix(), 0))
    usage, result = Arm(ARMS["as_sent"], core.model_aliases()).send(call, time.time())
    return None if result.cost is None else result.cost / usage.prompt_tokens
