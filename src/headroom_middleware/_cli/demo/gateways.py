"""The demo's two gateways, cut down from those in examples/, which the wheel does not ship."""

from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager
from typing import Any

import fastapi
import flask
import httpx
from fastapi.responses import StreamingResponse
from starlette.background import BackgroundTask

from headroom_middleware import HeadroomMiddleware, HeadroomWSGIMiddleware, Result

from .loopback import serve_asgi, serve_wsgi

Settings = Mapping[str, Any] | None  # the middleware's keyword arguments; None leaves it out
Gateway = Callable[[str, Settings, list[Result]], AbstractContextManager[str]]

_JSON = {"content-type": "application/json"}


def fastapi_gateway(upstream_url: str, settings: Settings, results: list[Result]) -> AbstractContextManager[str]:
    upstream = httpx.AsyncClient(base_url=upstream_url, headers=_JSON, trust_env=False)

    @asynccontextmanager
    async def lifespan(app: fastapi.FastAPI) -> AsyncIterator[None]:
        async with upstream:
            yield

    exported = settings is not None and "tracer_provider" not in settings
    app = fastapi.FastAPI(lifespan=lifespan, telemetry={"tracing": exported, "metrics": exported})
    if settings is not None:
        app.add_middleware(HeadroomMiddleware, **settings)

    @app.post("/{path:path}")
    async def forward(request: fastapi.Request, path: str) -> StreamingResponse:
        if settings is not None:
            results.append(request.scope["headroom"])
        answer = await upstream.send(upstream.build_request("POST", path, content=await request.body()), stream=True)
        content_type = answer.headers["content-type"]
        return StreamingResponse(
            answer.aiter_raw(), answer.status_code, media_type=content_type, background=BackgroundTask(answer.aclose)
        )

    return serve_asgi(app)


@contextmanager
def flask_gateway(upstream_url: str, settings: Settings, results: list[Result]) -> Iterator[str]:
    upstream = httpx.Client(base_url=upstream_url, headers=_JSON, trust_env=False)
    app = flask.Flask(__name__)

    @app.post("/<path:path>")
    def forward(path: str) -> flask.Response:
        if settings is not None:
            results.append(flask.request.environ["headroom"])
        answer = upstream.send(upstream.build_request("POST", path, content=flask.request.get_data()), stream=True)
        response = flask.Response(answer.iter_raw(), answer.status_code, content_type=answer.headers["content-type"])
        response.call_on_close(answer.close)
        return response

    with upstream, serve_wsgi(app if settings is None else HeadroomWSGIMiddleware(app, **settings)) as url:
        yield url
