"""Fit our markers into the slots that a client's leave free."""

from ..._model.chain import Chain
from ..._model.plan import Placement, Wish
from ..._model.prompt import LONG_TTL, SHORT_TTL
from ..._model.recall import Recall
from .adaptive import MAX_BREAKPOINTS, READS
from .sites import MAX_MARKERS, Sites


def free_slots(chain: Chain) -> int:
    most = MAX_BREAKPOINTS if chain.rules.style == "breakpoints" else MAX_MARKERS
    return most - len(chain.client_markers())


def complete(recall: Recall, ours: Placement, spares: dict[int, Wish], sites: Sites, long_allowed: bool) -> Placement:
    """`ours` was planned as if the client had no markers. `spares` are used only inside what the client writes."""
    chain, theirs = recall.chain, recall.chain.client_markers()
    taken = {marker.covers - 1: marker.lifetime for marker in theirs}
    if chain.prompt.call.fields.get("cache_control") is not None:
        # The top-level marker lands on the last block that can take it, which must not have one of another lifetime.
        landing = sites.at_or_before(len(chain.blocks) - 1)
        if landing is not None:
            taken.setdefault(landing, theirs[-1].lifetime)
    # A longer lifetime never follows a shorter one.
    long_blocks = max((marker.covers for marker in theirs if marker.lifetime == LONG_TTL), default=0)
    short_from = min((marker.covers for marker in theirs if marker.lifetime < LONG_TTL), default=len(chain.blocks))

    wanted = [at for at, wish in ours.markers.items() if wish.reason != READS or not _is_read(recall, at, taken, ours)]
    wishes = {at: ours.markers[at] for at in wanted}
    for at, wish in spares.items():
        if at < max(taken):
            wishes.setdefault(at, wish)
    wishes |= ours.markers

    completed, slots = Placement(), free_slots(chain)
    long_blocks = max(
        [long_blocks, *(at + 1 for at in wishes if at < short_from and ours.lifetimes.get(at) == LONG_TTL)]
    )
    for at, wish in wishes.items():
        lifetime = LONG_TTL if at < long_blocks else SHORT_TTL
        if chain.rules.style == "breakpoints":
            lifetime = chain.rules.lifetime
        if at not in taken and len(completed.markers) < slots and (long_allowed or lifetime != LONG_TTL):
            completed.markers[at], completed.lifetimes[at] = wish, lifetime
    return completed


def _is_read(recall: Recall, position: int, taken: dict[int, int], ours: Placement) -> bool:
    """Whether a deeper marker finds this entry, so that it needs none of its own."""
    deepest = max(ours.markers)
    return recall.reaches(position, taken) or (deepest > position and recall.reaches(position, {deepest: SHORT_TTL}))
