"""Place markers where a write is expected to pay for itself."""

from itertools import chain as concatenate
from itertools import pairwise

from ..._model.models import WRITE_PRICES
from ..._model.prompt import LONG_TTL, SHORT_TTL
from ..recall import Reuse
from .cuts import Cut
from .fixed import fixed_wishes
from .marker import Sites, Wish

_WORTH_A_SLOT = 0.1  # how much likelier a prefix must be to come back than the longer one after it
_WORTH_A_TRY = 0.25  # a write pays from about this chance of a read
_WORTH_A_BREAKPOINT = 0.3
_MAX_BREAKPOINTS = 3  # the implicit one takes the fourth write
_SHORT_WRITE, _LONG_WRITE = WRITE_PRICES[SHORT_TTL], WRITE_PRICES[LONG_TTL]
_LIKELY = "likely to come back"
_FORK = "likelier to come back than what follows"
_READS = "reads the entry already there"


def place_adaptive(
    reuse: Reuse, cuts: list[Cut], sites: Sites, stable_history: int, long_allowed: bool
) -> tuple[dict[int, Wish], int]:
    """Return the markers, and the last position that is kept for an hour."""
    chain, live = reuse.chain, reuse.live
    if live >= chain.head and reuse.links[live].lifetime < LONG_TTL:
        long_allowed = False  # an hour's entry would lapse with the history under it
    if cuts and (habit := cuts[-1].habit) and habit.kept < _WORTH_A_TRY:
        return {}, -1  # the provider keeps losing entries, so even a marker meant to read one would write it anew
    long, short = _cheapest_writes(reuse, cuts, long_allowed)

    # The end of each lifetime's run needs a marker, and so does the entry that is there to be read.
    wishes = [wish for wish in (long, short) if wish]
    cached_end = wishes[-1][0] if wishes else live
    wishes.append((live, _READS, None))
    # Any further marker inside what is cached is free, and leaves an entry for a request that branches there.
    wishes += _forks(cuts, _WORTH_A_SLOT)
    if not reuse.continues:
        wishes.append((reuse.seen, "sent before", None))
    wishes += fixed_wishes(chain, stable_history)
    spares = ((cut.position, "spare", None) for cut in reversed(cuts))

    long_end = long[0] if long else -1
    if long_allowed and not long:
        long_end = max((at for at, link in reuse.links.items() if at <= live and link.lifetime == LONG_TTL), default=-1)
    return sites.grant(concatenate(wishes, spares), cached_end), long_end


def _cheapest_writes(reuse: Reuse, cuts: list[Cut], long_allowed: bool) -> tuple[Wish | None, Wish | None]:
    """Where the hour's writing ends, and where the five minutes' that follows it does.

    Over many uses, the share that follows another in time is read, and the rest are written. A plan's gain is what
    that saves against leaving its part uncached.
    """
    read_price, covered = reuse.chain.rules.read_price, reuse.chain.size_through(reuse.live)
    all_long = 0.0
    best: tuple[float, Wish | None, Wish | None] = 0.0, None, None
    so_far = best  # the best of the plans that write everything up to the cut at hand
    for cut in cuts:
        if habit := cut.habit:
            size, covered = cut.size - covered, cut.size
            gain = size * (1 - _SHORT_WRITE + habit.short * (_SHORT_WRITE - read_price))
            so_far = so_far[0] + gain, so_far[1], (cut.position, _LIKELY, habit.short)
            if long_allowed:
                all_long += size * (1 - _LONG_WRITE + habit.long * (_LONG_WRITE - read_price))
                if all_long > so_far[0]:
                    so_far = all_long, (cut.position, _LIKELY, habit.long), None
            if so_far[0] > best[0]:
                best = so_far
    return best[1:]


def _forks(cuts: list[Cut], margin: float) -> list[Wish]:
    """The cuts after which requests tend to part ways, the clearest first."""
    drops = [
        (drop, cut.position)
        for cut, following in pairwise(cuts)
        if cut.habit and following.habit and (drop := cut.habit.long - following.habit.long) > margin
    ]
    return [(position, _FORK, None) for _, position in sorted(drops, reverse=True)] if drops else []


def place_breakpoints(reuse: Reuse, cuts: list[Cut], sites: Sites) -> dict[int, Wish]:
    """GPT-5.6 writes the whole prompt anyway, but can resume only where a request ended or a breakpoint stood."""
    chain, minimum = reuse.chain, reuse.chain.rules.minimum
    wishes: list[Wish] = []
    if reuse.live >= 0 and not (reuse.continues and chain.ends_message(reuse.live)):
        wishes.append((reuse.live, _READS, None))
    if reuse.seen >= 0:
        shared = reuse.links[reuse.seen]
        was_an_end = reuse.continues and shared.lifetime
        if not was_an_end and (shared.tokens or chain.size_through(reuse.seen)) >= minimum / 2:
            wishes.append((reuse.seen, "sent before", None))
    wishes += [wish for wish in _forks(cuts, _WORTH_A_BREAKPOINT) if chain.size_through(wish[0]) >= minimum]
    return sites.grant(wishes, chain.tail - 1, _MAX_BREAKPOINTS)
