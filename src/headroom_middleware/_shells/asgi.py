"""The ASGI shell. It moves bytes and decides nothing."""

from collections import deque
from collections.abc import Awaitable, Callable, Iterable, MutableMapping, Sequence
from contextlib import suppress
from typing import Any, Unpack

from asgiref.sync import sync_to_async

from .._apis.routes import Match
from .._engine import Engine
from .._exchange import ACTIVE_KEY, RESULT_KEY, Exchange
from .._model.steps import Forward, Step, Verdict
from .._settings import Options
from .._telemetry.setup import OWN_PROVIDERS, flush

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Any, Any, Any], Awaitable[None]]  # loose, since each framework types a scope its own way

_OFF_LOOP_BYTES = 2 * 2**20  # a larger body is worked on in a thread
_FRAMING_HEADERS = (b"content-length", b"transfer-encoding")


class HeadroomMiddleware:
    """Make an ASGI gateway's prompts cache, and explain each miss. docs/settings.md describes the options."""

    def __init__(self, app: App, **options: Unpack[Options]) -> None:
        if hasattr(app, "wsgi_app") or getattr(app, "__name__", "") == "wsgi_app":
            raise TypeError("HeadroomMiddleware is for ASGI; a Flask app takes HeadroomWSGIMiddleware")
        self.app = app
        self._engine = Engine(options)

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "http" and scope.get("method") == "POST" and ACTIVE_KEY not in scope:
            path, root = scope.get("path", ""), scope.get("root_path")
            # Servers differ on whether the path includes the root.
            if route := self._engine.match(root + path if root and not path.startswith(root) else path):
                return await self._exchange(route, scope, receive, send)
        elif OWN_PROVIDERS and scope["type"] == "lifespan":
            send = _flushing(send)
        return await self.app(scope, receive, send)

    async def _exchange(self, route: Match, scope: Scope, receive: Receive, send: Send) -> None:
        headers = scope["headers"] = _reusable(scope.get("headers", ()))
        exchange = Exchange(self._engine, route, _decode(headers))
        scope[RESULT_KEY], scope[ACTIVE_KEY] = exchange.result, True
        span = token = None
        try:
            original = _Request(receive)
            await original.take_in(exchange)
            edited = None
            if exchange.result.skip_reason is None:
                edited = (await self._prepare(exchange, original.whole_body())).body
            if span := exchange.open_span():
                token = span.attach()
            if edited:
                call = _Call(exchange, send, scope, _with_length(scope, len(edited)), original)
                request, edited = _Request(receive, {**original.messages[0], "body": edited}), None
                await call.run(self.app, request.receive)
                if not call.refused:
                    return
            await _Call(exchange, send, scope, scope, None).run(self.app, original.receive)
        except BaseException as error:
            exchange.finish(error)
            raise
        finally:
            exchange.finish()
            scope.pop(ACTIVE_KEY, None)
            if span:
                span.detach(token)

    async def _prepare(self, exchange: Exchange, body: bytes) -> Forward:
        heavy = len(body) > _OFF_LOOP_BYTES
        step = await _off_loop(exchange, exchange.start, body) if heavy else exchange.start(body)
        while not isinstance(step, Forward):
            fetched = await self._engine.fetch_async(step.keys)
            step = await _off_loop(exchange, exchange.resume, fetched) if heavy else exchange.resume(fetched)
        return step


def _flushing(send: Send) -> Send:
    """After a SIGTERM, uvicorn ends without running exit handlers."""

    async def flush_and_send(message: Message) -> None:
        if message["type"].startswith("lifespan.shutdown"):
            with suppress(Exception):  # the exporters log their own failures
                await sync_to_async(flush, thread_sensitive=False)()
        await send(message)

    return flush_and_send


async def _off_loop(exchange: Exchange, step: Callable[..., Step], *arguments: Any) -> Step:
    try:
        return await sync_to_async(step, thread_sensitive=False)(*arguments)
    except Exception as error:  # no thread to be had, or an event loop that is not asyncio's
        exchange.failed("read", error)
        exchange.skip("error")
        return Forward()


