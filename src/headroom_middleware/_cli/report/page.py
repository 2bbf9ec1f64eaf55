"""The report as one page that needs nothing else: no script, and no request."""

from importlib.resources import files

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from ..messages import counted, inert
from . import wording
from .chart import LOST_COLOR, SPENT_COLOR, chart_url
from .money import money
from .remedies import describe
from .summary import Summary
from .timeline import PERIOD_NAMES


def as_page(summary: Summary, caveat: str | None) -> str:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, finalize=_visible
    )
    environment.filters |= {
        "money": money,
        "if_priced": wording.if_priced,
        "percent": wording.percent,
        "share_of": wording.share_of,
        "name": wording.name,
        "counted": counted,
        "thousands": "{:,}".format,
    }
    folder = files(__package__)
    has_dollars = any(period.cost_usd for period in summary.periods)
    return environment.from_string((folder / "page.html").read_text("utf-8")).render(
        summary=summary,
        caveat=caveat,
        wording=wording,
        describe=describe,
        period_name=PERIOD_NAMES[summary.period_seconds],
        wide_chart=chart_url(summary, 940, 220) if has_dollars else None,
        narrow_chart=chart_url(summary, 380, 200) if has_dollars else None,
        style=Markup((folder / "page.css").read_text("utf-8")),
        spent_color=SPENT_COLOR,
        lost_color=LOST_COLOR,
    )


def _visible(value: object) -> object:
    """Escaping leaves control characters and bidi marks at work, and with those one label can pose as another."""
    return inert(value) if type(value) is str else value
