import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from threading import Event

import pytest

from headroom_middleware import HeadroomMiddleware, HeadroomWSGIMiddleware
from tests.support.bodies import accept, compact, editable, user
from tests.support.harness import MESSAGES, wsgi_environ
from tests.support.meaning import assert_same_meaning, marker_paths

MIB = 2**20
BODY = compact(editable())
LENGTHS = pytest.mark.parametrize("headers", [{}, {"content-length": None}], ids=["with_length", "chunked"])


@LENGTHS
@pytest.mark.parametrize(("limit", "reason"), [(len(BODY), None), (len(BODY) - 1, "too_large"), (1, "too_large")])
def test_a_body_past_the_limit_passes_byte_for_byte(gateway, headers, limit, reason):
    outcome = gateway(accept, max_body_bytes=limit).post(MESSAGES, BODY, headers)
    assert (outcome.attributes.get("headroom.skip.reason"), outcome.forwarded == BODY) == (reason, bool(reason))


@LENGTHS
def test_a_body_of_several_megabytes_is_rewritten_like_any_other(gateway, headers):
    body = editable(messages=[user("é" * MIB)])
    outcome = gateway(accept, placement="fixed").post(MESSAGES, body, headers)
    assert len(marker_paths(outcome.json)) == 3
    assert_same_meaning(outcome.sent, outcome.forwarded)


@cache
def spaces(size):
    """The same object each time, so that a huge upload costs the test no memory."""
    return b" " * size


class Upload:
    """Sends `size` bytes to a middleware of its own, stalls until told to leave, and then disconnects."""

    def __init__(self, size, leave):
        self.left, self.leave, self.stalled, self.result = size, leave, Event(), None

    def read(self, size):
        size = min(size, self.left)
        self.left -= size
        if not size:
            self.stalled.set()
            self.leave.wait()
            raise OSError("the client has left")
        return spaces(size)

    def asgi(self):
        async def receive():
            try:
                return {"type": "http.request", "body": self.read(MIB), "more_body": True}
            except OSError:
                return {"type": "http.disconnect"}

        async def app(scope, receive, send):
            self.answer(scope)

        scope = {"type": "http", "method": "POST", "path": MESSAGES, "headers": []}
        asyncio.run(HeadroomMiddleware(app)(scope, receive, None))

    def wsgi(self):
        environ = wsgi_environ(MESSAGES, b"", {}) | {"wsgi.input": self}
        HeadroomWSGIMiddleware(lambda environ, start_response: self.answer(environ))(environ, None).close()

    def answer(self, request):
        self.result = request["headroom"]
        self.stalled.set()
        return []


@contextmanager
def stalled_uploads(shell, *sizes):
    leave = Event()
    uploads = [Upload(size, leave) for size in sizes]
    with ThreadPoolExecutor(len(sizes)) as threads:
        try:
            for upload in uploads:
                threads.submit(getattr(upload, shell))
                assert upload.stalled.wait(60)
            yield uploads
        finally:
            leave.set()


def test_the_default_limit_is_64_mib(shell):
    with stalled_uploads(shell, 64 * MIB, 64 * MIB + 1) as (within, past):
        assert (within.result, past.result.skip_reason) == (None, "too_large")


@LENGTHS
def test_a_process_holds_256_mib_at_most_and_the_rest_passes_byte_for_byte(shell, gateway, headers):
    front = gateway(accept)
    with stalled_uploads(shell, *[64 * MIB] * 3, 64 * MIB - len(BODY)):
        assert front.post(MESSAGES, BODY, headers).result.edits
        outcome = front.post(MESSAGES, BODY + b" ", headers)
        assert (outcome.forwarded, outcome.attributes["headroom.skip.reason"]) == (outcome.sent, "busy")
    assert front.post(MESSAGES, BODY + b" ", headers).result.edits


def test_held_bytes_are_given_back_however_a_request_ends(shell, gateway):
    front = gateway(accept)
    with stalled_uploads(shell, *[64 * MIB] * 3, 64 * MIB - len(BODY)):
        front.post(MESSAGES, BODY[:-1])
        gateway(accept, max_body_bytes=len(BODY) - 1).post(MESSAGES, BODY, {"content-length": None})
        with pytest.raises(KeyError):
            gateway(lambda call: {}["answer"]).post(MESSAGES, BODY)
        assert front.post(MESSAGES, BODY).result.edits
        assert front.post(MESSAGES, BODY + b" ").result.skip_reason == "busy"
