"""What a request means, by the standard json module: all that is left once the permitted edits are undone."""

import json
import re
from decimal import Decimal

_MARKERS = ("cache_control", "prompt_cache_breakpoint")


def meaning(body):
    """Equal for two bodies that differ only in tool order, key order, cache fields and strings respelled as blocks."""
    request = _unmarked(json.loads(body, parse_int=_number, parse_float=_number), "system")
    if request.get("prompt_cache_key") is None or isinstance(request["prompt_cache_key"], str):
        request.pop("prompt_cache_key", None)
    if isinstance(request.get("tools"), list):
        request["tools"] = sorted(json.dumps(_unmarked(tool), sort_keys=True) for tool in request["tools"])
    for field in ("messages", "input"):
        if isinstance(request.get(field), list):
            request[field] = [_unmarked(message, "content") for message in request[field]]
    return json.dumps(request, sort_keys=True)


def _number(text):
    """Exact, and told apart from a string and from a boolean."""
    digits, exponent = re.fullmatch(r"([^eE]+)[eE]?(.*)", text).groups()
    sign, figures, shift = Decimal(digits).as_tuple()
    written = "".join(map(str, figures))
    kept = written.rstrip("0")
    return {"\0number": [sign, kept, kept and shift + len(written) - len(kept) + int(exponent or 0)]}


def _unmarked(holder, field=None):
    if not isinstance(holder, dict):
        return holder
    holder = {name: value for name, value in holder.items() if name not in _MARKERS}
    if isinstance(holder.get(field), list):
        blocks = holder[field] = list(map(_unmarked, holder[field]))
        match blocks:
            case [{"type": "text" | "input_text", "text": str(text), **others}] if not others:
                holder[field] = text
    return holder
