"""A FastAPI gateway that forwards every POST to one upstream.

UPSTREAM_URL=https://api.anthropic.com uvicorn examples.fastapi_gateway:app
"""

import os
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from urllib.parse import quote

import httpx
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.types import Receive, Scope, Send

from headroom_middleware import HeadroomMiddleware, configure_opentelemetry

# Each hop sets these for itself.
PER_HOP = {"connection", "content-length", "date", "expect", "host", "keep-alive", "server", "transfer-encoding"}

if any(os.environ.get(f"OTEL_EXPORTER_OTLP_{name}") for name in ("ENDPOINT", "TRACES_ENDPOINT", "METRICS_ENDPOINT")):
    configure_opentelemetry()

upstream = httpx.AsyncClient(
    base_url=os.environ["UPSTREAM_URL"],
    headers={"accept-encoding": "identity"},  # bytes pass as they are, so only the caller may ask for compression
    timeout=httpx.Timeout(600, connect=10),
    limits=httpx.Limits(max_connections=None, max_keepalive_connections=20),  # a stream holds one for minutes
)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with upstream:
        yield


app = FastAPI(lifespan=lifespan)
app.add_middleware(HeadroomMiddleware)


class Relay(StreamingResponse):
    """Passes an upstream response on, and closes it even when the caller leaves midway."""

    def __init__(self, answer: httpx.Response) -> None:
        headers = {name: value for name, value in answer.headers.items() if name not in PER_HOP}
        super().__init__(answer.aiter_raw(), answer.status_code, headers)
        self.answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self.answer):
            await super().__call__(scope, receive, send)


@app.post("/{path:path}")
async def forward(request: Request, path: str) -> Relay:
    url = httpx.URL(path="/" + quote(path.lstrip("/"), safe="/:@"), query=request.scope["query_string"] or None)
    headers = [(name, value) for name, value in request.headers.raw if name.decode().lower() not in PER_HOP]
    outgoing = upstream.build_request("POST", url, headers=headers, content=await request.body())
    return Relay(await upstream.send(outgoing, stream=True))


@app.exception_handler(httpx.TransportError)
async def bad_gateway(request: Request, error: httpx.TransportError) -> JSONResponse:
    return JSONResponse({"error": {"message": f"The upstream did not answer: {type(error).__name__}"}}, 502)
