"""Claude on Bedrock InvokeModel: Messages, streamed in AWS's binary frames."""

import base64
import json

from . import messages
from .aws import event_stream
from .common import Call, Reply, json_reply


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
    return event_stream(("chunk", {"bytes": base64.b64encode(json.dumps(event).encode()).decode()}) for event in events)
