"""Say what will be sent, ask, send it and print the verdict."""

import argparse
import json
import sys
from contextlib import closing

from ..core import model_aliases
from ..messages import Trouble, inert
from ..terminal import open_console
from .dialects import default_api
from .endpoint import Endpoint
from .recipe import plan_for
from .report import announcement, as_json, report
from .verdict import judge


def run(arguments: argparse.Namespace) -> int:
    if not arguments.model.strip() or not arguments.model.isprintable():
        raise Trouble("--model must be a model's name")
    model = model_aliases().get(arguments.model, arguments.model)
    # A gateway's own name for a Bedrock or Gemini model does not make the gateway speak that API.
    api = arguments.api or default_api("claude" if model != arguments.model and "claude" in model else arguments.model)
    with closing(Endpoint(arguments.url, api, arguments.model)) as endpoint:
        plan = plan_for(endpoint, model)
        print(*map(inert, announcement(endpoint, plan)), sep="\n", file=sys.stderr)
        if not arguments.yes:
            _ask()
        verdict = judge(endpoint, plan)
    if arguments.json:
        print(json.dumps(as_json(verdict, endpoint), indent=2))
    else:
        open_console().print(report(verdict, endpoint))
    return 1 if verdict.reason else 0


def _ask() -> None:
    if not (sys.stdin and sys.stdin.isatty()):
        raise Trouble("nothing was sent: there is no terminal to ask on, so pass --yes")
    print("Send them? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise Trouble("nothing was sent")
