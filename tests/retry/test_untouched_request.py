"""The second call gets the request as it arrived, whatever the first did to its own."""

import json

from starlette.testclient import TestClient
from werkzeug.test import Client

from headroom_middleware import HeadroomMiddleware, HeadroomWSGIMiddleware
from tests.support.conversations import CLAUDE

BODY = json.dumps(CLAUDE.body()).encode()


def test_the_scope_is_untouched():
    seen = []

    async def app(scope, receive, send):
        body = (await receive())["body"]
        seen.append((scope["path"], list(scope["headers"]), dict(scope["state"]), "user" in scope))
        scope["path"], scope["user"], scope["state"]["tries"] = "/elsewhere", "ann", 1
        scope["headers"].append((b"x-upstream-key", b"1"))
        await send({"type": "http.response.start", "status": 200 if body == BODY else 422})
        await send({"type": "http.response.body"})

    assert TestClient(HeadroomMiddleware(app)).post(CLAUDE.path, content=BODY).status_code == 200
    path, headers, state, has_user = seen[1]
    assert (path, state, has_user) == (CLAUDE.path, {}, False)
    assert b"x-upstream-key" not in dict(headers)


def test_the_environ_is_untouched_and_both_lazy_responses_are_closed():
    seen, closed = [], []

    def app(environ, start_response):
        body = environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"]))
        seen.append((environ["PATH_INFO"], environ.get("HTTP_X_UPSTREAM_KEY")))
        environ["PATH_INFO"], environ["HTTP_X_UPSTREAM_KEY"] = "/elsewhere", "1"
        try:
            start_response("200 OK" if body == BODY else "422 Unprocessable", [("content-type", "text/plain")])
            yield from [b"ok"] if body == BODY else [b"x" * 2**15] * 8
        finally:
            closed.append(body == BODY)

    response = Client(HeadroomWSGIMiddleware(app)).post(CLAUDE.path, data=BODY, buffered=True)
    assert (response.status_code, response.data) == (200, b"ok")
    assert (seen, closed) == ([(CLAUDE.path, None)] * 2, [False, True])
