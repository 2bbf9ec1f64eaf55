"""FastAPI and Flask gateways with their OpenTelemetry instrumentations, mounted once for each order of set-up.

They need a process of their own, since the instrumentations patch their libraries for good.
"""

import os

import fastapi
import flask
import httpx
from fastapi.responses import StreamingResponse
from opentelemetry.instrumentation.fastapi import FastAPIInstrumentor
from opentelemetry.instrumentation.flask import FlaskInstrumentor
from opentelemetry.instrumentation.httpx import HTTPXClientInstrumentor
from starlette.routing import Mount, Router
from werkzeug.exceptions import NotFound
from werkzeug.middleware.dispatcher import DispatcherMiddleware

from headroom_middleware import HeadroomMiddleware, HeadroomWSGIMiddleware, configure_opentelemetry

URL = os.environ["UPSTREAM_URL"] + "/v1/messages"
ONE_SPAN_A_REQUEST = {"exclude_spans": ["send", "receive"]}

configure_opentelemetry()
HTTPXClientInstrumentor().instrument()
sync_client, async_client = httpx.Client(timeout=60), httpx.AsyncClient(timeout=60)


def fastapi_gateway(*steps):
    app = fastapi.FastAPI(telemetry={"operation_spans": False})

    @app.post("/handler/v1/messages")
    async def call_in_handler(request: fastapi.Request):
        answer = await async_client.post(URL, content=await request.body())
        return fastapi.Response(answer.content, media_type="application/json")

    @app.post("/stream/v1/messages")
    async def call_while_streaming(request: fastapi.Request):
        async def chunks(body):
            yield (await async_client.post(URL, content=body)).content

        return StreamingResponse(chunks(await request.body()), media_type="application/json")

    for step in steps:
        step(app)
    return app


def flask_gateway(*steps):
    app = flask.Flask(__name__)

    @app.post("/handler/v1/messages")
    def call_in_handler():
        return flask.Response(sync_client.post(URL, content=flask.request.data).content, mimetype="application/json")

    @app.post("/stream/v1/messages")
    def call_while_streaming():
        def chunks(body):
            yield sync_client.post(URL, content=body).content

        return flask.Response(chunks(flask.request.data), mimetype="application/json")

    @app.post("/stream_with_context/v1/messages")
    def read_and_call_while_streaming():
        def chunks():
            yield sync_client.post(URL, content=flask.request.data).content

        return flask.Response(flask.stream_with_context(chunks()), mimetype="application/json")

    for step in steps:
        step(app)
    return app


def add_to_fastapi(app):
    app.add_middleware(HeadroomMiddleware)


def instrument_fastapi(app):
    FastAPIInstrumentor.instrument_app(app, **ONE_SPAN_A_REQUEST)


def add_to_flask(app):
    app.wsgi_app = HeadroomWSGIMiddleware(app.wsgi_app)


def instrument_flask(app):
    FlaskInstrumentor.instrument_app(app)


asgi_apps = {
    "ours_first": fastapi_gateway(add_to_fastapi, instrument_fastapi),
    "theirs_first": fastapi_gateway(instrument_fastapi, add_to_fastapi),
    "around_the_app": HeadroomMiddleware(fastapi_gateway(instrument_fastapi)),
    "built_in": fastapi_gateway(add_to_fastapi),
}
wsgi_apps = {
    "ours_first": flask_gateway(add_to_flask, instrument_flask),
    "theirs_first": flask_gateway(instrument_flask, add_to_flask),
    "around_the_app": HeadroomWSGIMiddleware(flask_gateway(instrument_flask)),
}

# What `opentelemetry-instrument` does: every app made from here on instruments itself.
FastAPIInstrumentor().instrument(**ONE_SPAN_A_REQUEST)
FlaskInstrumentor().instrument()
asgi_apps["automatic"] = fastapi_gateway(add_to_fastapi)
wsgi_apps["automatic"] = flask_gateway(add_to_flask)

asgi = Router([Mount(f"/{order}", app) for order, app in asgi_apps.items()])
wsgi = DispatcherMiddleware(NotFound(), {f"/{order}": app for order, app in wsgi_apps.items()})
