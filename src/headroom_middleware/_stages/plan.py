"""What is done to one readable request: which edits, and the body that results."""

from msgspec import Struct

from .._model.chain import Chain
from .._model.prompt import LONG_TTL
from .._model.settings import Settings
from .._wire.writer import write_body
from . import cache_key
from .placement.adaptive import place_adaptive, place_breakpoints
from .placement.cuts import Cut
from .placement.fixed import fixed_wishes
from .placement.marker import Sites, Wish
from .recall import Reuse


class Plan(Struct):
    body: bytes | None = None  # None if there is no edit
    edits: tuple[str, ...] = ()
    markers: dict[int, Wish] = {}  # ours, by position
    write_points: dict[int, int] = {}  # lifetimes by position, whoever asked for them
    chooser: str = "observe"  # whose choice the markers were


def plan_unedited(chain: Chain, chooser: str) -> Plan:
    rules, plan = chain.rules, Plan(chooser=chooser)
    if theirs := chain.client_markers():
        plan.chooser, plan.write_points = "client", {each.covers - 1: each.lifetime for each in theirs if each.covers}
    if rules.style == "breakpoints":
        implicit = [chain.tail] if rules.implicit_write else []
        plan.chooser = plan.chooser if rules.implicit_write else "client"  # even if it chose to cache nothing
        plan.write_points = dict.fromkeys([*plan.write_points, *implicit], rules.lifetime)
    return plan


def plan_edits(
    reuse: Reuse, cuts: list[Cut], sites: Sites, settings: Settings, paused: set[str], session: str | None
) -> Plan:
    chain = reuse.chain
    api, prompt, call = chain.api, chain.prompt, chain.prompt.call
    plan = plan_unedited(chain, "middleware")
    edits = prompt.tools.edits if prompt.tools and chain.tools is prompt.tools.stable else ()
    marking, long_end = chain.rules.style, -1
    if plan.chooser != "client" and marking not in paused and api.may_mark(call.model):
        plan.markers, long_end = _place(reuse, cuts, sites, settings, paused)

    lifetimes, fields = dict.fromkeys(plan.markers, chain.rules.lifetime), {}
    if lifetimes:
        edits += (marking,)
        if min(lifetimes) <= long_end:
            lifetimes |= {position: LONG_TTL for position in lifetimes if position <= long_end}
            edits += ("long_ttl",)
        plan.write_points |= lifetimes
        if sites.top_level in lifetimes:
            fields[api.marker_field] = api.marker(lifetimes.pop(sites.top_level))
        for position in lifetimes:
            if chain.blocks[position].carrier == "string":
                edits += ("respelled",)
                break

    keyed = settings.cache_key != "off" and "cache_key" not in paused
    keyed = keyed and api.takes_cache_key(call.model, call.provider, settings.cache_key == "always")
    if keyed and (key := cache_key.cache_key(prompt, chain.tools, session)):
        fields[cache_key.FIELD] = b'"%b"' % key.encode()
        edits += ("cache_key",)
    if edits:
        plan.edits, plan.body = edits, write_body(chain, lifetimes, fields)
    return plan


def _place(
    reuse: Reuse, cuts: list[Cut], sites: Sites, settings: Settings, paused: set[str]
) -> tuple[dict[int, Wish], int]:
    """The markers, and the last position that is kept for an hour."""
    chain = reuse.chain
    match chain.rules.style, settings.placement:
        case "markers", "adaptive":
            long_allowed = settings.max_ttl == "1h" and "long_ttl" not in paused
            return place_adaptive(reuse, cuts, sites, settings.stable_history, long_allowed)
        case "markers", "fixed":
            return sites.grant(fixed_wishes(chain, settings.stable_history), len(chain.blocks)), -1
        case "breakpoints", "adaptive":
            return place_breakpoints(reuse, cuts, sites), -1
    return {}, -1
