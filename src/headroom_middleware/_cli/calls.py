"""Work out which API a request is for, and the call that a gateway would have received."""

import json
import re
from dataclasses import dataclass
from urllib.parse import quote

from .emulator import Api, Endpoint, find_endpoint
from .records import OTHER_INVOKE, Json, NotCovered, Record, Unreadable, holds_prompt, objects

API_NAMES: dict[str, Api] = {
    "anthropic_messages": "anthropic_messages",
    "openai_chat": "openai_chat",
    "openai_responses": "openai_responses",
    "bedrock_invoke": "bedrock_invoke",
    "vertex_claude": "vertex_predict",
    "bedrock_converse": "bedrock_converse",
    "gemini_generate": "gemini_generate",
}
_PATHS: dict[Api, str] = {
    "anthropic_messages": "/v1/messages",
    "openai_chat": "/v1/chat/completions",
    "openai_responses": "/v1/responses",
    "bedrock_invoke": "/model/{model}/invoke",
    "vertex_predict": "/publishers/anthropic/models/{model}:rawPredict",
    "bedrock_converse": "/model/{model}/converse",
    "gemini_generate": "/v1beta/models/{model}:generateContent",
}
_AZURE_PATH = "/openai/deployments/{model}/chat/completions"
# These bodies never name their model. The stand-ins, for a log that does not either, can be given an alias.
_UNNAMED_MODELS: dict[Api, str] = {
    "bedrock_invoke": "claude",
    "vertex_predict": "claude",
    "bedrock_converse": "unnamed",
    "gemini_generate": "gemini",
}
_LONGEST_BODY = 64 * 2**20  # Claude's API takes 32 MB
_LONGEST_MODEL = 2048  # a Bedrock ARN

_OTHER_PATHS = {
    "token counting": re.compile(r"count[-_]?[tT]okens|/input_tokens$"),
    "embeddings": re.compile(r"/embeddings$"),
    "moderation": re.compile(r"/moderations$"),
    "audio and images": re.compile(r"/(audio|images)/\w+$"),
}
_CONVERSE_FIELDS = ("inferenceConfig", "toolConfig", "additionalModelRequestFields")
_CHAT_FIELDS = ("max_completion_tokens", "response_format", "stream_options", "reasoning_effort", "functions")
_CHAT_PARTS = ("image_url", "input_audio", "file")
_CLAUDE_PARTS = ("tool_use", "tool_result", "image", "document")


@dataclass(frozen=True, slots=True)
class Call:
    api: Api
    path: str
    model: str
    body: bytes
    session: str | None


def api_name(api: Api) -> str:
    """As the middleware's `Route` spells it."""
    return next(name for name, each in API_NAMES.items() if each == api)


def stated_api(record: Record) -> Api | None:
    """The API that the path or the body gives away. A plain list of messages fits two, and gives None."""
    body, endpoint = record.body, _endpoint(record)
    if record.api in API_NAMES and holds_prompt(body):
        return API_NAMES[record.api]
    if other := None if endpoint else _other_api(record):
        raise NotCovered(other)
    if endpoint and endpoint.api == "bedrock_invoke" and not {"anthropic_version", "messages"} <= body.keys():
        raise NotCovered(OTHER_INVOKE)
    if "resourceSpans" in body:
        raise Unreadable("these are spans, which hold no prompt: give them to `report`")
    if not holds_prompt(body):
        raise Unreadable('no request body: expected "messages" or "input", at the top or under "request"')
    if endpoint:
        return endpoint.api
    if "contents" in body:
        return "gemini_generate"
    if any(field in body for field in _CONVERSE_FIELDS) or _has_untyped_parts(body):
        return "bedrock_converse"
    if "messages" not in body:
        if "input" not in body:
            raise NotCovered("text completions")
        return "openai_responses"
    if "anthropic_version" in body:
        return "vertex_predict" if str(body["anthropic_version"]).startswith("vertex") else "bedrock_invoke"
    return _dialect(body)


def likely_api(record: Record) -> Api:
    return "anthropic_messages" if "claude" in (record.model or "").lower() else "openai_chat"


def as_call(record: Record, api: Api) -> Call:
    body, endpoint = record.body, _endpoint(record)
    if endpoint and endpoint.api != api:
        endpoint = None
    model = (endpoint and endpoint.model) or record.model or (endpoint and endpoint.deployment)
    model = model or _UNNAMED_MODELS.get(api)
    if not model:
        raise Unreadable('no "model"')
    if api == "gemini_generate":
        model = model.rpartition("/")[2]  # from "models/gemini-2.5-pro", say
    if api not in _UNNAMED_MODELS:
        body = {**body, "model": model}
    quoted = quote(model, safe="", errors="replace")
    if len(quoted) > _LONGEST_MODEL:
        raise Unreadable(f'"model" is longer than {_LONGEST_MODEL:,} characters')
    path = (_AZURE_PATH if endpoint and endpoint.deployment else _PATHS[api]).format(model=quoted)
    try:
        encoded = json.dumps(body).encode()
    except RecursionError:
        raise Unreadable("nested too deeply") from None
    if len(encoded) > _LONGEST_BODY and len(json.dumps(body, ensure_ascii=False)) > _LONGEST_BODY:
        raise Unreadable(f"the request is longer than {_LONGEST_BODY:,} characters")
    return Call(api, path, model, encoded, record.session)


def _path(record: Record) -> str:
    return (record.path or "").partition("?")[0].rstrip("/")


def _endpoint(record: Record) -> Endpoint | None:
    return find_endpoint(_path(record))


def _other_api(record: Record) -> str | None:
    body, path = record.body, _path(record)
    if named := next((name for name, pattern in _OTHER_PATHS.items() if pattern.search(path)), None):
        return named
    return "embeddings" if "input" in body and "embed" in (record.model or "") else None


def _has_untyped_parts(body: Json) -> bool:
    parts = _parts(body)
    return bool(parts) and not any("type" in part for part in parts)


def _dialect(body: Json) -> Api | None:
    messages, tools = objects(body["messages"]), objects(body.get("tools"))
    kinds = [part.get("type") for part in _parts(body)]
    if "system" in body or any("input_schema" in tool for tool in tools) or any(k in _CLAUDE_PARTS for k in kinds):
        return "anthropic_messages"
    if (
        any(field in body for field in _CHAT_FIELDS)
        or any("function" in tool for tool in tools)
        or any(kind in _CHAT_PARTS for kind in kinds)
        or any(message.get("role") in ("tool", "developer") or "tool_calls" in message for message in messages)
        or any(message.get("role") == "system" for message in messages[:1])  # Claude takes this role later on
    ):
        return "openai_chat"
    return None


def _parts(body: Json) -> list[Json]:
    return [part for message in objects(body.get("messages")) for part in objects(message.get("content"))]
