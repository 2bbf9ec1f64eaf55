"""Claude on Bedrock InvokeModel: Messages, streamed in AWS's binary frames."""

import base64
import json
import struct
import zlib

from ..validation import Json, Refused
from . import messages
from .common import Call, Reply, json_reply

_STRING_TYPE = 7
_FRAME_OVERHEAD = 16  # two lengths and two checksums
_HEADERS = b"".join(
    struct.pack(">B", len(name)) + name + struct.pack(">BH", _STRING_TYPE, len(value)) + value
    for name, value in [
        (b":event-type", b"chunk"),
        (b":content-type", b"application/json"),
        (b":message-type", b"event"),
    ]
)


def answer(call: Call) -> Reply:
    if not call.stream:
        return json_reply(messages.message(call))
    events = messages.events(call)
    events[-1]["amazon-bedrock-invocationMetrics"] = {
        "inputTokenCount": call.usage.plain_tokens,
        "outputTokenCount": call.output_tokens,
        "invocationLatency": 0,
        "firstByteLatency": 0,
        "cacheReadInputTokenCount": call.usage.read_tokens,
        "cacheWriteInputTokenCount": call.usage.written_tokens,
    }
    return Reply(200, "application/vnd.amazon.eventstream", [_frame(event) for event in events])


def refuse(error: Refused) -> Reply:
    return json_reply({"message": str(error)}, 400)


def _frame(event: Json) -> bytes:
    payload = json.dumps({"bytes": base64.b64encode(json.dumps(event).encode()).decode()}).encode()
    prelude = struct.pack(">II", _FRAME_OVERHEAD + len(_HEADERS) + len(payload), len(_HEADERS))
    return _with_checksum(_with_checksum(prelude) + _HEADERS + payload)


def _with_checksum(data: bytes) -> bytes:
    return data + struct.pack(">I", zlib.crc32(data))
