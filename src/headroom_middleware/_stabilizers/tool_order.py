"""One order, and one spelling, for a list of tools."""

from hashlib import sha256
from typing import NamedTuple

import msgspec

from .._apis.base import Api
from .._prompt.model import Json
from .._prompt.splice import expect
from .schema_order import has_only_schema, sort_tool_keys

_encode = msgspec.json.Encoder().encode
_encode_sorted = msgspec.json.Encoder(order="sorted").encode

# A decimal stays the text that it was, so that no float rounds it.
parse_exactly = msgspec.json.Decoder(float_hook=msgspec.Raw).decode


class ToolPolicy(NamedTuple):
    sort_tools: bool
    sort_schemas: str


class StableTool(NamedTuple):
    """Sorts as the tools should: by name, then by content."""

    name: str
    digest: bytes  # the same for every key order
    stable: bytes
    sent: bytes  # compact, in the order sent
    position: int


def stabilize(api: Api, tool: Json, position: int, policy: ToolPolicy, forced: bool) -> StableTool:
    definition = api.tool_definition(expect(tool, dict))
    name = expect(definition.get("name", ""), str)
    if definition.get(api.schema_key) is not None:
        expect(definition[api.schema_key], dict)
    sent = _encode(tool)
    if tool.get("type") == "namespace":
        tool = definition = {**tool, "tools": _stable_members(api, expect(tool.get("tools"), list), policy)}
    canonical = _encode_sorted(tool)

    keep_properties = forced or policy.sort_schemas == "keep_properties" or api.is_strict(definition)
    if policy.sort_schemas == "off":
        stable = _encode(tool)
    elif (
        keep_properties or not has_only_schema(definition, api.schema_key) or (tool is not definition and len(tool) > 2)
    ):
        stable = _encode(sort_tool_keys(tool, definition, api.schema_key, keep_properties))
    else:
        stable = canonical
    return StableTool(name, sha256(canonical).digest(), stable, sent, position)


def _stable_members(api: Api, tools: list[Json], policy: ToolPolicy) -> list[Json]:
    members = [stabilize(api, tool, position, policy, forced=False) for position, tool in enumerate(tools)]
    return [parse_exactly(member.stable) for member in (sorted(members) if policy.sort_tools else members)]
