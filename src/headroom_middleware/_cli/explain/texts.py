"""The text that two requests hold at the place where they differ. None stands for nothing there."""

import json
import re
from typing import Any

from ..records import Json

Texts = tuple[str | None, str | None]

_STEP = re.compile(r"\[(\d+)\]|(\w+)")
_TEXT_TYPES = ("text", "input_text", "output_text")
_MARKERS = ("cache_control", "prompt_cache_breakpoint")


def text_at(body: Json, path: str) -> str:
    return _as_text(_content(_value_at(body, path)), sort_keys=True) or ""


def texts_at(a: Json, a_path: str | None, b: Json, b_path: str | None) -> Texts:
    return _as_texts(_value_at(a, a_path), _value_at(b, b_path))


def block_texts(a: Json, a_path: str | None, b: Json, b_path: str | None) -> Texts:
    """Where the content is alike, the change is in the message around it: its role, say, or its tool calls."""
    values = _value_at(a, a_path), _value_at(b, b_path)
    was, now = _as_texts(*map(_content, values))
    if was != now or not (a_path and b_path):
        return was, now
    return texts_at(a, a_path.partition(".")[0], b, b_path.partition(".")[0])


def tool_texts(a: Json, b: Json, cause: str, path: str) -> Texts:
    old, new = a.get("tools") or [], b.get("tools") or []
    if cause == "tools_reordered":
        return ", ".join(map(_tool_name, old)), ", ".join(map(_tool_name, new))
    if cause == "tool_added":
        return None, _tool_name(_value_at(b, path))
    if cause == "tool_removed":
        return _tool_name(_value_at(a, path)), None
    if cause == "tool_edited":
        edited = _value_at(b, path)
        return _as_texts(next((tool for tool in old if _tool_name(tool) == _tool_name(edited)), None), edited)
    return _as_text(_unmarked(old), sort_keys=False), _as_text(_unmarked(new), sort_keys=False)


def _tool_name(tool: Json) -> str:
    definitions = tool.get("function"), tool.get("custom"), tool
    return str(
        next((each["name"] for each in definitions if isinstance(each, dict) and "name" in each), tool.get("type"))
    )


def _value_at(body: Json, path: str | None) -> Any:
    if path is None:
        return None
    value: Any = body
    for index, key in _STEP.findall(path):
        if isinstance(value, dict) and key:
            value = value.get(key)
        elif isinstance(value, list) and index:  # a string stands for its own first block
            value = value[int(index)]
    return _unmarked(value)


def _content(value: Any) -> Any:
    """The text of a message or a tool's result that is given as one string."""
    fields = value if isinstance(value, dict) else {}
    return next((fields[key] for key in ("content", "output") if isinstance(fields.get(key), str)), value)


def _unmarked(value: Any) -> Any:
    """Markers move from turn to turn, and are no part of the prefix."""
    if isinstance(value, list):
        return [_unmarked(item) for item in value]
    if isinstance(value, dict):
        return {key: item if key == "input" else _unmarked(item) for key, item in value.items() if key not in _MARKERS}
    return value


def _as_texts(a: Any, b: Any) -> Texts:
    """Keys are sorted, unless their order is all that differs."""
    return _as_text(a, sort_keys=a != b), _as_text(b, sort_keys=a != b)


def _as_text(value: Any, *, sort_keys: bool) -> str | None:
    if isinstance(value, dict) and value.keys() == {"type", "text"} and value["type"] in _TEXT_TYPES:
        value = value["text"]
    if value is None or isinstance(value, str):
        return value
    return json.dumps(value, indent=2, ensure_ascii=False, sort_keys=sort_keys)
