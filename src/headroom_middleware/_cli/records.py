"""One logged request: its body, and what the log says beside it."""

import json
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

OTHER_INVOKE = "Bedrock InvokeModel, other than Claude's Messages"

_PROMPT_KEYS = ("messages", "input", "contents", "prompt", "inputText")


class Unreadable(Exception):
    """The text is not a request, or not all of one. The message says why."""


class NotCovered(Exception):
    """A request to an API that the middleware leaves alone. The message names it."""


@dataclass(frozen=True, slots=True)
class Record:
    body: Json
    model: str | None = None
    path: str | None = None
    api: str | None = None  # as `Route` names it, where the log does
    time: object = None  # as logged
    wait: float | None = None  # seconds until the answer began
    session: str | None = None
    session_may_be_made_up: bool = False
    unbilled: str | None = None  # why no provider charged for it
    caveats: tuple[str, ...] = ()  # how it may differ from what was sent and billed


def holds_prompt(body: Json) -> bool:
    return any(isinstance(body.get(key), str | list) for key in _PROMPT_KEYS)


def embedded(holder: Json, key: str) -> Any:
    """Logs keep JSON now as it is, now in a string."""
    value = holder.get(key)
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            raise Unreadable(f'the string in "{key}" is not JSON; was it cut short?') from None
    return value


def object_at(holder: Json, key: str) -> Json:
    value = holder.get(key)
    return value if isinstance(value, dict) else {}


def objects(value: Any) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def first_name(holders: list[Json], *keys: str) -> str | None:
    values = (holder.get(key) for holder in holders for key in keys)
    return next((str(value).strip() for value in values if type(value) in (str, int) and str(value).strip()), None)
