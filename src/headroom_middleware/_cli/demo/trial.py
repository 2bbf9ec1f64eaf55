"""Send the traffic through one gateway, and read the bill from the emulated provider."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache

import genai_prices
import httpx

from headroom_middleware import Result

from ..emulator import ProviderApp
from .gateways import Gateway, Settings
from .loopback import serve_asgi
from .traffic import Scenario

_HEADERS = {"authorization": "Bearer sk-demo"}
_TEAM_HEADER = "x-team"


@dataclass(frozen=True)
class Bill:
    prompt_tokens: int
    read_tokens: int
    dollars: float


@dataclass
class Trial:
    bills: dict[str, Bill] = field(default_factory=dict)  # by scenario title
    results: list[Result] = field(default_factory=list)


@dataclass
class Clock:
    """Shared by the middleware and the provider, so that hours of traffic take a second."""

    now: float = 0.0

    def __call__(self) -> float:
        return self.now


def run_trial(gateway: Gateway, settings: Settings, scenarios: Iterable[Scenario], clock: Clock) -> Trial:
    trial = Trial()
    if settings is not None:
        settings = {**settings, "clock": clock, "labels": {"team": _TEAM_HEADER}}
    upstream = ProviderApp(clock=clock)
    provider = upstream.provider
    with (
        serve_asgi(upstream) as upstream_url,
        gateway(upstream_url, settings, trial.results) as url,
        httpx.Client(base_url=url, headers=_HEADERS, timeout=30, trust_env=False) as client,
    ):
        for scenario in scenarios:
            uncached, read, bill = provider.uncached, provider.read, provider.bill
            for request in scenario.requests:
                clock.now = request.time
                if request.after_eviction:
                    provider.evict()
                client.post(scenario.path, json=request.body, headers={_TEAM_HEADER: scenario.team}).raise_for_status()
            dollars = (provider.bill - bill) * _input_price(scenario.requests[0].body["model"])
            trial.bills[scenario.title] = Bill(provider.uncached - uncached, provider.read - read, dollars)
    return trial


@cache
def _input_price(model: str) -> float:
    """Dollars for one uncached input token."""
    return float(genai_prices.calc_price(genai_prices.Usage(input_tokens=1), model).input_price)
