"""Read the two files, compare them and print the result."""

import argparse
import json
from collections.abc import Iterator
from contextlib import contextmanager

from ..calls import API_NAMES, NotCovered, api_name, as_call, likely_api, stated_api
from ..core import lay_out
from ..emulator import Api
from ..files import DAMAGE, LONGEST_REQUEST, STANDARD_INPUT, describe_damage, label, open_source
from ..messages import Trouble
from ..records import Record, Unreadable, find_record, parse
from ..terminal import open_console
from .comparison import Side, compare
from .report import as_json, report


def run(arguments: argparse.Namespace) -> int:
    names = arguments.a, arguments.b
    if names == (STANDARD_INPUT, STANDARD_INPUT):
        raise Trouble("only one of the two requests can come from standard input")
    records = [(name, _read(name)) for name in names]
    api = API_NAMES[arguments.api] if arguments.api else _common_api(records)
    try:
        comparison = compare(*(_side(name, record, api) for name, record in records))
    except RecursionError:
        raise Trouble("the requests are nested too deeply to compare") from None
    if arguments.json:
        print(json.dumps(as_json(comparison, api_name(api)), indent=2))
    else:
        open_console().print(report(comparison, api_name(api), *map(label, names)))
    return 1 if comparison.differences else 0


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except DAMAGE as error:
        raise Trouble(f"{label(name)}: {describe_damage(error)}") from None
    except NotCovered as error:
        raise Trouble(f"{label(name)}: the middleware does not cover this API ({error})") from None
    except Unreadable as error:
        raise Trouble(f"{label(name)}: {error}{_detail(error.__cause__)}") from None


def _detail(cause: BaseException | None) -> str:
    if not isinstance(cause, json.JSONDecodeError):
        return ""
    if not cause.doc.strip():
        return ": it is empty"
    hint = ". Give one request a file; replay reads logs" if cause.msg == "Extra data" else ""
    return f": {cause.msg.removesuffix(' at')} at line {cause.lineno}, column {cause.colno}{hint}"


def _read(name: str) -> Record:
    with _blaming(name), open_source(name) as source:
        return find_record(parse(source.text.read(LONGEST_REQUEST + 1)))


def _common_api(records: list[tuple[str, Record]]) -> Api:
    stated = []
    for name, record in records:
        with _blaming(name):
            stated.append(stated_api(record))
    first, second = stated
    if first and second and first != second:
        raise Trouble(
            f"the first request looks like {api_name(first)} and the second like {api_name(second)}, "
            "which share no cache. If both are for one API, name it with --api"
        )
    return first or second or likely_api(records[1][1])


def _side(name: str, record: Record, api: Api) -> Side:
    with _blaming(name):
        call = as_call(record, api)
        body = {**record.body, "model": call.model}
        return Side(body, *lay_out(call))
