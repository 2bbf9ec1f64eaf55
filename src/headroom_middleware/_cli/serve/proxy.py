"""An ASGI application that relays each request to the upstream, holding neither body."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import anyio
import httpx
import orjson

from .headers import for_client, for_upstream
from .upstream import Upstream

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_logger = logging.getLogger("headroom_middleware.serve")
_ERROR_TYPES = {400: "invalid_request_error", 502: "api_error", 504: "timeout_error"}


class BrokenResponse(Exception):
    """The upstream failed midway. Only a dropped connection tells the client that it has not got everything."""


class Proxy:
    def __init__(self, upstream: Upstream, on_shutdown: Callable[[], None] = lambda: None) -> None:
        self._upstream = upstream
        self._on_shutdown = on_shutdown

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._live(receive, send)
        elif url := self._upstream.locate(scope["raw_path"], scope["query_string"]):
            await self._relay(scope, url, _Client(receive), send)
        else:
            await _send_error(send, 400, "The request's target must be a path, with no '..' in it.")

    async def _live(self, receive: Receive, send: Send) -> None:
        await receive()
        await send({"type": "lifespan.startup.complete"})
        await receive()
        await self._upstream.close()
        await asyncio.to_thread(self._on_shutdown)
        await send({"type": "lifespan.shutdown.complete"})

    async def _relay(self, scope: Message, url: httpx.URL, client: "_Client", send: Send) -> None:
        started = False
        try:
            with client.presence:
                headers, body = for_upstream(scope["headers"]), await client.body()
                async with self._upstream.call(scope["method"], url, headers, body) as response:
                    started = True
                    headers = for_client(response.headers.raw)
                    await send({"type": "http.response.start", "status": response.status_code, "headers": headers})
                    async for chunk in response.aiter_raw():
                        await send({"type": "http.response.body", "body": chunk, "more_body": True})
        except httpx.TransportError as error:
            failure = _describe(error)
            if started:
                _logger.warning("The upstream broke off its response: %s", failure)
                raise BrokenResponse(failure) from None
            _logger.warning("The upstream did not answer: %s", failure)
            status = 504 if isinstance(error, httpx.TimeoutException) else 502
            await _send_error(send, status, f"The upstream did not answer: {type(error).__name__}.")
        else:
            if not client.presence.cancelled_caught:
                await send({"type": "http.response.body"})
        finally:
            client.stop_watching()


class _Client:
    """Reads the request's body, and cancels what runs in `presence` when the client leaves."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._watcher: asyncio.Task[None] | None = None
        self.presence = anyio.CancelScope()

    async def body(self) -> bytes | AsyncIterator[bytes]:
        first = await self._next_piece()
        return first if self._watcher else self._pieces(first)

    def stop_watching(self) -> None:
        if self._watcher:
            self._watcher.cancel()

    async def _pieces(self, first: bytes) -> AsyncIterator[bytes]:
        yield first
        while not self._watcher:
            yield await self._next_piece()

    async def _next_piece(self) -> bytes:
        message = await self._receive()
        if message["type"] == "http.disconnect":
            self.presence.cancel()
            await anyio.sleep_forever()  # raises at once, so a part of the body never passes for all of it
        if not message.get("more_body"):
            self._watcher = asyncio.create_task(self._watch())
        piece: bytes = message.get("body", b"")
        return piece

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self.presence.cancel()


def _describe(error: httpx.TransportError) -> str:
    """The message of a protocol error can quote a header."""
    name = type(error).__name__
    return f"{name} ({error})" if isinstance(error, httpx.ConnectError) else name


async def _send_error(send: Send, status: int, message: str) -> None:
    """In a shape from which both Anthropic's and OpenAI's SDKs take the message."""
    body = orjson.dumps({"type": "error", "error": {"type": _ERROR_TYPES[status], "message": message}})
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
