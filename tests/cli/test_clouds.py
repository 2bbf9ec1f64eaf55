"""`explain` and `replay` on Bedrock Converse and on Gemini's own API."""

import json

import pytest

from tests.cli.traffic import RULES, START

CLAUDE, GEMINI = "us.anthropic.claude-sonnet-4-5-20250929-v1:0", "gemini-2.5-flash"
TURNS = "first", "second", "third"


def converse(turns=TURNS, system=RULES, tools="ab", about="Does it."):
    specs = [{"toolSpec": {"name": name, "description": about, "inputSchema": {"json": {}}}} for name in tools]
    roles = ("user", "assistant") * len(turns)
    messages = [{"role": role, "content": [{"text": turn}]} for role, turn in zip(roles, turns, strict=False)]
    return {"system": [{"text": system}], "toolConfig": {"tools": specs}, "messages": messages}


def gemini(turns=TURNS, system=RULES, tools="ab", about="Does it."):
    declarations = [{"name": name, "description": about} for name in tools]
    roles = ("user", "model") * len(turns)
    return {
        "systemInstruction": {"parts": [{"text": system}]},
        "tools": [{"functionDeclarations": declarations}],
        "contents": [{"role": role, "parts": [{"text": turn}]} for role, turn in zip(roles, turns, strict=False)],
    }


@pytest.fixture
def explain(command, tmp_path):
    def run(a, b):
        (tmp_path / "pair").write_text(f"{json.dumps(a)}\n{json.dumps(b)}")
        return command("explain", tmp_path / "pair#1", tmp_path / "pair#2", "--json").json

    return run


@pytest.mark.parametrize(("build", "api"), [(converse, "bedrock_converse"), (gemini, "gemini_generate")])
@pytest.mark.parametrize(
    ("change", "cause", "was", "now"),
    [
        ({"system": f"New.\n{RULES}"}, "system_edited", None, "New."),
        ({"tools": "abc"}, "tool_added", None, "c"),
        ({"tools": "b"}, "tool_removed", "a", None),
        ({"tools": "ba"}, "tools_reordered", "a, b", "b, a"),
        ({"about": "Undoes it."}, "tool_edited", "Does it.", "Undoes it."),
        ({"turns": ("first", "2nd", "third")}, "history_edited", "second", "2nd"),
    ],
)
def test_a_difference_is_named_and_shown(explain, build, api, change, cause, was, now):
    result = explain(build(), build(**change))
    [found] = result["differences"]
    assert (result["api"], found["cause"], found["absorbed"]) == (api, cause, cause == "tools_reordered")
    for shown, expected in ((found["a"], was), (found["b"], now)):
        assert shown is None if expected is None else expected in shown


def test_a_cache_point_is_no_difference(explain):
    marked = converse((*TURNS, "fourth", "fifth"))
    for parts in (marked["system"], marked["toolConfig"]["tools"], marked["messages"][0]["content"]):
        parts.append({"cachePoint": {"type": "default"}})
    assert explain(converse(), marked)["relation"] == "extends"


def logged(wrap, build, **fields):
    turns = [f"turn {number}" for number in range(7)]
    return [{"time": START + length, **wrap(build(turns[:length], **fields))} for length in (1, 3, 5, 7)]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda body: {"path": f"/model/{CLAUDE.replace(':', '%3A')}/converse-stream", "request": body},
        lambda body: {"operation": "Converse", "modelId": CLAUDE, "input": {"inputBodyJson": body}},
        lambda body: {"modelId": CLAUDE, **body},
    ],
)
def test_converse_is_marked_in_a_replay(replay, wrap):
    result = replay(logged(wrap, converse)).json
    assert (result["models"][0]["model"], result["skipped"]) == (CLAUDE, [])
    assert result["cost"]["fixed"] < 0.45 * result["cost"]["as_sent"]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda body: {"url": f"https://a.example/v1beta/models/{GEMINI}:streamGenerateContent?alt=sse", "body": body},
        lambda body: {"model": f"models/{GEMINI}", "request": body},
        lambda body: {"call_type": "agenerate_content", "model": f"gemini/{GEMINI}", "proxy_server_request": body},
    ],
)
def test_gemini_gains_from_the_sort_alone(replay, wrap):
    rows = logged(wrap, gemini, system=RULES * 2)
    rows[1::2] = logged(wrap, gemini, system=RULES * 2, tools="ba")[1::2]
    result = replay(rows).json
    assert (result["models"][0]["model"], result["skipped"]) == (GEMINI, [])
    reads = result["hit_rate"]
    assert reads["adaptive"] / reads["as_sent"] == pytest.approx(3 / 2, abs=0.03)  # three of four read, and not two
    assert result["cost"]["adaptive"] < result["cost"]["as_sent"]
