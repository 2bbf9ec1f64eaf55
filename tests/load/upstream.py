"""The upstream of the load run, an ASGI app. It refuses a request whose meaning has changed."""

import asyncio
import json
from collections import Counter

from tests.load import traffic
from tests.support.meaning import assert_same_meaning

_PAUSE = 0.01  # between the pieces of a stream
_GATHER_TIMEOUT = 60


class Upstream:
    """`GET /N` returns the counts so far, and holds the next streams until N are open at once."""

    def __init__(self):
        self._open = 0
        self._reset(0)

    def _reset(self, wanted):
        self._counts, self._wanted, self._gathered = Counter(), wanted, asyncio.Event()

    async def __call__(self, scope, receive, send):
        body, more = b"", True
        while more:
            message = await receive()
            body, more = body + message.get("body", b""), message.get("more_body")
        if scope["method"] == "GET":
            await _send_whole(send, 200, json.dumps({**self._counts, "open": self._open}).encode())
            if wanted := scope["path"][1:]:
                self._reset(int(wanted))
            return
        number = int(dict(scope["headers"])[b"x-number"])
        sent = traffic.request(number)[2]
        self._counts.update(requests=1, edited=body != sent)
        if not _same_meaning(sent, body):
            await _send_whole(send, 409, b"{}")
        elif not traffic.streams(number):
            await _send_whole(send, 200, *traffic.answer(number))
        else:
            self._open += 1
            try:
                await self._stream(number, receive, send)
            finally:
                self._open -= 1

    async def _stream(self, number, receive, send):
        first, *rest = traffic.answer(number)
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
        await send({"type": "http.response.body", "body": first, "more_body": True})
        self._counts["most_open"] = max(self._counts["most_open"], self._open)
        if self._open >= self._wanted:
            self._gathered.set()
        await asyncio.wait_for(self._gathered.wait(), _GATHER_TIMEOUT)
        if traffic.leaves(number):  # never ends, so only the gateway's hanging up can close it
            left = asyncio.ensure_future(receive())
            while not (await asyncio.wait([left], timeout=5 * _PAUSE))[0]:
                await send({"type": "http.response.body", "body": b" ", "more_body": True})
            return
        for piece in rest:
            await asyncio.sleep(_PAUSE)
            await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body"})


def _same_meaning(sent, forwarded):
    try:
        assert_same_meaning(sent, forwarded)
    except (AssertionError, ValueError):
        return False
    return True


async def _send_whole(send, status, body):
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


app = Upstream()
