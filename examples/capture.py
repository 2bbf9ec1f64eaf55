"""Write an hour of a gateway's model calls to a traffic file, for `headroom-middleware replay`.

    app.add_middleware(CaptureASGI, path="traffic.jsonl")  # added last, so that it sees requests as they were sent
    app.wsgi_app = CaptureWSGI(app.wsgi_app, path="traffic.jsonl")

WARNING: the file holds every prompt in full, with your users' data, their tool results and any secret in them.
Get leave to collect it, keep it on the gateway's machine, and delete it after the replay.

This needs only the standard library: copy it into your gateway.
"""

import io
import json
import os
import re
import time
from contextlib import suppress

MODEL_CALL = re.compile(
    r"(/v1/messages|/chat/completions|/responses|/(invoke|converse)[-a-z]*|:\w*([rR]awPredict|[gG]enerateContent))/?$"
)
LONGEST_BODY = 64 * 2**20


class Capture:
    """Each worker captures for `seconds` from its start, and all stop once the file holds `most_bytes`."""

    def __init__(self, app, path, seconds=3600, most_bytes=2**30):
        self.app, self.most_bytes = app, most_bytes
        self.end = time.time() + seconds
        self.file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)

    def wants(self, method, path):
        if method != "POST" or time.time() >= self.end or not MODEL_CALL.search(path):
            return False
        return os.fstat(self.file).st_size < self.most_bytes

    def write(self, start, path, session, body):
        """No other header and no query, since they hold keys. One write a line, so workers can share the file."""
        with suppress(OSError, UnicodeError):  # a full disk must not fail a request
            line = {"time": start, "first_byte_time": time.time(), "path": path, "session_id": session}
            os.write(self.file, json.dumps(line | {"request": body.decode()}).encode() + b"\n")


class CaptureASGI(Capture):
    async def __call__(self, scope, receive, send):
        if scope["type"] != "http" or not self.wants(scope["method"], scope["path"]):
            return await self.app(scope, receive, send)
        start, path, body = time.time(), scope["path"], bytearray()
        session = dict(scope["headers"]).get(b"x-session-id", b"").decode("latin-1")

        async def copying():
            message = await receive()
            if len(body) <= LONGEST_BODY:
                body.extend(message.get("body", b""))
            return message

        async def watching(message):
            if message["type"] == "http.response.start" and message["status"] == 200 and len(body) <= LONGEST_BODY:
                self.write(start, path, session, body)
            await send(message)

        return await self.app(scope, copying, watching)


class CaptureWSGI(Capture):
    """A body without a Content-Length is not captured."""

    def __call__(self, environ, start_response):
        path, length = environ.get("PATH_INFO", ""), environ.get("CONTENT_LENGTH", "")
        fits = re.fullmatch(r"[0-9]{1,9}", length) and int(length) <= LONGEST_BODY
        if not fits or not self.wants(environ["REQUEST_METHOD"], path):
            return self.app(environ, start_response)
        start, body = time.time(), bytearray()
        while len(body) < int(length) and (piece := environ["wsgi.input"].read(int(length) - len(body))):
            body += piece
        environ["wsgi.input"] = io.BytesIO(body)

        def watching(status, *rest):
            if status.startswith("200"):
                self.write(start, path, environ.get("HTTP_X_SESSION_ID"), body)
            return start_response(status, *rest)

        return self.app(environ, watching)
