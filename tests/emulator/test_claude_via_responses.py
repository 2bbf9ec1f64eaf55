"""Markers land where LiteLLM 1.114 puts them."""

import pytest

from tests.emulator.bodies import MARK, assistant, user, words

LONG = words(2000)
MARKED = {"cache_control": MARK}
PART = {"type": "input_text", "text": LONG}
CALL = {"type": "function_call", "call_id": "c1", "name": "f", "arguments": "{}"}


def request(*items, **fields):
    return {"model": "anthropic/claude-sonnet-4-5", "input": list(items), **fields}


def output(value):
    return {"type": "function_call_output", "call_id": "c1", "output": value}


@pytest.mark.parametrize(
    "body",
    [
        request(user("hi"), tools=[{"type": "function", "name": "f", "description": LONG, **MARKED}]),
        request({"role": "developer", "content": [PART | MARKED]}, user("hi")),
        request(user([PART | MARKED])),
        request(user("hi"), assistant([PART | MARKED | {"type": "output_text"}])),
        request(user(LONG, **MARKED)),
        request(user([PART], **MARKED)),
        request(user(LONG), CALL | MARKED),
        request(user("hi"), CALL, output(LONG) | MARKED),
        request(input="hi", instructions=LONG, **MARKED),
    ],
    ids=["tool", "developer", "part", "answer", "message", "message with parts", "call", "output", "top level"],
)
def test_places_where_a_marker_works(provider, body):
    first, second = (provider.serve("openai_responses", body, now) for now in (0, 1))
    assert second.read_tokens == first.written_by_lifetime[300] > 2000


@pytest.mark.parametrize(
    "body",
    [
        request(user(LONG)),
        request(user([PART | {"prompt_cache_breakpoint": {"mode": "explicit"}}])),
        request(user("hi"), CALL, output([PART | MARKED])),
    ],
    ids=["no marker", "breakpoint", "part of an output"],
)
def test_places_where_nothing_is_cached(provider, body):
    usages = [provider.serve("openai_responses", body, now) for now in (0, 1)]
    assert [usage.bill for usage in usages] == [usage.prompt_tokens for usage in usages]


def test_a_string_shares_an_entry_with_one_part(provider):
    written = provider.serve("openai_responses", request(user([PART | MARKED])), 0).written_tokens
    longer = request(user(LONG), assistant("yes"), user("more", **MARKED))
    assert provider.serve("openai_responses", longer, 1).read_tokens == written
