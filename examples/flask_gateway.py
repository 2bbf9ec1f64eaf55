"""A Flask gateway that forwards every POST to one upstream.

UPSTREAM_URL=https://api.anthropic.com gunicorn --threads 32 examples.flask_gateway:app
"""

import os
import threading
from urllib.parse import quote

import httpx
from flask import Flask, Response, request

from headroom_middleware import HeadroomWSGIMiddleware, configure_opentelemetry

# Each hop sets these for itself.
PER_HOP = {"connection", "content-length", "date", "expect", "host", "keep-alive", "server", "transfer-encoding"}

if any(os.environ.get(f"OTEL_EXPORTER_OTLP_{name}") for name in ("ENDPOINT", "TRACES_ENDPOINT", "METRICS_ENDPOINT")):
    configure_opentelemetry()

clients = threading.local()
upstream_url = os.environ["UPSTREAM_URL"]
certificates = httpx.create_ssl_context()  # slow to load, so shared


def upstream() -> httpx.Client:
    """One for each thread: under load, a pool that threads share fails about one request in ten thousand."""
    if not hasattr(clients, "client"):
        clients.client = httpx.Client(
            base_url=upstream_url,
            headers={"accept-encoding": "identity"},  # bytes pass as they are, so only the caller may ask for gzip
            timeout=httpx.Timeout(600, connect=10),
            verify=certificates,
        )
    return clients.client


app = Flask(__name__)
app.wsgi_app = HeadroomWSGIMiddleware(app.wsgi_app)


@app.post("/<path:path>")
def forward(path: str) -> Response:
    url = httpx.URL(path="/" + quote(path, safe="/:@"), query=request.query_string or None)
    headers = [(name, value.encode("latin-1")) for name, value in request.headers if name.lower() not in PER_HOP]
    outgoing = upstream().build_request("POST", url, headers=headers, content=request.get_data())
    answer = upstream().send(outgoing, stream=True)

    relayed = [(name, value) for name, value in answer.headers.multi_items() if name not in PER_HOP]
    response = Response(answer.iter_raw(), answer.status_code, relayed)
    response.call_on_close(answer.close)  # also runs when the caller leaves midway
    return response


@app.errorhandler(httpx.TransportError)
def bad_gateway(error: httpx.TransportError) -> tuple[dict[str, object], int]:
    return {"error": {"message": f"The upstream did not answer: {type(error).__name__}"}}, 502
