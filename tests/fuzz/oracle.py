"""Whether a forwarded body means what the client sent, by the standard json module.

The judge in tests/support is stricter, and reads only requests that make sense. This one reads any JSON.
"""

import json
from itertools import starmap

_MARKERS = ("cache_control", "prompt_cache_breakpoint")
_HISTORIES = ("messages", "input")


def assert_same_meaning(sent, forwarded):
    """Only these may differ: the order of tools and of their keys, added cache fields, a string as a marked block."""
    if forwarded == sent:
        return
    try:
        theirs, ours = _parse(sent), _parse(forwarded)
    except ValueError as error:
        raise AssertionError(f"an edit from or to what is not JSON: {error}") from None
    _undo(theirs, ours, "system", (*_MARKERS, "prompt_cache_key"))
    for field in _HISTORIES:
        for pair in _pairs(theirs, ours, field):
            _undo(*pair, "content")
    holders = [theirs, ours]
    if "contents" in theirs and isinstance(theirs.get("tools"), dict):
        for request in holders:
            request["tools"] = [request["tools"]]
    if "contents" not in theirs and isinstance(theirs.get("toolConfig"), dict):
        _undo(theirs["toolConfig"], ours["toolConfig"], "tools", ())
        if theirs["toolConfig"].get("tools") != ours["toolConfig"].get("tools") or "tools" not in theirs:
            holders = [theirs["toolConfig"], ours["toolConfig"]]
    if _pairs(*holders, "tools"):
        client_marks = any(tool.get("cache_control") is not None for tool in holders[0]["tools"])
        added = () if client_marks else ("cache_control",)
        for holder in holders:
            holder["tools"] = sorted(_tool(tool, added) for tool in holder["tools"])
    assert list(ours) == list(theirs), "the fields differ"
    for field in theirs:  # as text, so that the order of keys counts
        assert json.dumps(ours[field]) == json.dumps(theirs[field]), f"{field!r} differs"


def _parse(body):
    """Numbers stay as they were written, and a repeated key stays repeated."""

    def number(text):
        return {"\0number": "0" if text == "-0" else text}  # one integer

    def keep_repeats(pairs):
        members = {}
        for key, value in pairs:
            members[f"{key}\0{len(members)}" if key in members else key] = value
        return members

    return json.loads(body, parse_int=number, parse_float=number, object_pairs_hook=keep_repeats)


def _pairs(theirs, ours, field):
    lists = theirs.get(field), ours.get(field)
    return list(zip(*lists, strict=False)) if all(isinstance(each, list) for each in lists) else []


def _undo(theirs, ours, field=None, addable=_MARKERS):
    """Take our additions out of one object, and out of the blocks in its `field`."""
    if not (isinstance(theirs, dict) and isinstance(ours, dict)):
        return
    for name in addable:
        if theirs.get(name) is None and ours.get(name) is not None:
            theirs.pop(name, None)
            del ours[name]
    if _pairs(theirs, ours, field) and not any(map(_is_point, theirs[field])):
        ours[field] = [block for block in ours[field] if not _is_point(block)]
    for pair in _pairs(theirs, ours, field) if addable else ():
        _undo(*pair)
    match theirs.get(field), ours.get(field):
        case str(), [{"type": "text" | "input_text", "text": str(text), **rest}] if len(rest) == 1:
            if rest.keys() <= set(_MARKERS):
                ours[field] = text


def _is_point(block):
    return isinstance(block, dict) and list(block) == ["cachePoint"]


def _tool(tool, dropped, strict=False):
    """One spelling. A strict tool's properties keep their order, which steers the model's output."""
    tool = {key: value for key, value in tool.items() if key not in dropped}
    if tool.get("type") == "namespace" and isinstance(tool.get("tools"), list):
        tool["tools"] = sorted(_tool(member, ()) for member in tool["tools"])
    for group in ("functionDeclarations", "function_declarations"):
        if isinstance(tool.get(group), list):
            tool[group] = sorted(_tool(member, (), strict=True) for member in tool[group])
    definition = next((tool[key] for key in ("function", "toolSpec") if isinstance(tool.get(key), dict)), tool)

    def ordered(key, value):
        if isinstance(value, list):
            return key, [ordered(None, member)[1] for member in value]
        if not isinstance(value, dict):
            return key, value
        if key == "properties" and (strict or definition.get("strict") is True):
            return key, {name: ordered(None, member)[1] for name, member in value.items()}
        return key, dict(starmap(ordered, sorted(value.items())))

    return json.dumps(ordered(None, tool)[1])
