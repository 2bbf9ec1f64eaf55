"""Choose the edits of one readable request."""

from .._model.chain import Chain
from .._model.plan import Outlook, Plan
from .._model.prompt import LONG_TTL
from .._model.recall import Recall
from .._model.request import Policy, Request
from . import cache_key
from .placement.adaptive import Placement, place_adaptive, place_breakpoints
from .placement.fixed import fixed_wishes
from .placement.sites import Sites


def decide(request: Request, recall: Recall, outlook: Outlook, policy: Policy) -> Plan:
    chain = recall.chain
    as_sent = _as_sent(chain, "observe" if policy.hands_off else "middleware")
    if policy.hands_off:
        return as_sent
    api, tools, style = chain.api, chain.prompt.tools, chain.rules.style
    edits = tools.edits if tools and chain.tools is tools.stable else ()

    sites, placement = Sites(chain, policy), Placement()
    if as_sent.chooser != "client" and style not in policy.paused and api.may_mark(chain.prompt.call.model):
        placement = _place(recall, outlook, sites, policy)
    ours = {at: LONG_TTL if at < placement.long_blocks else chain.rules.lifetime for at in placement.markers}
    block_markers, fields = dict(ours), {}
    if sites.top_level in block_markers:
        fields[api.marker_field] = api.marker(block_markers.pop(sites.top_level))
    if ours:
        edits += (style,)
        if min(ours) < placement.long_blocks:
            edits += ("long_ttl",)
        if "string" in [chain.blocks[at].carrier for at in block_markers]:
            edits += ("respelled",)

    if key := _cache_key(request, chain, policy):
        fields[cache_key.FIELD] = b'"%b"' % key.encode()
        edits += ("cache_key",)

    declined = []
    if as_sent.chooser == "middleware" and style == "markers":
        marked_blocks = max(ours) + 1 if ours else 0
        declined = [cut for cut in outlook.cuts if cut.habit and cut.position >= marked_blocks]
    return Plan(as_sent.chooser, as_sent.lifetimes | ours, edits, placement.markers, block_markers, fields, declined)


def _as_sent(chain: Chain, chooser: str) -> Plan:
    """What the request asks of the cache by itself. `chooser` is whose choice it is if that is nothing."""
    rules, lifetimes = chain.rules, {}
    if theirs := chain.client_markers():
        chooser = "client"
        lifetimes = {marker.covers - 1: marker.lifetime for marker in theirs if marker.covers}
    if rules.style == "breakpoints":
        lifetimes = dict.fromkeys(lifetimes, rules.lifetime)
        if rules.implicit_write:
            lifetimes[chain.tail] = rules.lifetime
        else:
            chooser = "client"  # even if it chose to cache nothing
    return Plan(chooser, lifetimes)


def _place(recall: Recall, outlook: Outlook, sites: Sites, policy: Policy) -> Placement:
    chain, settings = recall.chain, policy.settings
    match chain.rules.style, settings.placement:
        case "markers", "adaptive":
            long_allowed = settings.max_ttl == "1h" and "long_ttl" not in policy.paused
            return place_adaptive(recall, outlook.cuts, sites, settings.stable_history, long_allowed)
        case "markers", "fixed":
            return Placement(sites.grant(fixed_wishes(chain, settings.stable_history), len(chain.blocks)))
        case "breakpoints", "adaptive":
            return place_breakpoints(recall, outlook.cuts, sites)
    return Placement()


def _cache_key(request: Request, chain: Chain, policy: Policy) -> str | None:
    call, setting = chain.prompt.call, policy.settings.cache_key
    if setting == "off" or "cache_key" in policy.paused:
        return None
    if not chain.api.takes_cache_key(call.model, call.provider, setting == "always"):
        return None
    return cache_key.cache_key(chain.prompt, chain.tools, request.session)
