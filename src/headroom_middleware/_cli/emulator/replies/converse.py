"""Bedrock Converse."""

from ..breakpoint_cache import FIVE_MINUTES, HOUR
from ..validation import Json
from .aws import event_stream
from .common import TEXT, WORDS, Call, Reply, json_reply

_TTL_NAMES = {HOUR: "1h", FIVE_MINUTES: "5m"}


def answer(call: Call) -> Reply:
    metadata = {"usage": _usage(call), "metrics": {"latencyMs": 0}}
    if not call.stream:
        message = {"role": "assistant", "content": [{"text": TEXT}]}
        return json_reply({"output": {"message": message}, "stopReason": "end_turn", **metadata})
    return event_stream(
        [
            ("messageStart", {"role": "assistant"}),
            *(("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": word}}) for word in WORDS),
            ("contentBlockStop", {"contentBlockIndex": 0}),
            ("messageStop", {"stopReason": "end_turn"}),
            ("metadata", metadata),
        ]
    )


def _usage(call: Call) -> Json:
    usage = call.usage
    counts: Json = {
        "inputTokens": usage.plain_tokens,
        "outputTokens": call.output_tokens,
        "totalTokens": usage.prompt_tokens + call.output_tokens,
        # Bedrock reports each cache count under two names.
        "cacheReadInputTokens": usage.read_tokens,
        "cacheReadInputTokenCount": usage.read_tokens,
        "cacheWriteInputTokens": usage.written_tokens,
        "cacheWriteInputTokenCount": usage.written_tokens,
    }
    if written := usage.written_by_lifetime:
        counts["cacheDetails"] = [{"ttl": _TTL_NAMES[life], "inputTokens": tokens} for life, tokens in written.items()]
    return counts
