"""Read a tool list, and work out its stable form once for all the requests that send it."""

from hashlib import sha256
from itertools import accumulate

import msgspec

from .._model.api import Api
from .._model.json import UnreadableError
from .._model.prompt import OPENING_BYTES, SHORT_DIGEST_BYTES, Toolbox, ToolLayout
from .._model.records import ToolDigest
from .splice import apply, encode, member_slot, objects
from .tool_order import StableTool, ToolPolicy, stabilize

# For digests only: 1e-05 and 0.00001 are one number to the provider.
_parse_decimals = msgspec.json.Decoder(float_hook=float).decode


class _ToolList:
    """The tools as sent, parsed one at a time so that a long list is never held in parsed form."""

    def __init__(self, api: Api, raw: bytes, policy: ToolPolicy, forcing: bool) -> None:
        self._api, self._has_decimals = api, False
        self.places = objects(raw, (0, len(raw)))
        self.tools: list[StableTool] = []
        self.compact: list[bytes] = []  # without white space or markers
        self.markers: list[int] = []
        self.deferred: set[int] = set()  # these lie outside the prefix
        self._unmarkable: set[int] = set()

        parse_tool = msgspec.json.Decoder(dict, float_hook=self._keep_decimal).decode
        forced = forcing and len(self.places) == 1
        for position, (start, end, text) in enumerate(self.places):
            tool = parse_tool(text)
            definition = api.tool_definition(tool)
            for holder in (tool,) if tool is definition else (tool, definition):
                if holder.get("cache_control") is not None:
                    self.markers.append(api.marker_ttl(holder.pop("cache_control")))
                if holder.get("defer_loading"):
                    self.deferred.add(position)
            if not api.can_mark_tool(tool):
                self._unmarkable.add(position)
            self.compact.append(compact := encode(tool))
            # Writing a tool anew would drop a repeated key, and with it a colon.
            if len(compact) != end - start and not self.markers and _colons(raw[start:end]) != _colons(compact):
                raise UnreadableError("duplicate_keys")
            self.tools.append(stabilize(api, tool, definition, position, policy, forced))

    def _keep_decimal(self, text: str) -> msgspec.Raw:
        self._has_decimals = True
        return msgspec.Raw(text)  # so that no float rounds it

    def layout(self, order: list[StableTool], forms: list[bytes], data: bytes, starts: list[int]) -> ToolLayout:
        """`forms` are the tools in this order, compact. In `data` they begin at `starts`."""
        prefix = forms
        if self.deferred:
            prefix = [form for tool, form in zip(order, forms, strict=True) if tool.position not in self.deferred]
        digest, opening = sha256(), b""
        for form in prefix:
            digest.update(encode(_parse_decimals(form)) if self._has_decimals else form)
            if len(opening) < OPENING_BYTES:
                opening += form[: OPENING_BYTES - len(opening)]
        slot = None
        for at in reversed(range(len(order))):
            if order[at].position not in self.deferred and order[at].position not in self._unmarkable:
                end = data.rindex(b"}", 0, starts[at + 1] if at + 1 < len(starts) else None) + 1
                slot = member_slot(data, (starts[at], end), self._api.marker_field)
                break
        return ToolLayout(digest.digest()[:12], opening, slot)


def read_tools(api: Api, raw: bytes, policy: ToolPolicy, forcing: bool, masked: bool) -> Toolbox | None:
    sent = _ToolList(api, raw, policy, forcing)
    tools, places = sent.tools, sent.places
    if not tools:
        return None
    sent_layout = stable_layout = sent.layout(tools, sent.compact, raw, [start for start, _, _ in places])
    in_prefix = [tool for tool in tools if tool.position not in sent.deferred]
    marks = [
        ToolDigest(sha256(t.name.encode()).digest()[:SHORT_DIGEST_BYTES], t.digest[:SHORT_DIGEST_BYTES], t.position)
        for t in in_prefix
    ]
    size = sum([len(tool.stable) for tool in in_prefix])

    left_alone = "client_marker" if sent.markers else "lone_surrogate" if masked else None
    order = sorted(tools) if policy.sort_tools else tools
    edits: tuple[str, ...] = ()
    if not left_alone:
        edits += ("tool_order",) * (order != tools)
        edits += ("schema_order",) * ([tool.stable for tool in tools] != sent.compact)
    sent.compact.clear()
    stable_bytes = None
    if edits:
        forms = [tool.stable for tool in order]
        if "schema_order" in edits:
            stable_bytes = b"".join([b"[", *[piece for form in forms for piece in (b",", form)][1:], b"]"])
            starts = list(accumulate([len(form) + 1 for form in forms[:-1]], initial=1))
        else:  # keep the client's spelling, so that the one list that was already in order gives the same bytes
            moves = zip(places, order, strict=True)
            stable_bytes = apply(
                raw, [(start, end, memoryview(places[tool.position][2])) for (start, end, _), tool in moves]
            )
            starts = [start for start, _, _ in objects(stable_bytes, (0, len(stable_bytes)))]
        stable_layout = sent.layout(order, forms, stable_bytes, starts)
    return Toolbox(sent_layout, stable_layout, stable_bytes, edits, left_alone, marks, size, sent.markers)


def _colons(text: bytes) -> int:
    return text.count(b":") + text.count(b"\\u003a") + text.count(b"\\u003A")
