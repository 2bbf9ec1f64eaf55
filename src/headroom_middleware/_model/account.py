"""The running account: how far each strategy would be ahead of the one that is followed, on the same requests."""

from math import ceil, exp
from typing import Literal

from msgspec import Struct

from .prompt import LONG_TTL, SHORT_TTL

Strategy = Literal["learned", "unmarked", "fixed_5m", "fixed_1h"]
FIXED_LIFETIMES: dict[Strategy, int] = {"fixed_5m": SHORT_TTL, "fixed_1h": LONG_TTL}

# A request is forgotten once both have passed, so that neither thin traffic nor a burst is judged on too little.
_MEMORY_SECONDS = 2 * LONG_TTL
_MEMORY_REQUESTS = 64
_ESTABLISHED = 16  # requests after which an account stands by itself
_TOLERANCE = 0.02  # of the bill: less than this is noise
_MOST_DEBT = 3  # requests' worth that a simple strategy can bank, so that it is soon left when the client changes
_DUE_DATES = 5  # in each lifetime


class Costs(Struct, gc=False):
    """What one request cost, or would have, in bytes at the input price."""

    size: int
    by_strategy: dict[Strategy, float]
    followed: Strategy
    premiums: dict[int, float]  # by lifetime: what the followed strategy paid above that price, to write


class RunningAccount(Struct, gc=False):
    booked_at: float
    strategy: Strategy | None = None  # None while a wider account decides
    requests: int = 0
    usual_size: float = 0.0
    paid: float = 0.0
    leads: dict[Strategy, float] = {}
    invested: dict[float, float] = {}  # premiums that may yet pay, by when their entries lapse

    @property
    def established(self) -> bool:
        return self.requests >= _ESTABLISHED

    def book(self, costs: Costs, now: float) -> None:
        if self.strategy not in (None, costs.followed):  # it left before the last change of strategy
            return
        fading = exp(-min(abs(now - self.booked_at) / _MEMORY_SECONDS, 1 / _MEMORY_REQUESTS))
        self.booked_at = now
        self.requests += 1
        self.usual_size += (costs.size - self.usual_size) / min(self.requests, _MEMORY_REQUESTS)
        if self.requests == _ESTABLISHED:
            self.strategy = costs.followed

        paid, leads = costs.by_strategy[costs.followed], self.leads
        self.paid = self.paid * fading + paid
        self.leads = {name: leads.get(name, 0.0) * fading + paid - cost for name, cost in costs.by_strategy.items()}
        if costs.followed != "learned":
            least = -_MOST_DEBT * self.usual_size
            self.leads = {name: max(lead, least) for name, lead in self.leads.items()}
        for lifetime, premium in costs.premiums.items():
            self._invest(premium, lifetime, now)
        if max(self.leads.values()) > self.usual_size:
            self._review(costs.followed, now)

    def _invest(self, premium: float, lifetime: int, now: float) -> None:
        step = lifetime / _DUE_DATES
        due = ceil((now + lifetime) / step) * step
        if due not in self.invested:
            self.invested = {date: each for date, each in self.invested.items() if now < date < now + 2 * LONG_TTL}
        self.invested[due] = self.invested.get(due, 0.0) + premium

    def _review(self, followed: Strategy, now: float) -> None:
        """Change to a strategy that leads by one request, beyond the noise and what is still invested."""
        margin = self.usual_size + sum(premium for due, premium in self.invested.items() if due > now)
        noise = _TOLERANCE * self.paid
        clear_leads = {name: lead if name == "learned" else lead - noise for name, lead in self.leads.items()}
        best = max(clear_leads, key=clear_leads.__getitem__)
        if best != followed and clear_leads[best] > margin:
            self.strategy, self.paid, self.leads, self.invested = best, 0.0, {}, {}
