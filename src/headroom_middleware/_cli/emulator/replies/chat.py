"""OpenAI Chat Completions."""

import json

from ..claude import is_prewarm
from ..models import is_claude
from ..validation import Json, Refused
from .common import CREATED, TEXT, WORDS, Call, Reply, json_reply, sse_reply


def answer(call: Call) -> Reply:
    head = {"id": "chatcmpl-emulated", "created": CREATED, "model": call.model}
    if not call.stream:
        text, reason = (None, "length") if is_prewarm(call.body) else (TEXT, "stop")
        choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": reason}
        return json_reply({**head, "object": "chat.completion", "choices": [choice], "usage": _usage(call)})

    deltas = [{"role": "assistant", "content": ""}, *({"content": word} for word in WORDS), {}]
    chunks: list[Json] = [
        {"choices": [{"index": 0, "delta": delta, "finish_reason": None if delta else "stop"}]} for delta in deltas
    ]
    options = call.body.get("stream_options")
    if isinstance(options, dict) and options.get("include_usage"):
        chunks = [*({**chunk, "usage": None} for chunk in chunks), {"choices": [], "usage": _usage(call)}]
    payloads = [json.dumps({**head, "object": "chat.completion.chunk", **chunk}) for chunk in chunks]
    return sse_reply(f"data: {payload}" for payload in [*payloads, "[DONE]"])


def refuse(error: Refused) -> Reply:
    details = {"message": str(error), "type": "invalid_request_error", "param": error.param, "code": error.code}
    return json_reply({"error": details}, 400)


def _usage(call: Call) -> Json:
    usage = call.usage
    details = {"cached_tokens": usage.read_tokens, "cache_write_tokens": usage.written_tokens}
    if is_claude(call.model):  # LiteLLM reports the one number under two names
        details["cache_creation_tokens"] = usage.written_tokens
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": call.output_tokens,
        "total_tokens": usage.prompt_tokens + call.output_tokens,
        "prompt_tokens_details": details,
    }
