"""What is done to one readable request: which edits, and the body that results."""

from msgspec import Struct

from ._detectors.reuse import Reuse
from ._placement.adaptive import place_adaptive, place_breakpoints
from ._placement.cuts import Cut
from ._placement.fixed import place_fixed
from ._placement.marker import Marker, Sites
from ._prompt.chain import Chain
from ._prompt.model import LONG_TTL, SHORT_TTL, Carrier
from ._prompt.writer import BodyWriter
from ._settings import Settings
from ._stabilizers import cache_key


class Plan(Struct):
    body: bytes | None = None  # None if there is no edit
    edits: tuple[str, ...] = ()
    markers: list[Marker] = []  # ours
    write_points: dict[int, int] = {}  # lifetimes by position, whoever asked for them
    declined: list[tuple[int, float]] = []  # the cuts left unmarked, and how likely each is to come back soon
    chooser: str = "observe"  # whose choice the markers were


def sites_for(chain: Chain, settings: Settings, paused: set[str]) -> Sites:
    return Sites(chain, settings.respell_strings and "respelled" not in paused, chain.api.top_level_marker)


def plan_unedited(chain: Chain, chooser: str) -> Plan:
    rules, theirs = chain.prompt.rules, chain.client_markers()
    points = {position: ttl for position, ttl in theirs if position >= 0}
    if rules.style == "breakpoints":
        points = dict.fromkeys([*points, chain.tail] if rules.implicit_write else points, rules.lifetime)
    return Plan(write_points=points, chooser="client" if theirs else chooser)


def plan_edits(
    reuse: Reuse, cuts: list[Cut], sites: Sites, settings: Settings, paused: set[str], session: str | None
) -> Plan:
    chain = reuse.chain
    api, prompt = chain.api, chain.prompt
    plan, writer = plan_unedited(chain, "middleware"), BodyWriter(chain)
    edits = list(prompt.tools.edits) if prompt.tools and chain.tools is prompt.tools.stable else []

    marking = "markers" if prompt.rules.style == "markers" else "breakpoints"
    if plan.chooser != "client" and marking not in paused and api.may_mark(prompt.model, prompt.fields):
        plan.markers = _place(reuse, cuts, sites, settings, paused)
        if marking == "markers":
            marked_to = plan.markers[-1].position if plan.markers else -1
            plan.declined = [(at, habit.chance(SHORT_TTL)) for at, _, habit in cuts if habit and at > marked_to]
    for position, ttl, _, _ in plan.markers:
        plan.write_points[position] = ttl
        if position == sites.top_level:
            writer.set_field(api.marker_field, api.marker(ttl))
        else:
            writer.mark(position, ttl)
    if plan.markers:
        edits.append(marking)
        if plan.markers[0].ttl == LONG_TTL:
            edits.append("long_ttl")
        if any(chain.blocks[at].carrier is Carrier.STRING and at != sites.top_level for at, *_ in plan.markers):
            edits.append("respelled")

    keyed = settings.cache_key != "off" and "cache_key" not in paused
    if keyed and api.takes_cache_key(prompt.model, prompt.provider, settings.cache_key == "always"):
        key = cache_key.cache_key(prompt, chain.tools, session)
        if key:
            writer.set_field(cache_key.FIELD, b'"%b"' % key.encode())
            edits.append("cache_key")
    if edits:
        plan.edits, plan.body = tuple(edits), writer.body()
    return plan


def _place(reuse: Reuse, cuts: list[Cut], sites: Sites, settings: Settings, paused: set[str]) -> list[Marker]:
    match reuse.chain.prompt.rules.style, settings.placement:
        case "markers", "adaptive":
            long_allowed = settings.max_ttl == "1h" and "long_ttl" not in paused
            return place_adaptive(reuse, cuts, sites, settings.stable_history, long_allowed)
        case "markers", "fixed":
            return place_fixed(reuse.chain, sites, settings.stable_history)
        case "breakpoints", "adaptive":
            return place_breakpoints(reuse, cuts, sites)
    return []
