"""LiteLLM's two logs, as of 1.114.

A logging payload, which callbacks get, holds `messages` and `model_parameters` apart. A row of the spend log holds the
client's body in `proxy_server_request`, with fields of LiteLLM's own mixed in.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import replace

from ..records import Json, NotCovered, Record, Unreadable, embedded, first_name, holds_prompt, object_at, objects

ROW_KEYS = (
    "startTime",
    "call_type",
    "model_parameters",
    "messages",
    "cache_hit",
    "status",
    "trace_id",
    "prompt_tokens",
)

_APIS = {
    "completion": "openai_chat",
    "anthropic_messages": "anthropic_messages",
    "responses": "openai_responses",
    "generate_content": "gemini_generate",
    "generate_content_stream": "gemini_generate",
}
_OWN_FIELDS = ("litellm_", "metadata", "proxy_server_request", "secret_fields", "provider_specific_header")

# What LiteLLM leaves in place of the text that it does not log.
_GAPS = {
    re.compile(r'"redacted-by-litellm"'): "LiteLLM redacted the messages: see its turn_off_message_logging",
    re.compile(r"\(litellm_truncated (?:skipped )?\d+ chars"): (
        "LiteLLM cut a long string out of the spend log: raise its MAX_STRING_LENGTH_PROMPT_IN_DB"
    ),
    re.compile(r'\.\.\.truncated by litellm, [\w ]+"'): "LiteLLM cut the messages short for this logger",
}
_NO_ATTACHMENT = "[base64_data truncated: "
_FEWEST_BYTES_A_TOKEN = 2
_ADDED_TOKENS = 1000  # that a provider may put in, as for tools


def is_row(document: Json) -> bool:
    if "model_parameters" in document:
        return "messages" in document
    return "proxy_server_request" in document or {"call_type", "startTime"} <= document.keys()


def read_row(row: Json, stored: Json, plain: Record) -> Record:
    """`stored` is the body that it wraps, if any, and `plain` what it gives when read as any other log."""
    api = _api(first_name([row], "call_type"))
    if holds_prompt(stored):
        body = _without_own_fields(stored)
    elif "model_parameters" in row or objects(embedded(row, "messages")):
        body = _assembled(row, api)
    else:
        raise Unreadable("LiteLLM stored no request in this row: see its store_prompts_in_spend_logs")

    try:
        text = json.dumps(body, ensure_ascii=False)
    except RecursionError:
        raise Unreadable("nested too deeply") from None
    for gap, reason in _GAPS.items():
        if gap.search(text):
            raise Unreadable(reason)

    # The row's own id is a fresh one wherever the caller sent none.
    given = first_name([stored], "litellm_session_id") or first_name(_metadata(stored), "session_id")
    return replace(
        plain,
        body=body,
        model=first_name([row], "model") or plain.model,  # the deployment's: the body has the router's alias
        api=api,
        session=given or plain.session or first_name([row], "trace_id"),
        session_may_be_made_up=not given,
        unbilled=_unbilled(row),
        caveats=(*(() if stored else _missing_parts(row, body, api)), *_missing_text(row, text)),
    )


def _api(call_type: str | None) -> str | None:
    if call_type is None or re.search("pass_?through", call_type):
        return None
    if api := _APIS.get(call_type) or _APIS.get(call_type.removeprefix("a")):
        return api
    raise NotCovered(f"LiteLLM's {call_type}")


def _metadata(body: Json) -> list[Json]:
    return [object_at(body, "metadata"), object_at(body, "litellm_metadata")]


def _without_own_fields(stored: Json) -> Json:
    body = {key: value for key, value in stored.items() if not key.startswith(_OWN_FIELDS)}
    if user := object_at(stored, "metadata").get("user_id"):  # it may name a session
        body["metadata"] = {"user_id": user}
    return body


def _assembled(row: Json, api: str | None) -> Json:
    if api == "gemini_generate":
        raise Unreadable("LiteLLM's logging payload leaves out a Gemini request's system prompt and tools")
    parameters, messages = embedded(row, "model_parameters"), row.get("messages")
    if isinstance(messages, str) and "truncated by litellm" not in messages:
        messages = embedded(row, "messages")
    if not isinstance(parameters, dict | None) or not messages or not isinstance(messages, str | list):
        raise Unreadable("LiteLLM's logging payload holds no messages, or no parameters")
    body = {key: embedded(row, key) for key in ("tools", "system") if row.get(key)} | (parameters or {})
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if api == "anthropic_messages" and (first := objects(messages[:1])) and first[0].get("role") == "system":
        body["system"], messages = first[0].get("content"), messages[1:]
    return {**body, "input" if api == "openai_responses" else "messages": messages}


def _unbilled(row: Json) -> str | None:
    if row.get("status") == "failure":
        return "it failed"
    return "LiteLLM answered it from its own cache" if str(row.get("cache_hit")).lower() == "true" else None


def _missing_parts(row: Json, body: Json, api: str | None) -> Iterator[str]:
    if "model_parameters" not in row and "tools" not in body:
        yield "This row of LiteLLM's holds the messages alone, without any tools."
    if api == "anthropic_messages" and "system" not in body:
        yield "LiteLLM's logging payload can leave out the system prompt of a Messages request, and here shows none."


def _missing_text(row: Json, text: str) -> Iterator[str]:
    if _NO_ATTACHMENT in text:
        yield "LiteLLM logs only the size of an image or a file, so its tokens are not counted."
        return
    billed = str(row.get("prompt_tokens"))
    most = len(text.encode(errors="replace")) / _FEWEST_BYTES_A_TOKEN + _ADDED_TOKENS
    if billed.isdecimal() and float(billed) > most:
        yield "The provider counted far more tokens than the log holds, so LiteLLM may have logged only a part."