class _Request:
    """The messages that we hold of a request, and after them the server's own."""

    __slots__ = ("_receive", "messages")

    def __init__(self, receive: Receive, *messages: Message) -> None:
        self._receive, self.messages = receive, deque(messages)

    async def take_in(self, exchange: Exchange) -> int:
        """Receive as much of the body as we may hold, and return its size."""
        size, more = 0, True
        while more and exchange.result.skip_reason is None:
            message = await self._receive()
            piece, more = len(message.get("body", b"")), message.get("more_body", False)
            if message["type"] != "http.request":
                exchange.skip("incomplete_body")
            elif more and not piece:
                continue
            self.messages.append(message)
            exchange.take(piece)
            size += piece
        return size

    def whole_body(self) -> bytes:
        """Leaves one message with all of it, so that the body is held once."""
        body = self.messages[0].get("body")
        if len(self.messages) > 1 or type(body) is not bytes:
            body = b"".join([message.get("body", b"") for message in self.messages])
            self.messages = deque([{**self.messages[-1], "body": body, "more_body": False}])
        return body

    async def receive(self) -> Message:
        return self.messages.popleft() if self.messages else await self._receive()


def _reusable(headers: Iterable[Any]) -> Any:
    return headers if type(headers) is list else list(headers)


def _decode(headers: Sequence[tuple[bytes, bytes]]) -> dict[str, str]:
    decoded = {name.decode("latin-1").lower(): value.decode("latin-1") for name, value in headers}
    if len(decoded) < len(headers):  # a repeated header, whose values are joined as under WSGI
        values: dict[str, list[str]] = {}
        for name, value in headers:
            values.setdefault(name.decode("latin-1").lower(), []).append(value.decode("latin-1"))
        return {name: ",".join(each) for name, each in values.items()}
    return decoded


def _with_length(scope: Scope, length: int) -> Scope:
    """A copy for the edited request. The original stays untouched, in case that has to be sent after all."""
    headers = [header for header in scope["headers"] if header[0].lower() not in _FRAMING_HEADERS]
    copy = {**scope, "headers": [*headers, (b"content-length", b"%d" % length)]}
    if "state" in scope:
        copy["state"] = dict(scope["state"])
    return copy


class _Call:
    """One call of the gateway. `original` is the request to send instead, should this one be refused."""

    def __init__(self, exchange: Exchange, send: Send, outer: Scope, scope: Scope, original: _Request | None) -> None:
        self._exchange, self._send, self._outer, self._scope, self._original = exchange, send, outer, scope, original
        self.refused = self._flowing = self._trailers = False
        self._held: list[Message] = []

    async def run(self, app: App, receive: Receive) -> None:
        try:
            await app(self._scope, receive, self.send)
        except Exception:
            if self._held:  # the gateway's error propagates, after the answer that it gave
                self._exchange.stop_holding()
                await self._obey(Verdict.PASS)
            raise
        else:
            if self._held:
                await self._obey(self._exchange.judge(b"", last=True))
        finally:
            if not self.refused:
                self._share_scope()

    async def send(self, message: Message) -> None:
        if not self._flowing:
            return await self._open(message)
        kind = message["type"]
        if kind == "http.response.body":
            self._exchange.feed(message.get("body", b""))
            ends = not message.get("more_body") and not self._trailers
        elif kind == "http.response.trailers":
            ends = not message.get("more_trailers")
        else:
            ends = kind == "http.response.pathsend"
        await self._send(message)
        if ends:
            self._exchange.finish()
        return None

    async def _open(self, message: Message) -> None:
        if self.refused:
            return
        if self._held:
            self._held.append(message)
            await self._obey(self._exchange.judge(message.get("body", b""), last=not message.get("more_body")))
        elif message["type"] == "http.response.start":
            if "headers" in message:
                message["headers"] = _reusable(message["headers"])
            self._held, self._trailers = [message], bool(message.get("trailers"))
            await self._obey(self._exchange.respond(message["status"], _decode(message.get("headers", ()))))
        else:
            await self._send(message)

    async def _obey(self, verdict: Verdict) -> None:
        if verdict is Verdict.RETRY:
            self.refused, self._held = True, []
        elif verdict is Verdict.PASS:
            held, self._held, self._flowing = self._held, [], True
            if self._original:
                self._original.messages.clear()
            self._share_scope()
            for message in held:
                await self.send(message)

    def _share_scope(self) -> None:
        """Outer layers read what inner ones add, such as the route, and would miss it on our copy."""
        if self._scope is not self._outer:
            if self._scope.keys() != self._outer.keys():
                self._outer.update({key: self._scope[key] for key in self._scope.keys() - self._outer.keys()})
            if "state" in self._scope:
                self._outer["state"].update(self._scope["state"])
