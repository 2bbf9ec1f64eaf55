"""The emulated provider, and beside it the awkward upstreams, each under a path of its own."""

import asyncio
import gzip
import threading
from dataclasses import dataclass
from urllib.parse import parse_qsl

from headroom_middleware._cli.emulator import ProviderApp

COMPRESSED = gzip.compress(b'{"type": "message"}')
EVENT_STREAM = [(b"content-type", b"text/event-stream")]


@dataclass
class Seen:
    method: str
    target: bytes
    headers: list
    client: tuple
    body: bytes = b""
    complete: bool = False

    def header(self, name):
        return [value.decode("latin-1") for each, value in self.headers if each == name.encode()]


class Upstream:
    def __init__(self):
        self.provider = ProviderApp(record=True)
        self.seen = []
        self.caller_left = threading.Event()
        self.may_finish = threading.Event()

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return
        query = scope["query_string"]
        seen = Seen(scope["method"], scope["raw_path"] + (query and b"?" + query), scope["headers"], scope["client"])
        self.seen.append(seen)
        kind = scope["path"].split("/")[1]
        if kind == "v1":
            await self.provider(scope, receive, send)
            return
        while not seen.complete:
            message = await receive()
            if message["type"] == "http.disconnect":
                self.caller_left.set()
                return
            seen.body += message["body"]
            seen.complete = not message["more_body"]

        async def start(status=200, headers=()):
            await send({"type": "http.response.start", "status": status, "headers": headers})

        async def write(body, more=False):
            await send({"type": "http.response.body", "body": body, "more_body": more})

        if kind in ("held", "stalled", "broken"):
            await start(headers=EVENT_STREAM)
            await write(b": first\n\n", more=True)
        match kind:
            case "silent" | "stalled":
                await receive()
                self.caller_left.set()
            case "held":
                await asyncio.to_thread(self.may_finish.wait, 60)
                await write(b": last\n\n")
            case "broken":
                pass  # uvicorn drops the connection
            case "compressed":
                await start(headers=[(b"content-encoding", b"gzip"), (b"content-length", b"%d" % len(COMPRESSED))])
                await write(COMPRESSED)
            case "answer":  # with the status in the path and the headers in the query
                status = int(scope["path"].split("/")[2])
                await start(status, parse_qsl(query))
                await write(b"" if status in (204, 304) else b"as you asked")
            case _:
                await start()
                await write(seen.body)
