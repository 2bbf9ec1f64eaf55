"""The arguments of `replay`."""

import argparse
from contextlib import suppress

from ..arguments import Commands, add_json_flag

_MOST_SECONDS = 86400


def add_command(commands: Commands) -> None:
    replay = commands.add_parser(
        "replay",
        help="model the bill of logged requests, without and with the middleware",
        description="Run a log of requests offline, against an emulated provider. Print the modelled input bill "
        "as sent, with fixed and with adaptive placement, what each optional setting would save, "
        "and the top causes of loss.",
        epilog='Each line is a request body, or an object such as {"time": "2026-03-01T09:30:00Z", "request": {...}}. '
        "LiteLLM's logs, HAR files, CloudWatch exports and batch files are read as they are.",
    )
    replay.add_argument(
        "traffic", metavar="TRAFFIC.jsonl", nargs="?", default="-", help="plain or gzipped (default: standard input)"
    )
    replay.add_argument(
        "--gap",
        type=_seconds,
        default=1.0,
        metavar="SECONDS",
        help="the time between requests, for a log without times (default: 1)",
    )
    replay.add_argument(
        "--answer-time",
        type=_seconds,
        default=1.0,
        metavar="SECONDS",
        help="how long an answer takes to begin, for hold_cold's saving on a log that does not say (default: 1)",
    )
    replay.add_argument("--quick", action="store_true", help="leave out the optional settings, to take half the time")
    replay.set_defaults(module=".replay.command", extra="cli")
    add_json_flag(replay)


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) <= _MOST_SECONDS:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected seconds from 0 to {_MOST_SECONDS}, not {text!r}")
