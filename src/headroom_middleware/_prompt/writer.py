"""Write our edits into the body."""

from .chain import Chain
from .model import Block, Carrier
from .splice import Edit, Span, apply, elements, members, set_member


class BodyWriter:
    def __init__(self, chain: Chain) -> None:
        self._chain, self._prompt, self._api = chain, chain.prompt, chain.api
        self._edits: list[Edit] = []
        tools = chain.prompt.tools
        self._tools = tools.stable_bytes if tools and chain.tools is tools.stable else None

    def set_field(self, key: str, value: bytes) -> None:
        prompt = self._prompt
        self._edits.append(set_member(prompt.parsed, (0, len(prompt.parsed)), key, value, prompt.spans))

    def mark(self, position: int, ttl: int) -> None:
        marker = self._api.marker(ttl)
        if position < self._chain.system_start:
            self._mark_tools(marker)
        else:
            self._mark_block(self._chain.blocks[position], marker)

    def body(self) -> bytes:
        replaced = [(*self._prompt.spans["tools"], self._tools)] if self._tools else []
        return apply(self._prompt.body, self._edits + replaced)

    def _mark_tools(self, marker: bytes) -> None:
        layout, field = self._chain.tools, self._api.marker_field
        assert layout is not None and layout.anchor is not None  # noqa: PT018
        if self._tools:
            self._tools = apply(self._tools, [set_member(self._tools, layout.anchor, field, marker)])
        else:
            origin = self._prompt.spans["tools"][0]
            anchor = origin + layout.anchor[0], origin + layout.anchor[1]
            self._edits.append(set_member(self._prompt.parsed, anchor, field, marker))

    def _mark_block(self, block: Block, marker: bytes) -> None:
        api, data, field = self._api, self._prompt.parsed, self._api.marker_field
        if block.message is None:
            content = self._prompt.spans[api.system_field or ""]
        else:
            message = self._message_span(block.message)
            if block.carrier is Carrier.MESSAGE:
                self._edits.append(set_member(data, message, field, marker))
                return
            content = members(data, message)["content"]
        if block.part is None:
            start, end = content
            self._edits.append((start, start, b'[{"type":"%b","text":' % api.text_type.encode()))
            self._edits.append((end, end, b',"%b":%b}]' % (field.encode(), marker)))
        else:
            self._edits.append(set_member(data, elements(data, content)[block.part], field, marker))

    def _message_span(self, index: int) -> Span:
        origin, message = self._prompt.spans[self._api.history_field][0], self._prompt.history.messages[index]
        return origin + message.start, origin + message.end
