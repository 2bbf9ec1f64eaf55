"""Place markers where a write is expected to pay for itself."""

from itertools import chain as concatenate
from itertools import pairwise

from msgspec import Struct

from ..._model.models import WRITE_PRICES
from ..._model.plan import Cut, Wish
from ..._model.prompt import LONG_TTL, SHORT_TTL
from ..._model.recall import Recall
from .fixed import fixed_wishes
from .sites import Sites

_WORTH_A_SLOT = 0.1  # how much likelier a prefix must be to come back than the longer one after it
_WORTH_A_TRY = 0.25  # a write pays from about this chance of a read
_WORTH_A_BREAKPOINT = 0.3
_MAX_BREAKPOINTS = 3  # the implicit one takes the fourth write
_SHORT_WRITE, _LONG_WRITE = WRITE_PRICES[SHORT_TTL], WRITE_PRICES[LONG_TTL]
_LIKELY = "likely to come back"
_FORK = "likelier to come back than what follows"
_READS = "reads the entry already there"


class Placement(Struct, gc=False):
    markers: dict[int, Wish] = {}
    long_blocks: int = 0  # how many leading blocks are kept for an hour


class _Option(Struct, gc=False):
    """Where the hour's writing ends, where the five minutes' that follows it does, and what that saves."""

    gain: float
    long: Wish | None = None
    short: Wish | None = None


def place_adaptive(recall: Recall, cuts: list[Cut], sites: Sites, stable_history: int, long_allowed: bool) -> Placement:
    chain, live = recall.chain, recall.live_blocks
    if live > chain.head and recall.links[live - 1].lifetime < LONG_TTL:
        long_allowed = False  # an hour's entry would lapse with the history under it
    if cuts and (habit := cuts[-1].habit) and habit.kept < _WORTH_A_TRY:
        return Placement()  # the provider keeps losing entries, so even a marker meant to read one would write it anew
    best = _cheapest_writes(recall, cuts, long_allowed)

    # The end of each lifetime's run needs a marker, and so does the entry that is there to be read.
    wishes = [wish for wish in (best.long, best.short) if wish]
    cached_blocks = wishes[-1].position + 1 if wishes else live
    if live:
        wishes.append(Wish(live - 1, _READS))
    # Any further marker inside what is cached is free, and leaves an entry for a request that branches there.
    wishes += _forks(cuts, _WORTH_A_SLOT)
    if recall.sent_blocks and not recall.continues:
        wishes.append(Wish(recall.sent_blocks - 1, "sent before"))
    wishes += fixed_wishes(chain, stable_history)
    spares = (Wish(cut.position, "spare") for cut in reversed(cuts))

    long_blocks = 0
    if best.long:
        long_blocks = best.long.position + 1
    elif long_allowed:
        kept_long = [at + 1 for at, link in recall.links.items() if at < live and link.lifetime == LONG_TTL]
        long_blocks = max(kept_long, default=0)
    return Placement(sites.grant(concatenate(wishes, spares), cached_blocks), long_blocks)


def _cheapest_writes(recall: Recall, cuts: list[Cut], long_allowed: bool) -> _Option:
    """Over many uses, the share that follows another in time is read, and the rest are written.

    An option's gain is what that saves against leaving its part uncached.
    """
    read_price, covered = recall.chain.rules.read_price, recall.chain.size_before(recall.live_blocks)
    all_long = 0.0
    best = so_far = _Option(0.0)  # `so_far` is the best of those that write everything up to the cut at hand
    for cut in cuts:
        if habit := cut.habit:
            size, covered = cut.size - covered, cut.size
            gain = size * (1 - _SHORT_WRITE + habit.short * (_SHORT_WRITE - read_price))
            so_far = _Option(so_far.gain + gain, long=so_far.long, short=Wish(cut.position, _LIKELY, habit.short))
            if long_allowed:
                all_long += size * (1 - _LONG_WRITE + habit.long * (_LONG_WRITE - read_price))
                if all_long > so_far.gain:
                    so_far = _Option(all_long, long=Wish(cut.position, _LIKELY, habit.long))
            if so_far.gain > best.gain:
                best = so_far
    return best


def _forks(cuts: list[Cut], margin: float) -> list[Wish]:
    """The cuts after which requests tend to part ways, the clearest first."""
    drops = {}
    for cut, following in pairwise(cuts):
        if cut.habit and following.habit and cut.habit.long - following.habit.long > margin:
            drops[cut.position] = cut.habit.long - following.habit.long
    return [Wish(position, _FORK) for position in sorted(drops, key=lambda at: (drops[at], at), reverse=True)]


def place_breakpoints(recall: Recall, cuts: list[Cut], sites: Sites) -> Placement:
    """GPT-5.6 writes the whole prompt anyway, but can resume only where a request ended or a breakpoint stood."""
    chain, minimum = recall.chain, recall.chain.rules.minimum
    wishes: list[Wish] = []
    if recall.live_blocks and not (recall.continues and chain.ends_message(recall.live_blocks - 1)):
        wishes.append(Wish(recall.live_blocks - 1, _READS))
    if recall.sent_blocks:
        shared = recall.links[recall.sent_blocks - 1]
        was_an_end = recall.continues and shared.lifetime
        if not was_an_end and (shared.tokens or chain.size_before(recall.sent_blocks)) >= minimum / 2:
            wishes.append(Wish(recall.sent_blocks - 1, "sent before"))
    wishes += [wish for wish in _forks(cuts, _WORTH_A_BREAKPOINT) if chain.size_through(wish.position) >= minimum]
    return Placement(sites.grant(wishes, chain.tail, _MAX_BREAKPOINTS))
