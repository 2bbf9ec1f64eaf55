"""Find the request in one entry of a log, under whatever is wrapped around it."""

from collections import ChainMap
from dataclasses import replace

from ..records import (
    OTHER_INVOKE,
    Json,
    NotCovered,
    Record,
    Unreadable,
    embedded,
    first_name,
    holds_prompt,
    object_at,
    objects,
)
from . import har, litellm
from .times import seconds_between

BODY_KEYS = (
    "request",
    "body",
    "request_body",
    "requestBody",
    "payload",
    "params",
    "proxy_server_request",
    "input",
    "inputBodyJson",
    "modelInput",
    "standard_logging_object",
)
MESSAGE_KEYS = ("message", "@message")  # a log service's text, which may be a whole entry of another log

_DEEPEST_WRAPPING = 3
_TIME_KEYS = ("time", "timestamp", "ts", "@timestamp", "start_time", "startTime", "created_at")
_ANSWER_KEYS = ("first_byte_time", "completionStartTime", "end_time", "endTime")
_PATH_KEYS = ("path", "url", "endpoint")
_SESSION_KEYS = ("session_id", "sessionId", "session", "conversation_id")
_MODEL_KEYS = ("model", "model_id", "modelId")
KNOWN_KEYS = (
    *litellm.ROW_KEYS, *BODY_KEYS, *MESSAGE_KEYS, *_TIME_KEYS, *_ANSWER_KEYS, *_PATH_KEYS, *_SESSION_KEYS, *_MODEL_KEYS
)  # fmt: skip
_ROLES = frozenset({"system", "developer", "user", "assistant", "model", "tool", "function"})

_ODD_ROLE = 'A message has a role that hosted APIs do not know, such as "User" for "user". It is taken as it stands.'
_BATCH = "A batch's requests are taken as ordinary calls. A real batch is cheaper, and bypasses the middleware."


def find_record(document: object) -> Record:
    """Where nothing looks like a prompt, the document stands for the body: its path may still name the API."""
    if isinstance(document, Unreadable):
        raise document
    if fields := [cell for cell in objects(document) if cell.keys() == {"field", "value"}]:
        document = {str(cell["field"]): cell["value"] for cell in fields}  # a row of CloudWatch Logs Insights
    if not isinstance(document, dict):
        raise Unreadable("not a JSON object")
    record = _unwrapped(document)
    if not holds_prompt(record.body) and (message := _message(document)) is not None:
        inner = _unwrapped(message)
        record = inner if inner.time is not None else replace(inner, time=record.time)  # the service's time is later
    turns = (turn for key in ("messages", "input", "contents") for turn in objects(record.body.get(key)))
    if any(str(turn.get("role") or "user") not in _ROLES for turn in turns):
        return replace(record, caveats=(*record.caveats, _ODD_ROLE))
    return record


def _unwrapped(document: Json) -> Record:
    if har.is_entry(document):
        return har.read_entry(document)
    layers = _layers(document, _DEEPEST_WRAPPING)
    record = _plain_record(layers)
    if row := next(filter(litellm.is_row, layers), None):
        return litellm.read_row(row, {} if layers[-1] is row else layers[-1], record)
    if "modelId" in document and "input" in document:
        return _bedrock_invocation(document, record)
    if "modelInput" in document or "custom_id" in document:
        model = record.model or first_name([object_at(document, "modelOutput")], "model")
        unbilled = "it failed" if document.get("error") else None
        return replace(record, model=model, unbilled=unbilled, caveats=(_BATCH,))
    return record


def _layers(document: Json, depth: int) -> list[Json]:
    """From the outside in. Logs often repeat `messages` beside the whole body, so the inner prompt wins."""
    for key in BODY_KEYS if depth else ():
        inner = document.get(key)
        if isinstance(inner, str) and key != "input" and inner.lstrip().startswith("{"):
            inner = embedded(document, key)
        if isinstance(inner, dict) and holds_prompt((layers := _layers(inner, depth - 1))[-1]):
            return [document, *layers]
    return [document]


def _plain_record(layers: list[Json]) -> Record:
    fields = ChainMap(*layers)
    time, answered = (
        next((fields[key] for key in keys if fields.get(key) not in (None, "")), None)
        for keys in (_TIME_KEYS, _ANSWER_KEYS)
    )
    return Record(
        _without_times(layers[-1]),
        model=first_name(layers[::-1], *_MODEL_KEYS),
        path=first_name(layers, *_PATH_KEYS),
        time=time,
        wait=seconds_between(time, answered),
        session=first_name(layers, *_SESSION_KEYS),
    )


def _without_times(body: Json) -> Json:
    """A log may put its time into the body itself, where it would pass for a field that changes."""
    return {key: value for key, value in body.items() if key not in (*_TIME_KEYS, *_ANSWER_KEYS)}


def _message(document: Json) -> Json | None:
    for key in MESSAGE_KEYS:
        message = document.get(key)
        if isinstance(message, str) and "{" in message:  # a level or a request id may come first
            message = embedded({key: message[message.index("{") :]}, key)
        if isinstance(message, dict):
            return message
    return None


def _bedrock_invocation(document: Json, record: Record) -> Record:
    if "inputBodyS3Path" in object_at(document, "input") and not holds_prompt(record.body):
        raise Unreadable("Bedrock keeps a large body in S3: put it in place of inputBodyS3Path, as inputBodyJson")
    operation = str(document.get("operation"))
    if operation.startswith("InvokeModel") and holds_prompt(record.body) and "anthropic_version" not in record.body:
        raise NotCovered(OTHER_INVOKE)
    unbilled = "it failed" if document.get("errorCode") else None
    return replace(record, api="bedrock_converse" if operation.startswith("Converse") else None, unbilled=unbilled)
