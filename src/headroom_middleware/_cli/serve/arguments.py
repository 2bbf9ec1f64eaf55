"""The arguments of `serve`."""

import argparse
from collections.abc import Callable
from contextlib import suppress

from ..arguments import Commands


def add_command(commands: Commands) -> None:
    serve = commands.add_parser(
        "serve",
        help="run the middleware as a proxy in front of a provider or a gateway",
        description="Pass every request on to one upstream, through the middleware, and stream the answers back.",
        epilog="HEADROOM_MIDDLEWARE_* variables set the middleware, and OTEL_* variables the export over OTLP.",
    )
    serve.add_argument(
        "--upstream", required=True, metavar="URL", help="such as https://api.anthropic.com; each path is added to it"
    )
    serve.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    serve.add_argument("--port", type=_whole_number(0, 65535), default=8787, help="(default: %(default)s)")
    serve.add_argument(
        "--workers", type=_whole_number(1, 1024), default=1, metavar="N", help="processes (default: %(default)s)"
    )
    serve.add_argument("--spans", metavar="FILE", help="append spans to this file, as OTLP JSON lines")
    serve.add_argument(
        "--timeout",
        type=_whole_number(1, 86400),
        default=600,
        metavar="SECONDS",
        help="how long the upstream may stay silent (default: %(default)s)",
    )
    serve.set_defaults(module=".serve.command", extra="serve")


def _whole_number(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        with suppress(ValueError):
            if least <= int(text) <= most:
                return int(text)
        raise argparse.ArgumentTypeError(f"expected a whole number from {least} to {most}, not {text!r}")

    return parse
