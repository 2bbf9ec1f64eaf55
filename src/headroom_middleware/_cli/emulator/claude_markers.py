"""Which `cache_control` markers Claude accepts, and its words for those that it does not."""

from collections.abc import Sequence
from typing import NamedTuple

from .breakpoint_cache import FIVE_MINUTES, HOUR
from .validation import Json, Refused, as_object, as_objects, as_parts, messages_of

_MOST_MARKERS = 4
_NO_MARKER_FIELD = ("thinking", "redacted_thinking", "fallback", "mcp_tool_listing")


class Placed(NamedTuple):
    part: Json
    path: str
    block: int  # its place in the prompt


def marker_lifetimes(parts: Sequence[Placed], top_level: object, sells_hour: bool) -> dict[int, int]:
    """The lifetime that each marked block asks for."""
    from_code = [placed.part.get("id") for placed in parts if _called_by_code(placed.part)]
    markers: dict[int, tuple[int, str]] = {}
    last_eligible = None
    for part, path, block in parts:
        _refuse_nested_markers(part, path)
        objection = _objection(part, path, from_code)
        if objection is None:
            last_eligible = block
        if (marker := part.get("cache_control")) is None:
            continue
        if objection is not None:
            raise Refused(objection)
        markers[block] = _lifetime(marker, f"{path}.cache_control"), f"{path}.cache_control"

    if (count := len(markers) + (top_level is not None)) > _MOST_MARKERS:
        raise Refused(f"A maximum of {_MOST_MARKERS} blocks with cache_control may be provided. Found {count}.")
    if top_level is not None and last_eligible is not None:
        lifetime = _lifetime(top_level, "cache_control")
        if markers.setdefault(last_eligible, (lifetime, "cache_control"))[0] != lifetime:
            raise Refused("cache_control.ttl: top-level cache_control must match the ttl of the last block's")

    shortest = HOUR
    for lifetime, path in markers.values():
        if lifetime == HOUR and not sells_hour:
            raise Refused(f"{path}.ephemeral.ttl: Extra inputs are not permitted")
        if lifetime > shortest:
            raise Refused(
                f"{path}.ttl: a ttl='1h' cache_control block must not come after a ttl='5m' cache_control block. "
                "Note that blocks are processed in the following order: `tools`, `system`, `messages`."
            )
        shortest = lifetime
    return {block: lifetime for block, (lifetime, _) in markers.items()}


def has_markers(body: Json) -> bool:
    parts = [*as_objects(body.get("tools"), "tools"), *as_parts(body.get("system"), "system")]
    for number, message in enumerate(messages_of(body)):
        parts += as_parts(message.get("content"), f"messages.{number}.content")
    return any(_is_marked(holder) for holder in [body, *parts])


def _lifetime(marker: object, path: str) -> int:
    fields = as_object(marker, path)
    if fields.get("type") != "ephemeral":
        raise Refused(f"{path}.type: Input should be 'ephemeral'")
    if fields.get("ttl") not in (None, "5m", "1h"):
        raise Refused(f"{path}.ephemeral.ttl: Input should be '5m' or '1h'")
    return HOUR if fields.get("ttl") == "1h" else FIVE_MINUTES


def _objection(part: Json, path: str, from_code: Sequence[object]) -> str | None:
    """Why this part cannot carry a marker, if it cannot."""
    kind = part.get("type")
    if kind in _NO_MARKER_FIELD:
        return f"{path}.{kind}.cache_control: Extra inputs are not permitted"
    if part.get("text") == "":
        return f"{path}.text: cache_control cannot be set for empty text blocks"
    if path.startswith("tools.") and part.get("defer_loading"):
        return f"Tool '{part.get('name')}' cannot have both defer_loading=true and cache_control set."
    if _called_by_code(part) or ("tool_use_id" in part and part["tool_use_id"] in from_code):
        return f"{path}: {kind} blocks called by code execution cannot have cache_control"
    return None


def _called_by_code(part: Json) -> bool:
    caller = part.get("caller")
    return isinstance(caller, dict) and str(caller.get("type")).startswith("code_execution")


def _refuse_nested_markers(part: Json, path: str) -> None:
    if part.get("type") == "tool_result" and isinstance(content := part.get("content"), list):
        for index, inner in enumerate(content):
            if _is_marked(inner):
                raise Refused(
                    f"{path}.tool_result.content.{index}.cache_control: cache_control may not be specified within "
                    "`tool_result.content`. Instead, place it directly on `tool_result`"
                )
    if isinstance(configs := part.get("configs"), dict):
        for member, config in configs.items():
            if _is_marked(config):
                raise Refused(f"{path}.configs.{member}.cache_control: Extra inputs are not permitted")


def _is_marked(value: object) -> bool:
    return isinstance(value, dict) and value.get("cache_control") is not None
