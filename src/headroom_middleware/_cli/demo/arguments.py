"""The arguments of `demo`."""

from ..arguments import Commands
from ..report.arguments import add_html_option


def add_command(commands: Commands) -> None:
    demo = commands.add_parser(
        "demo",
        help="compare a gateway without and with the middleware",
        description="Send traffic through a real gateway to an emulated provider, on loopback and with no key. "
        "Set OTEL_EXPORTER_OTLP_ENDPOINT to export the traces and metrics.",
    )
    demo.add_argument("--wsgi", action="store_true", help="use a Flask gateway instead of a FastAPI one")
    add_html_option(demo)
    demo.set_defaults(module=".demo.command", extra="demo")
