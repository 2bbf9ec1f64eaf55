"""Write our edits into the body."""

from .._model.chain import Chain
from .._model.json import Slot
from .._model.prompt import Block
from .splice import Edit, apply, last_member_slot, member_slot, members, objects


def write_body(chain: Chain, markers: dict[int, int], fields: dict[str, bytes]) -> bytes:
    """The body with the chain's tools, markers of these lifetimes by position, and these top-level fields."""
    api, prompt = chain.api, chain.prompt
    tools: bytes | memoryview | None
    tools = prompt.tools.stable_bytes if prompt.tools and chain.tools is prompt.tools.stable else None
    edits: list[Edit] = []
    for position, ttl in markers.items():
        block, marker = chain.blocks[position], api.marker(ttl)
        if position >= chain.system_start:
            origin = prompt.system_span[0] if block.message is None else prompt.history_start
            slot = block.slot = block.slot or _find_slot(chain, block, origin)
        else:
            assert chain.tools is not None and chain.tools.slot is not None  # noqa: PT018
            origin, slot = prompt.tools_span[0], chain.tools.slot
            if tools:
                view = memoryview(tools)
                edits.append((origin, origin, view[: slot.start]))
                edits.append((origin, origin, slot.template % marker))
                tools = view[slot.end :]
                continue
        edits.append((origin + slot.start, origin + slot.end, slot.template % marker))
        if slot.opening:
            at, opening = slot.opening
            edits.append((origin + at, origin + at, opening))
    if tools:
        edits.append((*prompt.tools_span, tools))
    for key, value in fields.items():
        find = member_slot if key in prompt.call.fields else last_member_slot
        slot = find(prompt.parsed, (0, len(prompt.parsed)), key)
        edits.append((slot.start, slot.end, slot.template % value))
    return apply(prompt.body, edits)


def _find_slot(chain: Chain, block: Block, origin: int) -> Slot:
    prompt, field = chain.prompt, chain.api.marker_field
    data, content = prompt.parsed, prompt.system_span
    if block.message is not None:
        message = prompt.history.messages[block.message]
        span = origin + message.start, origin + message.end
        if block.carrier == "message":
            return member_slot(data, span, field, origin)
        # The usual case needs no parsing: the message ends with its content, and the content with this block.
        is_last = message.plain and prompt.history.blocks[message.blocks_end - 1] is block
        if is_last and data.endswith(b"}]}", *span):
            return last_member_slot(data, (span[0], span[1] - 2), field, origin)
        content = members(data, span)["content"]
    if block.part is not None:
        return member_slot(data, objects(data, content)[block.part][:2], field, origin)
    opening = content[0] - origin, b'[{"type":"%b","text":' % chain.api.text_type.encode()
    return Slot(content[1] - origin, content[1] - origin, b',"%b":%%b}]' % field.encode(), opening)
