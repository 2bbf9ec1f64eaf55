"""Record what a request leaves in the provider's cache: first as assumed, then as its usage corrects that."""

from .._model.prompt import LONG_TTL
from .._model.records import Link, Visit
from .._model.usage import Usage
from .recall import Reuse

_NEW_BLOCKS = 4  # remembered at each end of what is new
_POPULAR = 8  # uses after which a prefix counts as busy, whoever sends it
_FOREVER = 2**31
_NEVER_SEEN = Link(0.0, uses=0)


def record(
    reuse: Reuse, markers: dict[int, int], chooser: str, visits: dict[int, Visit], busy: bool
) -> list[tuple[int, Link]]:
    """Record this request, and return the earlier uses that it followed. `markers` are lifetimes by position."""
    chain, now, links, table = reuse.chain, reuse.now, reuse.links, reuse.table
    read = reuse.live
    if read >= 0 and not reuse.reaches(read, markers):
        held = (at for at, link in links.items() if at < read and link.lifetime)
        read = max((at for at in held if reuse.reaches(at, markers)), default=-1)
    # An entry lasts no longer than the history that it was built on.
    longest = links[read].lifetime if read >= chain.head else _FOREVER
    unmarked = chain.rules.lifetime if chain.rules.style == "automatic" else 0
    new = range(max(reuse.seen + 1, chain.head), len(chain.blocks))
    remembered = new[-reuse.open_ends :] if reuse.continues else (*new[:_NEW_BLOCKS], *new[-_NEW_BLOCKS:])

    followed = []
    if reuse.routine and read == reuse.seen and not links[read].visit:  # only what is new will be looked for
        table.demote(reuse.sought[read])
        positions = {*remembered, *filter(new.__contains__, markers)}
    else:
        positions = {*chain.head_ends, *links, *remembered, *markers, *visits}
    for at in positions:
        key = reuse.sought.get(at) or chain.link(at)
        old = table.get(key) or _NEVER_SEEN  # read again: a parallel request may have come in since
        lifetime, cached = old.lifetime, old.cached_at
        if now - cached > lifetime:
            lifetime = 0
        if lifetime and at <= read:
            cached = now
        elif ttl := markers.get(at, unmarked):
            lifetime, cached = min(ttl, longest), now
        link = Link(now, old.uses + 1, lifetime, cached, "", old.tokens, old.exact, visits.get(at), at == chain.tail)
        link.forked = now if reuse.forks and at < chain.head else old.forked
        if not lifetime:
            link.unmarked_by = chooser
        reuse.written[at] = link
        table.put(key, link, old.uses >= _POPULAR or (busy and not chain.head <= at <= reuse.seen))
        if old.visit and at in links:
            followed.append((at, old))
    return followed


def correct(reuse: Reuse, usage: Usage, markers: dict[int, int], missed: bool) -> None:
    """Let the provider's counts overrule what `record` assumed."""
    rules, written = reuse.chain.rules, reuse.written
    if usage.input is None or usage.several_passes or not written:
        return
    read, last, marks = usage.read or 0, len(reuse.chain.blocks) - 1, rules.style != "automatic"
    counted = {last: usage.input}
    if usage.write and marks:
        if not markers:  # the gateway behind us marks requests itself
            written[last].lifetime = LONG_TTL if usage.long_write else rules.lifetime
            written[last].cached_at = reuse.now
        elif max(markers) > reuse.live or missed:
            counted[max(markers)] = read + usage.write
    # Had a marker past the minimum arrived, the provider would have read or written.
    dropped = usage.write == usage.read == 0 and rules.style == "markers" and bool(markers)
    dropped = dropped and reuse.tokens(max(markers), usage)[0] >= 1.5 * rules.minimum
    # With turns that we never saw, the read may have gone past our entry, and so not measure it.
    if read and marks and reuse.live >= 0 and not missed:
        guess, exact = reuse.tokens(reuse.live, usage)
        if not exact and read >= guess / 2 and (read <= guess or not reuse.turns_since):
            counted.setdefault(reuse.live, read)

    for at, link in written.items():
        if at in counted:
            link.tokens, link.exact = counted[at], True
        elif not link.tokens:
            link.tokens = reuse.tokens(at, usage)[0]
        if dropped:
            link.lifetime, link.unmarked_by = 0, "gateway"
        elif missed and marks and link.tokens > read:
            link.lifetime = markers.get(at, 0)
        if link.tokens < rules.minimum and (link.exact or link.tokens < rules.minimum / 2):
            link.lifetime = 0
