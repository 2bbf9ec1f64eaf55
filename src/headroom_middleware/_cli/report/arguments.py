"""The arguments of `report`."""

import argparse
from pathlib import Path

from ..arguments import Commands, add_json_flag


def add_command(commands: Commands) -> None:
    report = commands.add_parser(
        "report",
        help="add up exported spans: spend, saving, loss, and what to fix next",
        description="Read the middleware's exported spans. Print what was spent, saved and lost, "
        "and a to-do list in dollars.",
        epilog="A file holds OTLP JSON, as the Collector's and the SDK's file exporters write it, "
        "or Jaeger's JSON download.",
    )
    report.add_argument("files", metavar="FILE", nargs="+", help="plain or gzipped; - is standard input")
    report.add_argument(
        "--by", metavar="LABEL", default="app", help="group by a label's name, app, caller or model (default: app)"
    )
    add_html_option(report)
    add_json_flag(report)
    report.set_defaults(module=".report.command", extra="report")


def add_html_option(command: argparse.ArgumentParser) -> None:
    command.add_argument("--html", metavar="FILE", type=_page_path, help="also write the report as one page")


def _page_path(text: str) -> Path:
    """Checked now, so that a slip does not show only after all the work."""
    path = Path(text)
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is a folder")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {str(path.parent)!r}")
    return path
