"""OpenAI Responses."""

from ..breakpoint_cache import HALF_HOUR, TWELVE_HOURS
from ..models import is_claude
from ..validation import Json
from .common import CREATED, TEXT, WORDS, Call, Reply, json_reply, named_events

_PART: Json = {"type": "output_text", "text": TEXT, "annotations": []}
_ITEM: Json = {"id": "msg_emulated", "type": "message", "role": "assistant", "status": "completed", "content": [_PART]}


def answer(call: Call) -> Reply:
    response = {
        "id": "resp_emulated",
        "object": "response",
        "created_at": CREATED,
        "status": "completed",
        "model": call.model,
        "output": [_ITEM],
        "parallel_tool_calls": call.body.get("parallel_tool_calls") is not False,
        "tool_choice": call.body.get("tool_choice") or "auto",
        # The real API echoes the tools, so usage comes at the end of what can be a very long event.
        "tools": call.body.get("tools") or [],
        "usage": _usage(call),
    }
    if not call.stream:
        return json_reply(response)
    return named_events({**event, "sequence_number": number} for number, event in enumerate(_events(response)))


def _events(response: Json) -> list[Json]:
    opening: Json = {**response, "status": "in_progress", "output": [], "usage": None}
    empty_item = {**_ITEM, "status": "in_progress", "content": []}
    place = {"item_id": _ITEM["id"], "output_index": 0, "content_index": 0}
    return [
        {"type": "response.created", "response": opening},
        {"type": "response.in_progress", "response": opening},
        {"type": "response.output_item.added", "output_index": 0, "item": empty_item},
        {"type": "response.content_part.added", **place, "part": {**_PART, "text": ""}},
        *({"type": "response.output_text.delta", **place, "delta": word, "logprobs": []} for word in WORDS),
        {"type": "response.output_text.done", **place, "text": TEXT, "logprobs": []},
        {"type": "response.content_part.done", **place, "part": _PART},
        {"type": "response.output_item.done", "output_index": 0, "item": _ITEM},
        {"type": "response.completed", "response": response},
    ]


def _usage(call: Call) -> Json:
    usage = call.usage
    details: Json = {"cached_tokens": usage.read_tokens, "cache_write_tokens": usage.written_tokens}
    if usage.written_tokens and not is_claude(call.model):  # LiteLLM leaves out Claude's split by lifetime
        details["cache_write_tokens_details"] = {
            "ttl_30m_tokens": usage.written_by_lifetime.get(HALF_HOUR, 0),
            "ttl_12h_tokens": usage.written_by_lifetime.get(TWELVE_HOURS, 0),
        }
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": details,
        "output_tokens": call.output_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": usage.prompt_tokens + call.output_tokens,
    }
