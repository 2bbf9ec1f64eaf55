"""Read a tool list, and work out its stable form once for all the requests that send it."""

from hashlib import sha256

from .._apis.base import Api
from .._stabilizers.tool_order import StableTool, ToolPolicy, parse_exactly, stabilize
from .model import MARK_BYTES, OPENING_BYTES, Toolbox, ToolLayout
from .splice import Span, UnreadableError, apply, elements, expect, member_slot


def read_tools(api: Api, raw: bytes, policy: ToolPolicy, forcing: bool, masked: bool) -> Toolbox | None:
    spans = elements(raw, (0, len(raw)))
    forced = forcing and len(spans) == 1
    tools: list[StableTool] = []
    markers: list[int] = []
    deferred: set[int] = set()  # these lie outside the prefix
    markable: set[int] = set()
    for position, (start, end) in enumerate(spans):
        tool = expect(parse_exactly(raw[start:end]), dict)
        definition = api.tool_definition(tool)
        for holder in (tool, definition):
            if holder.get("cache_control") is not None:
                markers.append(api.marker_ttl(holder.pop("cache_control")))
        tools.append(stable := stabilize(api, tool, position, policy, forced))
        # Writing a tool anew would drop a repeated key, and with it a colon.
        if not markers and len(stable.sent) != end - start and _colons(raw[start:end]) != _colons(stable.sent):
            raise UnreadableError("duplicate_keys")
        if tool.get("defer_loading") or definition.get("defer_loading"):
            deferred.add(position)
        elif api.can_mark_tool(tool):
            markable.add(position)
    if not tools:
        return None

    def layout(order: list[StableTool], forms: list[bytes], data: bytes, places: list[Span]) -> ToolLayout:
        prefix = b"".join(form for tool, form in zip(order, forms, strict=True) if tool.position not in deferred)
        last = next((slot for slot in reversed(range(len(order))) if order[slot].position in markable), None)
        slot = None if last is None else member_slot(data, places[last], api.marker_field)
        return ToolLayout(sha256(prefix).digest()[:12], prefix[:OPENING_BYTES], slot)

    sent = stable_layout = layout(tools, [tool.sent for tool in tools], raw, spans)
    left_alone = "client_marker" if markers else "lone_surrogate" if masked else None
    order = sorted(tools) if policy.sort_tools else tools
    edits: tuple[str, ...] = ()
    stable_bytes = None
    if not left_alone:
        edits += ("tool_order",) if order != tools else ()
        edits += ("schema_order",) if any(tool.stable != tool.sent for tool in tools) else ()
    if edits:
        forms = [tool.stable for tool in order]
        if "schema_order" in edits:
            stable_bytes = b"[%b]" % b",".join(forms)
        else:  # keep the client's spelling, so that the one list that was already in order gives the same bytes
            moves = zip(spans, order, strict=True)
            stable_bytes = apply(raw, [(*slot, raw[slice(*spans[tool.position])]) for slot, tool in moves])
        stable_layout = layout(order, forms, stable_bytes, elements(stable_bytes, (0, len(stable_bytes))))

    in_prefix = [tool for tool in tools if tool.position not in deferred]
    marks = [(sha256(t.name.encode()).digest()[:MARK_BYTES], t.digest[:MARK_BYTES], t.position) for t in in_prefix]
    size = sum(len(tool.sent) for tool in in_prefix)
    return Toolbox(sent, stable_layout, stable_bytes, edits, left_alone, marks, size, markers)


def _colons(text: bytes) -> int:
    return text.count(b":") + text.count(b"\\u003a") + text.count(b"\\u003A")
