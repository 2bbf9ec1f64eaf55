"""One order, and one spelling, for a list of tools."""

from hashlib import sha256

import msgspec
from msgspec import Struct

from .._model.api import Api
from .._model.json import Json, UnreadableError, expect
from .schema_order import sort_tool_keys
from .splice import encode, encode_sorted

# A decimal stays the text that it was, so that no float rounds it.
_parse_exactly = msgspec.json.Decoder(float_hook=msgspec.Raw).decode

# Where a definition has no others, its schema is its only nested value, and every key may be sorted at once.
_USUAL_KEYS = frozenset({"type", "name", "description", "strict", "input_schema", "parameters"})
_SCHEMA_TYPES, _FLAG_TYPES = (dict, type(None)), (bool, type(None))


class ToolPolicy(Struct, frozen=True):
    sort_tools: bool
    sort_schemas: str


class StableTool(Struct, order=True, gc=False):
    """Sorts as the tools should: by name, then by content."""

    name: str
    digest: bytes  # the same for every key order
    stable: bytes
    position: int


def stabilize(api: Api, tool: Json, definition: Json, position: int, policy: ToolPolicy, forced: bool) -> StableTool:
    name, schema, strict = definition.get("name", ""), definition.get(api.schema_key), definition.get("strict")
    if not tool or type(name) is not str or type(schema) not in _SCHEMA_TYPES or type(strict) not in _FLAG_TYPES:
        raise UnreadableError("wrong_shape")
    if tool.get("type") == "namespace":
        tool = definition = {**tool, "tools": _stable_members(api, expect(tool.get("tools"), list), policy)}
    stable = canonical = encode_sorted(tool)

    keep_properties = forced or policy.sort_schemas == "keep_properties" or api.is_strict(strict)
    if policy.sort_schemas == "off":
        stable = encode(tool)
    elif keep_properties or not _USUAL_KEYS.issuperset(definition) or (tool is not definition and len(tool) > 2):
        stable = encode(sort_tool_keys(tool, definition, api.schema_key, keep_properties))
    return StableTool(name, sha256(canonical).digest(), stable, position)


def _stable_members(api: Api, tools: list[Json], policy: ToolPolicy) -> list[Json]:
    members = [
        stabilize(api, tool, api.tool_definition(expect(tool, dict)), position, policy, forced=False)
        for position, tool in enumerate(tools)
    ]
    return [_parse_exactly(member.stable) for member in (sorted(members) if policy.sort_tools else members)]
