"""Parse the command line and hand over to one subcommand."""

import argparse
import importlib
import io
import logging
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version

from .messages import Trouble, inert

_PROGRAM = "headroom-middleware"
_APIS = ("anthropic_messages", "openai_chat", "openai_responses", "bedrock_invoke", "vertex_claude")
_LONGEST_GAP = 86400
_TROUBLE = 2
_SIGNALLED = 128  # shells report 128 + the signal's number
_SIGPIPE = 13  # `signal` has no such name on Windows


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a prompt may hold what the terminal's encoding lacks
    logging.disable(logging.ERROR)  # the commands report whatever the middleware would log
    try:
        status = _run(_parser().parse_args(argv))
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _SIGNALLED + signal.SIGINT
    except BrokenPipeError:
        # Python flushes once more at exit, and would complain of the same pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _SIGNALLED + _SIGPIPE
    except Trouble as trouble:
        print(f"{_PROGRAM}: {inert(str(trouble))}", file=sys.stderr)
        return _TROUBLE
    except Exception:
        traceback.print_exc()
        return _TROUBLE  # Python's own 1 would mean that two requests differ
    finally:
        logging.disable(logging.NOTSET)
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

    explain = commands.add_parser(
        "explain",
        help="show where two requests diverge, and what that costs",
        description="Show where request B stops sharing a cacheable prefix with request A, what that costs, "
        "and whether the middleware would absorb it.",
        epilog="The exit status is 0 if B has the same prefix as A or extends it, 1 if they differ, and 2 for trouble.",
    )
    explain.add_argument("a", metavar="A.json", help="the earlier request body, or - for standard input")
    explain.add_argument("b", metavar="B.json", help="the later one")
    explain.add_argument(
        "--api", choices=_APIS, metavar="API", help=f"one of {', '.join(_APIS)} (default: worked out from the bodies)"
    )
    explain.set_defaults(module=".explain.command", extra="cli")

    replay = commands.add_parser(
        "replay",
        help="model the bill of logged requests, without and with the middleware",
        description="Run a log of requests offline, against an emulated provider. Print the modelled input bill "
        "as sent, with fixed and with adaptive placement, and the top causes of loss.",
        epilog='Each line is a request body, or an object such as {"time": "2026-03-01T09:30:00Z", "request": {...}}, '
        'which may also give "path", "model" and "session_id".',
    )
    replay.add_argument(
        "traffic", metavar="TRAFFIC.jsonl", nargs="?", default="-", help="plain or gzipped (default: standard input)"
    )
    replay.add_argument(
        "--gap",
        type=_gap,
        default=1.0,
        metavar="SECONDS",
        help="the time between requests, for a log without times (default: 1)",
    )
    replay.set_defaults(module=".replay.command", extra="cli")

    for command in (explain, replay):
        command.add_argument("--json", action="store_true", help="print one JSON object, for scripts")
    return parser


def _gap(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) <= _LONGEST_GAP:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected seconds from 0 to {_LONGEST_GAP}, not {text!r}")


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
        return _TROUBLE
    status: int = command.run(arguments)
    return status
