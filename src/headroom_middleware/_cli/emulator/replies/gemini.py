"""Gemini's generateContent. A stream is SSE with `alt=sse`, and one JSON array without."""

import json

from ..validation import Json, Refused
from .common import TEXT, WORDS, Call, Reply, json_reply


def answer(call: Call) -> Reply:
    if not call.stream:
        return json_reply(_response(call, TEXT, final=True))
    *leading, last = WORDS
    events = [*(_response(call, word, final=False) for word in leading), _response(call, last, final=True)]
    if call.query.get("alt") == ["sse"]:
        return Reply(200, "text/event-stream", [f"data: {json.dumps(event)}\r\n\r\n".encode() for event in events])
    first, *rest = (json.dumps(event, indent=2) for event in events)
    chunks = [f"[{first}\n", *(f",\r\n{element}\n" for element in rest), "]"]
    return Reply(200, "application/json", [chunk.encode() for chunk in chunks])


def refuse(error: Refused) -> Reply:
    return json_reply({"error": {"code": 400, "message": str(error), "status": "INVALID_ARGUMENT"}}, 400)


def _response(call: Call, text: str, *, final: bool) -> Json:
    """Every event of a stream has usage, but only the final one has all of it."""
    candidate: Json = {"content": {"role": "model", "parts": [{"text": text}]}, "index": 0}
    usage = {"promptTokenCount": call.usage.prompt_tokens, "totalTokenCount": call.usage.prompt_tokens}
    if final:
        candidate["finishReason"] = "STOP"
        usage["candidatesTokenCount"] = call.output_tokens
        usage["totalTokenCount"] += call.output_tokens
        if call.usage.read_tokens:
            usage["cachedContentTokenCount"] = call.usage.read_tokens
    return {"candidates": [candidate], "usageMetadata": usage, "modelVersion": call.model, "responseId": "emulated"}
