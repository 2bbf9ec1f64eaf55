"""Claude behind Chat Completions, as LiteLLM and OpenRouter carry it."""

import json
from dataclasses import replace

import pytest

from headroom_middleware import Route
from tests.support.conversations import CLAUDE, CLAUDE_CHAT, MARKER, dialogue, holders, prose, verdict


@pytest.mark.parametrize(
    "model",
    [
        "claude-sonnet-4-5",
        "anthropic/claude-sonnet-4.5",
        "openrouter/anthropic/claude-3.7-sonnet:thinking",
        "bedrock/us.anthropic.claude-sonnet-4-5-20250929-v1:0",
        "vertex_ai/claude-sonnet-4-5@20250929",
    ],
)
def test_claude_is_known_by_name_and_gets_markers_but_no_key(gateway, model):
    app = gateway(cache_key="always")
    first, second = (CLAUDE_CHAT.post(app, turns, model=model) for turns in (3, 4))
    assert len(holders(first.json, "cache_control")) == 4
    assert "prompt_cache_key" not in first.json
    assert verdict(second) == "hit"


def resolving_aliases(gateway, **options):
    def resolve(call):
        return app.emulate(replace(call, body=json.dumps(call.json() | {"model": "claude-haiku-4-5"}).encode()))

    app = gateway(resolve, **options)
    return app


def test_an_alias_gets_its_models_markers_minimum_and_price(gateway):
    app = resolving_aliases(gateway, model_aliases={"gpt-4o": "claude-haiku-4-5"})
    outcomes = [CLAUDE_CHAT.post(app, turns, model="gpt-4o") for turns in (1, 4, 5)]
    assert list(map(verdict, outcomes)) == ["below_minimum", "first_seen", "hit"]
    last = outcomes[-1]
    assert last.json["model"] == last.attributes["gen_ai.request.model"] == "gpt-4o"
    assert "prompt_cache_key" not in last.json
    assert last.result.cost + last.result.saving == pytest.approx((last.result.input_tokens * 1 + 5 * 5) / 1e6)


@pytest.mark.parametrize("model", ["smart", "gemini/gemini-2.5-pro", "llama-3.3-70b"])
def test_other_names_get_no_markers(gateway, model):
    outcome = CLAUDE_CHAT.post(gateway(), 3, model=model)
    assert outcome.forwarded == outcome.sent


def agent_turn(steps, spell):
    body = CLAUDE_CHAT.body()
    for step in range(steps):
        call = {"id": f"call_{step}", "type": "function", "function": {"name": "fetch", "arguments": "{}"}}
        body["messages"] += [
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": spell(prose(call["id"], 400))},
        ]
    return body


@pytest.mark.parametrize("spell", [str, lambda text: [CLAUDE_CHAT.text(text)] * 2], ids=["string", "parts"])
def test_a_tool_message_is_marked_on_the_message_for_litellm(gateway, spell):
    app = gateway()
    outcomes = [app.post(CLAUDE_CHAT.path, agent_turn(steps, spell)) for steps in range(1, 5)]
    assert outcomes[-1].json["messages"][-1] == agent_turn(4, spell)["messages"][-1] | {"cache_control": MARKER}
    assert list(map(verdict, outcomes)) == ["first_seen", "hit", "hit", "hit"]


@pytest.mark.parametrize(
    ("options", "headers"),
    [({"routes": [Route("/chat/completions", "openai_chat", "openrouter")]}, {}), ({}, {"x-api-key": "sk-or-v1-a"})],
)
def test_a_tool_message_is_marked_on_its_text_for_openrouter(gateway, options, headers):
    sent = gateway(**options).post(CLAUDE_CHAT.path, agent_turn(1, str), headers).calls[0].json()["messages"][-1]
    assert "cache_control" not in sent
    assert sent["content"] == [CLAUDE_CHAT.text(prose("call_0", 400), cache_control=MARKER)]


def test_a_clients_marker_on_a_message_wins(gateway):
    body = CLAUDE_CHAT.body(3)
    body["messages"][0]["cache_control"] = MARKER
    outcome = gateway().post(CLAUDE_CHAT.path, body)
    assert outcome.forwarded == outcome.sent


@pytest.mark.parametrize(
    "traffic",
    [
        lambda number: {"history": dialogue(1, f"case {number}"), "system": prose(number, 2000), "tools": ()},
        lambda number: {"history": number + 1, "after": 900},
    ],
    ids=["one_shot", "slow_chat"],
)
def test_placement_is_learned_as_on_the_native_api(gateway, traffic):
    shares = []
    for api in (CLAUDE, CLAUDE_CHAT):
        app = gateway()
        for number in range(40):
            api.post(app, **traffic(number))
        shares.append(app.upstream.provider.bill / app.upstream.provider.uncached)
    assert shares[1] == pytest.approx(shares[0], rel=0.02)
    assert shares[1] < 1.1
