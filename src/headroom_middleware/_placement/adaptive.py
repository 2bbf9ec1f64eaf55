"""Place markers where a write is expected to pay for itself."""

from itertools import pairwise

from .._detectors.reuse import Reuse
from .._models import WRITE_PRICES
from .._prompt.model import LONG_TTL, SHORT_TTL
from .cuts import Cut
from .fixed import fixed_positions
from .habits import Habit
from .marker import MAX_MARKERS, Marker, Sites

_WORTH_A_SLOT = 0.1  # how much likelier a prefix must be to come back than the longer one after it
_WORTH_A_BREAKPOINT = 0.3
_MAX_BREAKPOINTS = 3  # the implicit one takes the fourth write

Open = list[tuple[int, Habit]]  # the cuts that the provider does not hold yet


def place_adaptive(
    reuse: Reuse, cuts: list[Cut], sites: Sites, stable_history: int, long_allowed: bool
) -> list[Marker]:
    chain, live = reuse.chain, reuse.live
    if live >= chain.head and reuse.links[live].lifetime < LONG_TTL:
        long_allowed = False  # an hour's entry would lapse with the history under it
    open_cuts = [(cut.position, cut.habit) for cut in cuts if cut.habit]
    ttls = _cheapest_lifetimes(reuse, open_cuts, long_allowed)
    written = [(position, habit, ttl) for (position, habit), ttl in zip(open_cuts, ttls, strict=True) if ttl]

    # The end of each lifetime's run needs a marker, and so does the entry that is there to be read.
    ends = {ttl: (position, habit.chance(ttl)) for position, habit, ttl in written}
    wanted = [(position, "likely to come back", chance) for position, chance in ends.values()]
    others: list[tuple[int, str]] = [(live, "reads the entry already there")]
    # Any further marker inside what is cached is free, and leaves an entry for a request that branches there.
    others += [(position, "likelier to come back than what follows") for position in _forks(open_cuts, _WORTH_A_SLOT)]
    if not reuse.continues:
        others.append((reuse.seen, "sent before"))
    others += fixed_positions(chain, stable_history)
    others += [(cut.position, "spare") for cut in reversed(cuts)]

    long_end = ends[LONG_TTL][0] if LONG_TTL in ends else -1
    if long_allowed:
        held = (at for at, link in reuse.links.items() if at <= live and link.lifetime == LONG_TTL)
        long_end = max(long_end, max(held, default=-1))
    cached_end = written[-1][0] if written else live
    markers: dict[int, Marker] = {}
    for position, reason, chance in (*wanted, *((position, reason, None) for position, reason in others)):
        if len(markers) == MAX_MARKERS:
            break
        if position <= cached_end and (site := sites.at_or_before(position)) >= 0 and site not in markers:
            markers[site] = Marker(site, LONG_TTL if site <= long_end else SHORT_TTL, reason, chance)
    return sorted(markers.values())


def _cheapest_lifetimes(reuse: Reuse, open_cuts: Open, long_allowed: bool) -> list[int]:
    """A lifetime for the part before each cut, or 0 for none. Lifetimes may only shorten along the prompt."""
    read_price = reuse.chain.prompt.rules.read_price
    choices = (LONG_TTL, SHORT_TTL, 0) if long_allowed else (SHORT_TTL, 0)
    plans: list[tuple[float, list[int]]] = [(0.0, [])] * len(choices)  # the best so far that ends in each choice
    covered = reuse.chain.size(reuse.live)
    for position, habit in open_cuts:
        size = reuse.chain.size(position) - covered
        covered += size
        best = plans[0]
        for index, ttl in enumerate(choices):
            best = min(best, plans[index])
            # Over many uses, the share that follows another in time is read, and the rest are written.
            price = WRITE_PRICES[ttl] - habit.chance(ttl) * (WRITE_PRICES[ttl] - read_price) if ttl else 1.0
            plans[index] = best[0] + size * price, [*best[1], ttl]
    return min(plans)[1]


def _forks(open_cuts: Open, margin: float) -> list[int]:
    """The cuts after which requests tend to part ways, the clearest first."""
    drops = [
        (habit.chance(LONG_TTL) - following.chance(LONG_TTL), position)
        for (position, habit), (_, following) in pairwise(open_cuts)
    ]
    return [position for drop, position in sorted(drops, reverse=True) if drop > margin]


def place_breakpoints(reuse: Reuse, cuts: list[Cut], sites: Sites) -> list[Marker]:
    """GPT-5.6 writes the whole prompt anyway, but can resume only where a request ended or a breakpoint stood."""
    chain, rules = reuse.chain, reuse.chain.prompt.rules
    wanted = []
    if reuse.live >= 0 and not (reuse.continues and chain.ends_message(reuse.live)):
        wanted.append((reuse.live, "reads the entry already there"))
    if reuse.seen >= 0:
        shared = reuse.links[reuse.seen]
        was_an_end = reuse.continues and shared.lifetime
        if not was_an_end and (shared.tokens or chain.size(reuse.seen)) >= rules.minimum / 2:
            wanted.append((reuse.seen, "sent before"))
    forks = _forks([(cut.position, cut.habit) for cut in cuts if cut.habit], _WORTH_A_BREAKPOINT)
    wanted += [(at, "likelier to come back than what follows") for at in forks if chain.size(at) >= rules.minimum]

    markers: dict[int, Marker] = {}
    for position, reason in wanted:
        if position < chain.tail and (site := sites.at_or_before(position)) >= 0 and len(markers) < _MAX_BREAKPOINTS:
            markers.setdefault(site, Marker(site, rules.lifetime, reason))
    return sorted(markers.values())
