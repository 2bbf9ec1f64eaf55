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
from importlib.metadata import version
from pathlib import Path

from .messages import Trouble, inert

_PROGRAM = "headroom-middleware"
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
    """A command is a folder whose `arguments.py` names a module with `run(arguments) -> int`, and its extra."""
    parser = argparse.ArgumentParser(prog=_PROGRAM, description="See what prompt caching saves, and why it misses.")
    parser.add_argument("--version", action="version", version=f"{_PROGRAM} {version(_PROGRAM)}")
    commands = parser.add_subparsers(dest="command", required=True)
    for path in sorted(Path(__file__).parent.glob("*/arguments.py")):
        importlib.import_module(f".{path.parent.name}.arguments", __package__).add_command(commands)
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
        return _TROUBLE
    status: int = command.run(arguments)
    return status
