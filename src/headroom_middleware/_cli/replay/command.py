"""Run a log through the arms and print the bills."""

import argparse
import json
import sys

from ..core import model_aliases
from ..files import STANDARD_INPUT, label, open_source
from ..messages import Trouble
from ..terminal import open_console, progress_bar
from .log import read_log
from .plans import Plan
from .report import report
from .sessions import Sessions
from .skipped import Skipped
from .summary import as_json
from .timeline import Timeline
from .totals import Totals
from .trial import Trial

_CAPTION = "Replayed {task.fields[requests]:,} requests"


def run(arguments: argparse.Namespace) -> int:
    if arguments.traffic == STANDARD_INPUT and sys.stdin.isatty():
        raise Trouble("name a traffic file, or pipe one in")
    plan = Plan(model_aliases(), not arguments.quick, arguments.answer_time)
    totals, skipped, sessions, timeline = Totals(plan), Skipped(), Sessions(), Timeline(arguments.gap)
    trial = Trial(plan, totals, skipped)
    with open_source(arguments.traffic) as source, progress_bar(_CAPTION) as progress:
        task = progress.add_task("", total=source.size, requests=0)
        entries = timeline.in_order(sessions.counting(read_log(source.text, skipped)))
        for sent, (now, entry) in enumerate(entries, 1):
            trial.send(entry, sessions.call_of(entry), now)
            progress.update(task, completed=source.position * timeline.share_done, requests=sent)
        trial.finish()

    if not totals.requests:
        raise Trouble(f"{label(arguments.traffic)}: no request to replay: {skipped.first() or 'it is empty'}")
    if arguments.json:
        print(json.dumps(as_json(totals, skipped, timeline), indent=2))
    else:
        open_console().print(report(totals, skipped, timeline))
    return 0
