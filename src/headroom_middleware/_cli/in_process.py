"""Send a call through the WSGI middleware, with no server."""

import io
from typing import Any
from wsgiref.types import WSGIApplication, WSGIEnvironment

from headroom_middleware import Result

from .calls import Call


def send_through(middleware: WSGIApplication, call: Call) -> Result:
    environ: WSGIEnvironment = {
        "REQUEST_METHOD": "POST",
        "PATH_INFO": call.path,
        "CONTENT_TYPE": "application/json",
        "CONTENT_LENGTH": str(len(call.body)),
        "wsgi.input": io.BytesIO(call.body),
    }
    if call.session:
        environ["HTTP_X_SESSION_ID"] = call.session
    response: Any = middleware(environ, _discard_response)
    b"".join(response)
    response.close()
    result: Result = environ["headroom"]
    return result


def _discard_response(*_: object) -> Any:
    return lambda chunk: None
