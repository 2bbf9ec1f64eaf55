"""The arguments of `replay`."""

import argparse
from contextlib import suppress

from ..arguments import Commands, add_json_flag

_LONGEST_GAP = 86400


def add_command(commands: Commands) -> None:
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
    add_json_flag(replay)


def _gap(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) <= _LONGEST_GAP:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected seconds from 0 to {_LONGEST_GAP}, not {text!r}")
