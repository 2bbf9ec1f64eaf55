"""The calls of a WSGI gateway for one request, and the response that the server iterates."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from .._exchange import ACTIVE_KEY, Exchange
from .._model.steps import Forward, Verdict
from .._telemetry.spans import restored_context, server_span_may_follow
from .wsgi_input import Input, watched

ResponseHeaders = list[tuple[str, str]]
Write = Callable[[bytes], object]


class Response:
    """The gateway's response. A class, since a generator that is closed before it starts cleans nothing up."""

    def __init__(
        self, app: WSGIApplication, exchange: Exchange, environ: WSGIEnvironment, start_response: StartResponse
    ) -> None:
        self._app, self._exchange, self._environ, self._start_response = app, exchange, environ, start_response
        self._iterable: Iterable[bytes] = ()
        self._chunks: Iterator[bytes] = iter(())
        self._original: WSGIEnvironment | None = None  # the request to send instead, should ours be refused
        self._held: _Held | None = None
        self._in_call = False
        self._input: Input | None = None  # until the gateway has read it, and the response has begun
        self._unsent: int | None = None  # of the length that the response declares

    def begin(self, body: bytes | None, step: Forward) -> None:
        environ, exchange = self._environ, self._exchange
        if body is not None:
            self._input = environ["wsgi.input"] = Input(body)
        if step.body is not None:
            self._original = dict(environ)
            environ.pop("HTTP_TRANSFER_ENCODING", None)
            self._input = environ["wsgi.input"] = Input(step.body)
            environ["CONTENT_LENGTH"] = str(len(step.body))
            if "HTTP_CONTENT_LENGTH" in environ:
                environ["HTTP_CONTENT_LENGTH"] = environ["CONTENT_LENGTH"]
        for name, value in step.headers.items():
            environ["HTTP_" + name.upper().replace("-", "_")] = value
        if self._input and server_span_may_follow():
            environ["wsgi.input"] = watched(self._input, self._start_span_late)
            with restored_context():
                self._call(environ)
        else:
            exchange.open_span()
            self._in_span(self._call, environ)
        if self._held:
            self._in_span(self._judge, self._held)

    def _start_span_late(self) -> None:
        """The handler is reading its body, so the framework's span is open by now."""
        if self._in_call and self._exchange.span is None and (span := self._exchange.open_span(backdated=False)):
            span.attach()

    def _call(self, environ: WSGIEnvironment) -> None:
        self._in_call = True
        try:
            self._iterable = self._app(environ, self._start)
        finally:
            self._in_call = False
        self._chunks = iter(self._iterable)

    def _in_span(self, step: Callable[..., Any], *arguments: Any) -> Any:
        """The server may run each step in another thread, so the span is made current for one at a time."""
        span = self._exchange.span
        if span is None:
            return step(*arguments)
        token = span.attach()
        try:
            return step(*arguments)
        finally:
            span.detach(token)

    def _start(self, status: str, headers: ResponseHeaders, *exc_info: Any, **keywords: Any) -> Write:
        code = int(status[:3]) if status[:3].isdecimal() else 0

        named = {name.lower(): value for name, value in headers}

        def start() -> Write:
            self._original = self._held = self._unsent = None
            sent, length = headers, named.get("content-length", "")
            if self._exchange.shortens_response:
                sent = [each for each in headers if each[0].lower() != "content-length"]
            elif length.isdecimal() and len(length) < 19:
                self._unsent = int(length)
            write = self._start_response(status, sent, *exc_info, **keywords)
            return lambda chunk: write(self._passing(chunk))

        self._exchange.open_span()
        if self._exchange.respond(code, named) is Verdict.PASS:
            return start()
        held = self._held = _Held(start)
        return lambda chunk: self._write_held(held, chunk)

    def _write_held(self, held: "_Held", chunk: bytes) -> None:
        if held.write:
            held.write(chunk)
        elif not held.refused:
            held.chunks.append(chunk)
            held.obey(self._exchange.judge(chunk, last=False))
            while held.write and held.chunks:
                held.write(held.chunks.pop(0))

    def _judge(self, held: "_Held", *first: bytes) -> None:
        """Read on until we know whether the held answer is the client's. If it is not, call the gateway again."""
        chunks = chain(first, self._chunks)
        while self._held is held and not held.refused:
            try:
                chunk = next(chunks, None)
            except Exception as error:  # the gateway's, which propagates after the answer that it gave
                self._chunks = _raising(error)
                if self._held is held and not held.refused:
                    self._exchange.stop_holding()
                    held.obey(Verdict.PASS)
                break
            if self._held is not held:  # the gateway has started its response anew
                self._chunks = chain([] if chunk is None else [chunk], self._chunks)
                return
            if not held.refused:
                held.chunks += [] if chunk is None else [chunk]
                held.obey(self._exchange.judge(chunk or b"", last=chunk is None))
        if held.refused and self._original:
            environ, self._original, self._held = self._original, None, None
            self._close_iterable()
            if self._input:
                self._input.close()
            self._input = environ["wsgi.input"]
            self._call(environ)
        else:
            self._chunks = chain(held.chunks, self._chunks)

    def __iter__(self) -> Iterator[bytes]:
        return self

    def __next__(self) -> bytes:
        span = self._exchange.span
        try:
            if self._original is None and not (span and span.is_traced):
                return self._passing(next(self._chunks))
            return self._passing(self._in_span(self._next_judged))
        except StopIteration:
            rest = self._exchange.feed(b"", last=True)
            self._exchange.finish()
            if rest:
                return rest
            raise
        except BaseException as error:
            self._exchange.finish(error)
            raise

    def _passing(self, chunk: bytes) -> bytes:
        if self._input and self._input.let_go_if_read():
            self._input = None
        chunk = self._exchange.feed(chunk)
        if self._unsent is not None:
            self._unsent -= len(chunk)
            if self._unsent <= 0:  # some servers stop here, and never call `close`
                self._exchange.finish()
        return chunk

    def _next_judged(self) -> bytes:
        chunk = next(self._chunks, None)
        while self._held:  # `start_response` may come as late as this
            self._judge(self._held, *([] if chunk is None else [chunk]))
            chunk = next(self._chunks, None)
        if chunk is None:
            raise StopIteration
        return chunk

    def _close_iterable(self) -> None:
        iterable, self._iterable = self._iterable, ()
        if close := getattr(iterable, "close", None):
            close()

    def close(self, error: BaseException | None = None) -> None:
        try:
            self._in_span(self._close_iterable)
        finally:
            self._environ.pop(ACTIVE_KEY, None)
            self._exchange.finish(error)


def _raising(error: Exception) -> Iterator[bytes]:
    yield from ()
    raise error


class _Held:
    """An answer that the server has not been told of."""

    def __init__(self, start: Callable[[], Write]) -> None:
        self._start = start
        self.chunks: list[bytes] = []
        self.refused = False
        self.write: Write | None = None  # once it has passed

    def obey(self, verdict: Verdict) -> None:
        self.refused = verdict is Verdict.RETRY
        if verdict is Verdict.PASS:
            self.write = self._start()
