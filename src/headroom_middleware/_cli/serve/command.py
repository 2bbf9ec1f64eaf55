"""Check what `serve` was given, and run it under uvicorn."""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

import msgspec
import uvicorn

from ..._integrations.export import otlp_is_asked_for
from ..core import checked_settings
from ..messages import Trouble, inert
from .app import Options, create_app
from .proxy import BrokenResponse

_OPTIONS_VARIABLE = "_HEADROOM_SERVE_OPTIONS"  # how they reach a worker, which is a new interpreter
_KEEP_ALIVE = 75  # seconds; above a load balancer's usual 60, so that it is the one to close


def run(arguments: argparse.Namespace) -> int:
    options = Options(arguments.upstream, arguments.timeout, arguments.spans)
    try:
        app = create_app(options)  # even if workers build their own, so that a mistake is told once
    except ValueError as error:
        raise Trouble(str(error)) from None
    print(*map(inert, _announcement(options)), sep="\n", file=sys.stderr)
    os.environ[_OPTIONS_VARIABLE] = msgspec.json.encode(options).decode()
    logging.disable(logging.NOTSET)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn raises it again once its streams have ended
    try:
        uvicorn.run(
            (lambda: app) if arguments.workers == 1 else f"{__name__}:create_worker_app",
            factory=True,
            host=arguments.host,
            port=arguments.port,
            workers=arguments.workers,
            lifespan="on",
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE,
            proxy_headers=False,
            server_header=False,  # the upstream's own pass through
            date_header=False,
            access_log=False,  # a query can hold a key
            log_config=_log_config(),
        )
    except SystemExit as stop:
        if stop.code:
            raise Trouble(f"could not serve on {arguments.host}, port {arguments.port}") from None
    return 0


def _announcement(options: Options) -> Iterator[str]:
    """What an operator would otherwise learn only from a 404 or an empty report."""
    url = urlsplit(options.upstream.strip())
    yield f"Passing requests to {url.netloc}, in {checked_settings({}).mode} mode."  # a path may hold a secret
    if url.path.rstrip("/").endswith("/v1"):
        yield "--upstream ends in /v1, so clients must leave /v1 out of their paths."
    if not (options.spans or otlp_is_asked_for()):
        yield "No span is kept: give --spans FILE, or set OTEL_EXPORTER_OTLP_ENDPOINT."


def create_worker_app() -> Any:
    return create_app(msgspec.json.decode(os.environ[_OPTIONS_VARIABLE], type=Options))


class _NoTracebackForUpstream(logging.Filter):
    """The proxy has logged the break already. It raises only to make the server drop the connection."""

    def filter(self, record: logging.LogRecord) -> bool:
        return not (record.exc_info and isinstance(record.exc_info[1], BrokenResponse))


def _log_config() -> dict[str, Any]:
    return {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {"line": {"format": "%(asctime)s %(levelname)s %(message)s"}},
        "filters": {"upstream": {"()": _NoTracebackForUpstream}},
        "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "line", "filters": ["upstream"]}},
        "root": {"handlers": ["stderr"], "level": "WARNING"},
        "loggers": {"uvicorn": {"level": "INFO"}},
    }
