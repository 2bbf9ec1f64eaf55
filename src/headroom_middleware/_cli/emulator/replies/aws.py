"""What Bedrock's APIs share: their errors, and streams in binary frames."""

import json
import struct
import zlib
from collections.abc import Iterable
from dataclasses import replace

from ..validation import Json, Refused
from .common import Reply, json_reply

_STRING_TYPE = 7
_FRAME_OVERHEAD = 16  # two lengths and two checksums
_ERROR_TYPES = {400: "ValidationException", 403: "AccessDeniedException"}


def refuse(error: Refused) -> Reply:
    reply = json_reply({"message": str(error)}, error.status)
    return replace(reply, headers={"x-amzn-errortype": _ERROR_TYPES[error.status]})


def event_stream(events: Iterable[tuple[str, Json]]) -> Reply:
    """A stream of events, each given as its type and its payload."""
    return Reply(200, "application/vnd.amazon.eventstream", [_frame(kind, event) for kind, event in events])


def _frame(kind: str, event: Json) -> bytes:
    named = {":event-type": kind, ":content-type": "application/json", ":message-type": "event"}
    headers = b"".join(_header(name.encode(), value.encode()) for name, value in named.items())
    payload = json.dumps(event).encode()
    prelude = struct.pack(">II", _FRAME_OVERHEAD + len(headers) + len(payload), len(headers))
    return _with_checksum(_with_checksum(prelude) + headers + payload)


def _header(name: bytes, value: bytes) -> bytes:
    return struct.pack(">B", len(name)) + name + struct.pack(">BH", _STRING_TYPE, len(value)) + value


def _with_checksum(data: bytes) -> bytes:
    return data + struct.pack(">I", zlib.crc32(data))
