"""Parse the command line and hand over to one subcommand."""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version

_PROGRAM = "headroom-middleware"
_USAGE_ERROR = 2
_SIGNALLED = 128  # shells report 128 + the signal's number
_SIGPIPE = 13  # `signal` has no such name on Windows


def main(argv: Sequence[str] | None = None) -> int:
    try:
        status = _run(_parser().parse_args(argv))
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _SIGNALLED + signal.SIGINT
    except BrokenPipeError:
        # Python flushes once more at exit, and would complain of the same pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _SIGNALLED + _SIGPIPE
    return status


def _parser() -> argparse.ArgumentParser:
    """Each subcommand names a module with `run(arguments) -> int`, and the extra that the module needs."""
    parser = argparse.ArgumentParser(prog=_PROGRAM, description="See what prompt caching saves, and why it misses.")
    parser.add_argument("--version", action="version", version=f"{_PROGRAM} {version(_PROGRAM)}")
    commands = parser.add_subparsers(dest="command", required=True)

    demo = commands.add_parser(
        "demo",
        help="compare a gateway without and with the middleware",
        description="Send traffic through a real gateway to an emulated provider, on loopback and with no key. "
        "Set OTEL_EXPORTER_OTLP_ENDPOINT to export the traces and metrics.",
    )
    demo.add_argument("--wsgi", action="store_true", help="use a Flask gateway instead of a FastAPI one")
    demo.set_defaults(module=".demo.command", extra="demo")
    return parser


def _run(arguments: argparse.Namespace) -> int:
    try:
        command = importlib.import_module(arguments.module, __package__)
    except ModuleNotFoundError as error:
        missing = (error.name or "").partition(".")[0]
        if missing in ("", "headroom_middleware"):
            raise
        print(
            f"{_PROGRAM} {arguments.command} needs the '{arguments.extra}' extra ({missing} is not installed).\n"
            f"In a checkout of the project, run: pip install '.[{arguments.extra}]'",
            file=sys.stderr,
        )
        return _USAGE_ERROR
    status: int = command.run(arguments)
    return status
