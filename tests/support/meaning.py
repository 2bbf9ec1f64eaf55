"""Judge whether a forwarded body means what the sent one did. It shares no code with the middleware.

Allowed: another order of tools, another order of a tool's own keys and of those in its input schema, added cache
fields, and a string respelled as one marked text block. All else must be equal, key order included.
"""

import json
import re
from collections import Counter
from dataclasses import dataclass
from decimal import Decimal

_MARKER_FIELDS = ("cache_control", "prompt_cache_breakpoint", "cachePoint")
_SCHEMA_FIELDS = ("input_schema", "inputSchema", "parameters", "parametersJsonSchema", "parameters_json_schema")
_POINT_SITE = re.compile(r"system|toolConfig\.tools|messages\[\d+]\.content")
_MARKER_SITE = re.compile(r"|(tools|system|messages|input)\[\d+]|(messages|input)\[\d+]\.content\[\d+]")
_RESPELLABLE = re.compile(r"system|(messages|input)\[\d+]\.content")
_FREE_FORM = re.compile(
    r".+\.(input|args|json|response|input_schema|parameters|input_examples|output_schema|schema)|metadata"
)


@dataclass(frozen=True)
class _Number:
    """Unlike Python's own numbers, never equal to a boolean and never rounded."""

    value: Decimal
    whole: bool


def marker_paths(value, path=""):
    """The objects that hold a marker, in the order written. The body itself is ""."""
    if isinstance(value, list):
        return [found for index, item in enumerate(value) for found in marker_paths(item, f"{path}[{index}]")]
    if not isinstance(value, dict) or _FREE_FORM.fullmatch(path):
        return []
    nested = [found for key, item in value.items() for found in marker_paths(item, _join(path, key))]
    return nested + [path for field in _MARKER_FIELDS if value.get(field) is not None]


def assert_same_meaning(sent, forwarded):
    if sent == forwarded:
        return
    before, after = _load(sent), _load(forwarded)
    theirs = marker_paths(before)
    if theirs:
        assert len(marker_paths(after)) == len(theirs), "a marker was added beside the client's, or one was lost"
    else:
        assert len(marker_paths(after)) <= 4, "too many markers"
    if before.get("prompt_cache_key") is None:
        before.pop("prompt_cache_key", None)
        assert len(after.pop("prompt_cache_key", None) or "") <= 64, "the cache key is too long"
    if not theirs:
        after = _without_points(after)
    holders = [body["toolConfig"] if "tools" in (body.get("toolConfig") or ()) else body for body in (before, after)]
    if holders[0].get("tools") and not any(path.startswith("tool") for path in theirs):
        choice = holders[0].get("tool_choice", holders[0].get("toolChoice"))
        is_gemini = "contents" in before or "gemini" in str(before.get("model"))
        ordered = is_gemini or (len(holders[0]["tools"]) == 1 and _forces(choice))
        old, new = (_tool_set(holder["tools"], ordered, "input" in before) for holder in holders)
        assert old == new, "the tools differ"
        holders[0]["tools"] = holders[1]["tools"] = None
    _compare(before, after, "", may_mark=not theirs)


def _without_points(value, path=""):
    """Converse's markers are elements of a list, and each must follow a block."""
    if isinstance(value, dict):
        return {key: _without_points(item, _join(path, key)) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    if _POINT_SITE.fullmatch(path):
        points = [at for at, item in enumerate(value) if isinstance(item, dict) and list(item) == ["cachePoint"]]
        assert not any(at == 0 or at - 1 in points for at in points), f"a point in {path} follows no block"
        return [item for at, item in enumerate(value) if at not in points]
    return [_without_points(item, f"{path}[{index}]") for index, item in enumerate(value)]


def _load(raw):
    return json.loads(
        raw.decode(),
        parse_int=lambda digits: _Number(Decimal(digits), whole=True),
        parse_float=lambda digits: _Number(Decimal(digits), whole=False),
        object_pairs_hook=_without_repeats,
    )


def _without_repeats(pairs):
    assert len(dict(pairs)) == len(pairs), "an edited body repeats a key"
    return dict(pairs)


def _join(path, key):
    return f"{path}.{key}" if path else key


def _compare(before, after, path, may_mark):
    if isinstance(before, str) and isinstance(after, list) and _RESPELLABLE.fullmatch(path):
        assert marker_paths(after), f"{path} was respelled for no marker"
        before = [{"type": "input_text" if path.startswith("input") else "text", "text": before}]
    assert type(before) is type(after), f"{path} changed type"
    if isinstance(before, dict):
        added = _MARKER_FIELDS if may_mark and _MARKER_SITE.fullmatch(path) else ()
        keys = [key for key in before if key not in added]
        assert keys == [key for key in after if key not in added], f"the keys of {path or 'the body'} differ"
        for key in keys:
            _compare(before[key], after[key], _join(path, key), may_mark)
    elif isinstance(before, list):
        assert len(before) == len(after), f"{path} changed length"
        for index, pair in enumerate(zip(before, after, strict=True)):
            _compare(*pair, f"{path}[{index}]", may_mark)
    else:
        assert before == after, f"{path} changed"


def _forces(choice):
    if isinstance(choice, dict):
        allowed = choice.get("allowed_tools")
        mode = (allowed if isinstance(allowed, dict) else choice).get("mode")
        return (
            choice.get("type") in ("tool", "any", "function", "custom")
            or mode == "required"
            or "any" in choice
            or "tool" in choice
        )
    return choice in ("required", "any")


def _tool_set(tools, forced, strict_by_default):
    tools = [tools] if isinstance(tools, dict) else tools
    return frozenset(Counter(_tool(tool, forced, strict_by_default) for tool in tools).items())


def _tool(tool, forced, strict_by_default):
    strict = strict_by_default if tool.get("strict") is None else tool["strict"]
    members = {}
    for key, value in tool.items():
        if key in ("function", "custom", "toolSpec", "systemTool"):
            members[key] = _tool(value, forced, strict_by_default)
        elif key == "tools" and tool.get("type") == "namespace":
            members[key] = _tool_set(value, False, strict_by_default)
        elif key in ("functionDeclarations", "function_declarations") and value:
            members[key] = _tool_set(value, True, False)
        elif key in _SCHEMA_FIELDS:
            members[key] = _frozen(value, ordered=False), _property_orders(value) if strict or forced else None
        elif key != "cache_control":
            members[key] = _frozen(value, ordered=True)
    return frozenset(members.items())


def _frozen(value, ordered):
    if isinstance(value, dict):
        pairs = [(key, _frozen(item, ordered)) for key, item in value.items()]
        return "object", tuple(pairs) if ordered else frozenset(pairs)
    if isinstance(value, list):
        return "array", tuple(_frozen(item, ordered) for item in value)
    return value


def _property_orders(schema, path=()):
    """The names of every `properties`, in order, by where it stands."""
    if isinstance(schema, list):
        return frozenset().union(*(_property_orders(item, (*path, index)) for index, item in enumerate(schema)))
    found = set()
    for keyword, value in schema.items() if isinstance(schema, dict) else ():
        if keyword in ("properties", "$defs", "definitions", "patternProperties") and isinstance(value, dict):
            if keyword == "properties":
                found.add((path, tuple(value)))
            for name, member in value.items():
                found |= _property_orders(member, (*path, keyword, name))
        else:
            found |= _property_orders(value, (*path, keyword))
    return frozenset(found)
