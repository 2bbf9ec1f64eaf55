"""One way to run the traffic: the WSGI middleware, called in process, in front of a provider of its own."""

import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, NamedTuple
from wsgiref.types import StartResponse, WSGIEnvironment

from headroom_middleware import HeadroomWSGIMiddleware, Result

from ..calls import Call
from ..emulator import Provider, Refused, Usage
from ..emulator.replies import FORMATS, common
from ..in_process import send_through
from ..settings import OFFLINE

ARMS: dict[str, dict[str, str]] = {
    "as_sent": {"mode": "observe"},
    "fixed": {"placement": "fixed"},
    "adaptive": {"placement": "adaptive"},
}


class Outcome(NamedTuple):
    usage: Usage
    result: Result


class Arm:
    def __init__(self, settings: Mapping[str, Any], aliases: Mapping[str, str]) -> None:
        self._provider, self._aliases, self._now = Provider(), aliases, 0.0
        self._middleware = HeadroomWSGIMiddleware(self._gateway, **{**OFFLINE, **settings, "clock": lambda: self._now})
        self._call: Call
        self._verdict: Usage | Refused

    def send(self, call: Call, now: float) -> Outcome:
        """Raises `Refused`."""
        self._call, self._now = call, now
        result = send_through(self._middleware, call)
        if isinstance(self._verdict, Refused):
            raise self._verdict
        return Outcome(self._verdict, result)

    def _gateway(self, environ: WSGIEnvironment, start_response: StartResponse) -> list[bytes]:
        api, model = self._call.api, self._aliases.get(self._call.model, self._call.model)
        answer, refuse = FORMATS[api]
        try:
            self._verdict = self._provider.serve(api, json.load(environ["wsgi.input"]), self._now, model=model)
            # With no output, the cost that the middleware reports is that of the prompt alone.
            reply = answer(common.Call({}, model, False, self._verdict, output_tokens=0))
        except (Refused, json.JSONDecodeError, RecursionError) as error:
            self._verdict = error if isinstance(error, Refused) else Refused(f"The body cannot be parsed: {error}")
            reply = refuse(self._verdict)
        start_response(f"{reply.status} {HTTPStatus(reply.status).phrase}", [("Content-Type", reply.content_type)])
        return reply.chunks
