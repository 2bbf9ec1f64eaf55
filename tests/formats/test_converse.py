"""Bedrock Converse: where a cache point may stand, and botocore through the middleware."""

import json
from contextlib import closing

import botocore.config
import botocore.session
import pytest

from tests.support.bodies import SCHEMA, accept, assistant, user
from tests.support.conversations import SESSION, SYSTEM, counts, dialogue, prose, verdict
from tests.support.meaning import assert_same_meaning, marker_paths

SONNET, NOVA = "us.anthropic.claude-sonnet-4-5-20250929-v1:0", "us.amazon.nova-pro-v1:0"
PROFILE = "arn:aws:bedrock:us-east-1:111122223333:application-inference-profile/abc"
POINT = {"cachePoint": {"type": "default"}}
CALL = {"toolUse": {"toolUseId": "c", "name": "read", "input": {"z": 1, "cachePoint": {}}}}
RESULT = {"toolResult": {"toolUseId": "c", "content": [{"json": {"cache_control": {}}}]}}
REASONING = {"reasoningContent": {"reasoningText": {"text": "Hm.", "signature": "c2ln"}}}
HELLO = {"text": "Hello"}


def document(kind):
    return {"document": {"format": kind, "name": "report", "source": {"bytes": "AAAA"}}}


def tool(name, **fields):
    return {"toolSpec": {"name": name, "description": prose(name, 60), "inputSchema": {"json": SCHEMA}, **fields}}


def request(turns=1, tools=("write", "read"), **fields):
    messages = [(user, assistant)[at % 2]([{"text": each}]) for at, each in enumerate(dialogue(turns))]
    config = {"toolConfig": {"tools": [tool(name) for name in tools]}} if tools else {}
    return {"system": [{"text": SYSTEM}], "messages": messages, **config, **fields}


def post(app, body, model=SONNET, headers=None):
    outcome = app.post(f"/model/{model}/converse", body, headers, after=5)
    assert_same_meaning(outcome.sent, outcome.forwarded)
    return outcome


def bedrock(url, signature):
    """Given its keys, region and mode, so that it looks nothing up."""
    config = botocore.config.Config(proxies={}, defaults_mode="legacy", signature_version=signature)
    keys = {"aws_access_key_id": "test", "aws_secret_access_key": "test"}
    return closing(_SESSION.create_client("bedrock-runtime", "us-east-1", endpoint_url=url, config=config, **keys))


_SESSION = botocore.session.Session()


def test_botocore_reads_its_cache_although_its_tools_change_order(served):
    app = served()
    with bedrock(app.url, botocore.UNSIGNED) as client:
        first = client.converse(modelId=SONNET, **request(1))["usage"]
        assert counts(app.last())[2:] == (0, first["cacheWriteInputTokens"])
        *_, last = client.converse_stream(modelId=SONNET, **request(2, ("read", "write")))["stream"]
    usage, outcome = last["metadata"]["usage"], app.last()
    read, write, output = usage["cacheReadInputTokens"], usage["cacheWriteInputTokens"], usage["outputTokens"]
    assert read == first["cacheWriteInputTokens"] > 2500
    assert counts(outcome) == (usage["totalTokens"] - output, output, read, write)
    assert (verdict(outcome), outcome.attributes["gen_ai.request.stream"]) == ("hit", True)
    dollars = 3.3 * usage["inputTokens"] + 0.33 * read + 4.125 * write + 16.5 * output
    assert outcome.result.cost == pytest.approx(dollars / 1e6)


def test_a_signed_request_is_only_observed(served):
    app = served()
    with bedrock(app.url, "v4") as client:
        usage = client.converse(modelId=SONNET, **request())["usage"]
    outcome = app.last()
    assert (outcome.result.skip_reason, outcome.json) == ("signed_body", request())
    assert outcome.result.input_tokens == usage["inputTokens"]


