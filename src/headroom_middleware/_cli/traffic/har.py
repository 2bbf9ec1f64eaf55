"""An entry of an HTTP Archive, as browsers and debugging proxies save it."""

import base64
from http import HTTPStatus
from urllib.parse import unquote

import msgspec

from ..emulator import find_endpoint
from ..records import Json, NotCovered, Record, Unreadable, embedded, first_name, holds_prompt, object_at, objects

_OTHER = "HTTP requests that are no model calls"
_SESSION_HEADERS = ("session-id", "session_id")  # how the names end


def is_entry(document: Json) -> bool:
    return "postData" in object_at(document, "request") or ("startedDateTime" in document and "request" in document)


def read_entry(entry: Json) -> Record:
    request = object_at(entry, "request")
    url = str(request.get("url"))
    if str(request.get("method", "POST")).strip().upper() != "POST":
        raise NotCovered(_OTHER)
    is_model_call = find_endpoint(url.partition("?")[0].rstrip("/")) is not None
    try:
        body = _body(object_at(request, "postData"))
    except Unreadable:
        if is_model_call:
            raise
        raise NotCovered(_OTHER) from None
    if not is_model_call and not (holds_prompt(body) and "model" in body) and "/model" not in unquote(url):
        raise NotCovered(_OTHER)

    status = _number(object_at(entry, "response").get("status"))
    sessions = [each for each in objects(request.get("headers")) if _names_a_session(str(each.get("name")))]
    return Record(
        body,
        model=first_name([body], "model"),
        path=url,
        time=entry.get("startedDateTime") or None,
        wait=_wait(entry),
        session=first_name(sessions, "value"),
        unbilled=f"it was answered with {status:g}" if status >= HTTPStatus.MULTIPLE_CHOICES else None,
    )


def _body(posted: Json) -> Json:
    text = posted.get("text")
    if not text:
        raise Unreadable("the HAR entry was saved without its request body")
    if posted.get("encoding") == "base64":
        try:
            text = base64.b64decode(str(text)).decode()
        except ValueError:
            text = None
    body = embedded({"postData": text}, "postData")
    if not isinstance(body, dict):
        raise Unreadable("the HAR entry's request body is not a JSON object")
    return body


def _names_a_session(header: str) -> bool:
    return header.lower().endswith(_SESSION_HEADERS) and "parent" not in header.lower()


def _wait(entry: Json) -> float | None:
    """Here `time` is how long the exchange took, in milliseconds, and -1 means unknown."""
    whole, receiving = _number(entry.get("time")), _number(object_at(entry, "timings").get("receive"))
    if not 0 < whole < 10**9:
        return None
    return (whole - receiving if 0 < receiving <= whole else whole) / 1000


def _number(value: object) -> float:
    """A tool that rewrites the file may spell 429 as "429" or 429.0. What is no number is HAR's unknown."""
    try:
        return msgspec.convert(value, float, strict=False)
    except msgspec.ValidationError:
        return -1
