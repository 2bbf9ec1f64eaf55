"""Find the request body in a JSON document, with whatever a log keeps around it."""

import json
from collections import ChainMap
from dataclasses import dataclass
from typing import Any

from .files import LONGEST_REQUEST

Json = dict[str, Any]

_BODY_KEYS = (
    "request",
    "body",
    "request_body",
    "requestBody",
    "payload",
    "params",
    "proxy_server_request",
    "input",
    "inputBodyJson",
)
_PROMPT_KEYS = ("messages", "input", "contents", "prompt", "inputText")
_DEEPEST_WRAPPING = 3

_TIME_KEYS = ("time", "timestamp", "ts", "@timestamp", "start_time", "startTime", "created_at")
_PATH_KEYS = ("path", "url", "endpoint")
_SESSION_KEYS = ("session_id", "sessionId", "session", "conversation_id")
_MODEL_KEYS = ("model", "model_id", "modelId")


class Unreadable(Exception):
    """The text is not a request. The message says why."""


@dataclass(frozen=True, slots=True)
class Record:
    body: Json
    time: object
    path: str | None
    session: str | None
    model: str | None


def parse(text: str) -> object:
    """Raises `Unreadable`, caused by the `JSONDecodeError` if there is one."""
    if len(text) > LONGEST_REQUEST:
        raise Unreadable(f"longer than {LONGEST_REQUEST:,} characters")
    try:
        return json.loads(text.encode())
    except UnicodeError:
        raise Unreadable("not UTF-8 text") from None
    except RecursionError:
        raise Unreadable("nested too deeply") from None
    except ValueError as error:
        raise Unreadable("not JSON") from error


def find_record(document: object) -> Record:
    """Where nothing looks like a prompt, the document stands for the body: its path may still name the API."""
    if not isinstance(document, dict):
        raise Unreadable("not a JSON object")
    layers = _layers(document, _DEEPEST_WRAPPING)
    fields = ChainMap(*layers)
    time = next((fields[key] for key in _TIME_KEYS if fields.get(key) not in (None, "")), None)
    return Record(
        layers[-1],
        time,
        _name(layers, _PATH_KEYS),
        _name(layers, _SESSION_KEYS),
        _name(layers[::-1], _MODEL_KEYS),
    )


def holds_prompt(body: Json) -> bool:
    return any(isinstance(body.get(key), str | list) for key in _PROMPT_KEYS)


def _layers(document: Json, depth: int) -> list[Json]:
    """From the outside in. Logs often repeat `messages` beside the whole body, so the inner prompt wins."""
    for key in _BODY_KEYS if depth else ():
        inner = document.get(key)
        if isinstance(inner, str) and key != "input" and inner.lstrip().startswith("{"):
            try:
                inner = json.loads(inner)
            except (ValueError, RecursionError):
                raise Unreadable(f'the string in "{key}" is not JSON; was it cut short?') from None
        if isinstance(inner, dict) and holds_prompt((layers := _layers(inner, depth - 1))[-1]):
            return [document, *layers]
    return [document]


def _name(layers: list[Json], keys: tuple[str, ...]) -> str | None:
    values = (layer.get(key) for layer in layers for key in keys)
    return next((str(value) for value in values if type(value) in (str, int) and value != ""), None)
