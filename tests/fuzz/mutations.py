"""Mutations that keep JSON well formed, since most changes of bytes stop at the parser or at a checksum."""

import base64
import json
import re
import struct
import zlib

_VALUES = [None, True, 0, -1, 2**53, 2**64, 1.5, 1e308, "", " ", "\ud83d", "\\", "1h", "text", "system", [], [{}], {}]
_KEYS = [
    *("cache_control", "prompt_cache_breakpoint", "prompt_cache_key", "tool_choice", "metadata", "session_id"),
    *("type", "role", "content", "text", "name", "function", "tools", "strict", "properties", "defer_loading"),
    *("usage", "input_tokens", "cache_creation", "iterations", "server_tool_use", "diagnostics", "model", "\ud83d"),
]


def mutate_json(data, chance):
    """Change one value in a JSON body, an event or one of Bedrock's frames. Raises ValueError if there is none."""
    if payloads := re.findall(rb'"bytes": "([^"]*)"', data):
        events = list(map(base64.b64decode, payloads))
        at = chance.randrange(len(events))
        events[at] = mutate_json(events[at], chance)
        return b"".join(map(_frame, events))
    lines = [found.span(1) for found in re.finditer(rb"data: (\{[^\r\n]*)", data)]
    start, end = chance.choice(lines or [(0, len(data))])
    root = [json.loads(data[start:end])]
    places = list(_places(root))
    holder, key = chance.choice(places)
    other, other_key = chance.choice(places)
    value = json.loads(json.dumps(chance.choice([chance.choice(_VALUES), other[other_key]])))
    match chance.randrange(3), holder:
        case 0, dict():
            holder[chance.choice(_KEYS)] = value
        case 0, list() if holder is not root:
            holder.insert(key, value)
        case 1, _ if holder is not root:
            del holder[key]
        case _:
            holder[key] = value
    return (
        data[:start] + json.dumps(root[0], separators=chance.choice([(",", ":"), (" , ", " : ")])).encode() + data[end:]
    )


def _places(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _places(holder[key])


def _frame(event):
    payload = b'{"bytes": "%b"}' % base64.b64encode(event)
    return _with_checksum(_with_checksum(struct.pack(">II", len(payload) + 16, 0)) + payload)


def _with_checksum(data):
    return data + struct.pack(">I", zlib.crc32(data))