@pytest.mark.parametrize(
    ("model", "places"),
    [
        (SONNET, {"system[1]", "messages[0].content[1]", "toolConfig.tools[2]"}),
        ("anthropic.claude-3-5-haiku-20241022-v1:0", {"system[1]", "messages[0].content[1]", "toolConfig.tools[2]"}),
        (NOVA, {"system[1]", "messages[0].content[1]"}),
        ("anthropic.claude-3-haiku-20240307-v1:0", set()),
        ("anthropic.claude-3-5-sonnet-20240620-v1:0", set()),
        ("us.meta.llama4-maverick-17b-instruct-v1:0", set()),
        ("openai.gpt-5.6-sol", set()),
        (PROFILE, set()),
    ],
)
def test_only_models_known_to_take_points_get_them(gateway, model, places):
    outcome = post(gateway(accept, placement="fixed"), request(), model)
    assert set(marker_paths(outcome.json)) == places
    assert [each["toolSpec"]["name"] for each in outcome.json["toolConfig"]["tools"][:2]] == ["read", "write"]


def test_an_alias_names_what_a_profile_hides(gateway):
    assert "markers" in post(gateway(accept, model_aliases={PROFILE: SONNET}), request(), PROFILE).result.edits


@pytest.mark.parametrize(
    ("model", "content", "place"),
    [
        (SONNET, [HELLO, document("pdf")], "messages[2].content[2]"),
        (SONNET, [HELLO, document("csv")], "messages[2].content[1]"),
        (SONNET, [document("csv"), HELLO], "messages[2].content[2]"),
        (SONNET, [document("pdf")], "messages[1].content[1]"),
        (SONNET, [HELLO, REASONING], "messages[2].content[1]"),
        (SONNET, [HELLO, {"text": " "}], "messages[2].content[1]"),
        (SONNET, [HELLO, {"somethingNew": {}}], "messages[2].content[1]"),
        (SONNET, [RESULT], "messages[2].content[1]"),
        (NOVA, [RESULT, HELLO], "messages[0].content[1]"),
    ],
)
def test_no_point_stands_where_bedrock_refuses_it(gateway, model, content, place):
    body = {"messages": [user([HELLO]), assistant([CALL]), user(content)]}
    assert marker_paths(post(gateway(accept, placement="fixed"), body, model).json)[-1] == place


def test_points_are_spliced_into_a_body_with_white_space(gateway):
    body = json.dumps(request(3), indent=2).encode()
    outcome = post(gateway(placement="fixed", sort_schemas="off"), body)
    assert (outcome.status, len(outcome.calls), len(marker_paths(outcome.json))) == (200, 1, 4)


@pytest.mark.parametrize(
    "fields",
    [
        {"system": [{"text": SYSTEM}, POINT]},
        {"messages": [user([HELLO, POINT, HELLO])]},
        {"messages": [user([POINT])]},
        {"toolConfig": {"tools": [tool("write"), POINT, tool("read")]}},
    ],
)
def test_the_clients_points_stay_alone(gateway, fields):
    outcome = post(gateway(accept, placement="fixed"), request(tools=(), **fields))
    assert (outcome.forwarded, outcome.result.skip_reason) == (outcome.sent, "client_markers")


def test_a_point_that_the_client_moves_is_no_drift(gateway):
    app = gateway()
    for turns in (1, 2, 3):
        body = request(turns)
        body["messages"][-1]["content"].append(POINT)
        outcome = post(app, body, headers=SESSION)
    assert (verdict(outcome), outcome.result.drift) == ("hit", None)


@pytest.mark.parametrize(
    "config", [{"tools": [tool("a", strict=True), tool("b")]}, {"tools": [tool("a")], "toolChoice": {"any": {}}}]
)
def test_properties_keep_their_order_where_it_steers_the_output(gateway, config):
    sent = post(gateway(accept), request(toolConfig=config)).json["toolConfig"]["tools"][0]
    assert list(sent["toolSpec"]["inputSchema"]["json"]["properties"]) == ["why", "answer"]


@pytest.mark.parametrize(
    ("change", "path"),
    [
        ({"tools": ("write", "read", "zip")}, "toolConfig.tools[2]"),
        ({"system": [{"text": "Now. " + SYSTEM}]}, "system[0]"),
        (
            {"additionalModelRequestFields": {"thinking": {"type": "enabled", "budget_tokens": 1024}}},
            "additionalModelRequestFields.thinking",
        ),
    ],
)
def test_drift_is_placed_in_converses_own_words(gateway, change, path):
    app = gateway(accept)
    post(app, request(1), headers=SESSION)
    assert post(app, request(2, **change), headers=SESSION).result.drift.path == path
