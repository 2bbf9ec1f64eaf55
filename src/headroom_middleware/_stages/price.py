"""Dollars, from the price list that `genai-prices` bundles."""

from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from msgspec import Struct

from .._model.models import WRITE_PRICES
from .._model.usage import Usage

_PRICE_LIST_IDS = {
    "aws.bedrock": "aws",
    "azure.ai.openai": "azure",
    "gcp.gemini": "google",
    "gcp.vertex_ai": "google",
    "mistral_ai": "mistral",
    "x_ai": "x-ai",
}
_RATE_PERIOD = 1800  # some prices depend on the time of day


class Rates(Struct, gc=False):
    """Dollars for one token."""

    input: float
    output: float
    read: float
    write: float
    long_write: float


class Bill(Struct, gc=False):
    cost: float
    saving: float | None  # against no caching; negative when writes cost more than reads saved
    lost: float | None


class Prices:
    def __init__(self) -> None:
        from genai_prices.data_snapshot import get_snapshot  # slow, so not at import and not in a request

        # Not `calc_price`: it is slow, and keeps every model name that it is ever asked about.
        self._providers = get_snapshot().providers
        self._tiers = lru_cache(maxsize=1024)(self._look_up)

    def rates(self, provider: str, model: str, tokens: int, now: float) -> Rates | None:
        for start, rates in self._tiers(provider, model, now // _RATE_PERIOD):
            if tokens > start:
                return rates
        return None

    def bill(
        self, provider: str, model: str, usage: Usage, long_write: int, lost: int | None, now: float
    ) -> Bill | None:
        """`usage` must be consistent. `long_write` is the part of its writes with the longer lifetime."""
        if usage.input is None:
            return None
        # The model that answered is the one billed. But on Bedrock only the request says in which region.
        names = (model, usage.response_model) if provider == "aws.bedrock" else (usage.response_model, model)
        for name in names:
            if name and (rates := self.rates(provider, name, usage.input, now)):
                break
        else:
            return None
        read, write = usage.read or 0, usage.write or 0
        writing = (write - long_write) * rates.write + long_write * rates.long_write
        prompt = (usage.input - read - write) * rates.input + read * rates.read + writing
        overpaid = None if lost is None else 0.0
        if lost:
            rewritten = min(lost, write)
            paid = (lost - rewritten) * rates.input + (rewritten and writing * rewritten / write)
            overpaid = max(0.0, paid - lost * rates.read)
        saving = None if usage.read is None else usage.input * rates.input - prompt
        return Bill(prompt + (usage.output or 0) * rates.output, saving, overpaid)

    def _look_up(self, provider: str, model: str, period: float) -> list[tuple[int, Rates]]:
        """The rates above each prompt size, the largest first."""
        listed = self._find(_PRICE_LIST_IDS.get(provider, provider), model.lower())
        if listed is None:
            return []
        prices = listed.get_prices(datetime.fromtimestamp(period * _RATE_PERIOD, UTC))
        if prices.input_mtok is None:
            return []
        names = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok", "cache_write_1h_mtok")
        columns = [getattr(prices, name, None) for name in names]
        starts = {tier.start for column in columns for tier in getattr(column, "tiers", ())}
        longest = WRITE_PRICES[3600 if "claude" in model.lower() else 43200]
        tiers = []
        for start in sorted({-1, *starts}, reverse=True):
            base, output, read, write, long_write = (_rate(column, start) for column in columns)
            base = base or 0.0
            tiers.append((start, Rates(base, output or 0.0, read or base, write or base, long_write or base * longest)))
        return tiers

    def _find(self, provider_id: str, model: str) -> Any:
        """By the provider's own list, or else by the list of whoever makes the model."""
        for name in (model, model.rpartition("/")[2]):
            named = (each for each in self._providers if each.id == provider_id)
            makers = (each for each in self._providers if each.model_match and each.model_match.is_match(name))
            for each in (*named, *makers):
                if found := each.find_model(name, all_providers=self._providers):
                    return found
        return None


def _rate(price: Any, start: int) -> float | None:
    if hasattr(price, "tiers"):
        price = next((tier.price for tier in reversed(price.tiers) if tier.start <= start), price.base)
    return None if price is None else float(price) / 1e6
