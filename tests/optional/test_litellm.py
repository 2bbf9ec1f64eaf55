"""The real LiteLLM proxy of examples/litellm, in front of the emulated provider. Run it with `nox -s litellm`."""

import secrets
from importlib.util import find_spec

import anthropic
import openai
import pytest

from headroom_middleware._cli.emulator.replies.common import TEXT
from tests.support.collector import Trace
from tests.support.deployment import (
    ORDERS,
    SORTED,
    ask_claude,
    cache_counts,
    claude_request,
    deploy,
    new_system_prompt,
    schema,
    uvicorn,
)

pytestmark = pytest.mark.skipif(not find_spec("litellm"), reason="LiteLLM is not installed: run `nox -s litellm`")
json_and_stream = pytest.mark.parametrize("stream", [False, True], ids=["json", "stream"])

CLAUDE, GPT = "assistant", "reviewer"  # the aliases in config.yaml
MASTER_KEY = f"sk-{secrets.token_hex(32)}"


def variables(upstream_url):
    return {
        "ANTHROPIC_BASE_URL": upstream_url,
        "ANTHROPIC_API_KEY": "dummy",
        "OPENAI_BASE_URL": f"{upstream_url}/v1",
        "OPENAI_API_KEY": "dummy",
        "LITELLM_MASTER_KEY": MASTER_KEY,
        "LITELLM_MODE": "PRODUCTION",  # or it would load a .env file
        "HEADROOM_MIDDLEWARE_PLACEMENT": "fixed",  # so that no test's markers depend on the tests before it
    }


@pytest.fixture(scope="module")
def site():
    with deploy(uvicorn("examples.litellm.gateway:app"), variables=variables) as site:
        yield site


@pytest.fixture
def client(site):
    return openai.OpenAI(base_url=f"{site.url}/v1", api_key=MASTER_KEY, **site.sdk_options)


def functions(order):
    return [{"name": name, "parameters": schema(order), "strict": False} for name in order]


def chat(site, client, model, messages, order, stream):
    """The usage that the caller read, our span, and the body that reached the provider."""
    trace, tools = Trace(), [{"type": "function", "function": function} for function in functions(order)]
    body = {"model": model, "messages": messages, "tools": tools, "extra_headers": trace.headers}
    if stream:
        *_, reply = client.chat.completions.create(**body, stream=True, stream_options={"include_usage": True})
    else:
        reply = client.chat.completions.create(**body)
    span = site.collector.span(trace)
    assert span.attributes["gen_ai.usage.input_tokens"] == reply.usage.prompt_tokens
    assert span.attributes["gen_ai.usage.output_tokens"] == reply.usage.completion_tokens
    assert "headroom.retry.refused_edits" not in span.attributes
    return reply.usage, span, site.upstream.received[-1].json()


def opening():
    return [{"role": "system", "content": new_system_prompt()}, {"role": "user", "content": "hello"}]


def tool_round(content, *ids):
    calls = [{"id": id, "type": "function", "function": {"name": "read", "arguments": "{}"}} for id in ids]
    results = [{"role": "tool", "tool_call_id": id, "content": content} for id in ids]
    return [{"role": "assistant", "tool_calls": calls}, *results]


def marked(node, path=""):
    """The path of every marker in a request, however deep."""
    if isinstance(node, list):
        return {found for index, item in enumerate(node) for found in marked(item, f"{path}[{index}]")}
    if isinstance(node, dict):
        inner = {found for key, value in node.items() for found in marked(value, f"{path}.{key}".lstrip("."))}
        return inner | {path} if "cache_control" in node else inner
    return set()


def assert_same_key(first, second):
    assert first["prompt_cache_key"] == second["prompt_cache_key"]
    assert first["prompt_cache_key"].endswith("_gpt-5")


@json_and_stream
def test_messages_arrive_with_markers(site, stream):
    client = anthropic.Anthropic(base_url=site.url, api_key=MASTER_KEY, **site.sdk_options)
    system, traces = new_system_prompt(), [Trace(), Trace()]
    first, second = (
        ask_claude(client, claude_request(system, order, CLAUDE), stream, trace).usage
        for order, trace in zip(ORDERS, traces, strict=True)
    )
    sent = site.upstream.received[-1].json()
    assert [tool["name"] for tool in sent["tools"]] == SORTED
    assert marked(sent) == {"tools[2]", "system[0]", "messages[0].content[0]"}
    assert second.cache_read_input_tokens == first.cache_creation_input_tokens > 0
    assert cache_counts(site.collector.span(traces[1])) == (second.cache_read_input_tokens, 0)


@json_and_stream
def test_claude_through_chat_arrives_with_markers_and_its_usage_is_read(site, client, stream):
    messages = opening()
    first, written, _ = chat(site, client, CLAUDE, messages, ORDERS[0], stream)
    second, read, sent = chat(site, client, CLAUDE, messages, ORDERS[1], stream)
    assert (site.upstream.received[-1].path, sent["model"]) == ("/v1/messages", "claude-sonnet-4-5")
    assert [tool["name"] for tool in sent["tools"]] == SORTED
    assert marked(sent) == {"tools[2]", "system[0]", "messages[0].content[0]"}
    assert cache_counts(written) == (0, first.cache_creation_input_tokens)
    assert cache_counts(read) == (second.prompt_tokens_details.cached_tokens, 0)
    assert second.prompt_tokens_details.cached_tokens == first.cache_creation_input_tokens > 0
    assert (read.attributes["gen_ai.provider.name"], read.attributes["headroom.cache.outcome"]) == ("anthropic", "hit")
    assert written.attributes["headroom.cost.usd"] > read.attributes["headroom.cost.usd"] > 0


@json_and_stream
@pytest.mark.parametrize("content", ["found it", [{"type": "text", "text": "found it"}] * 2], ids=["string", "parts"])
def test_claude_through_chat_has_its_tool_results_marked(site, client, content, stream):
    messages = [*opening(), *tool_round(content, "call_1")]
    _, first, _ = chat(site, client, CLAUDE, messages, ORDERS[0], stream)
    _, second, sent = chat(site, client, CLAUDE, messages + tool_round(content, "call_2", "call_3"), ORDERS[1], stream)
    assert marked(sent) == {"tools[2]", "system[0]", "messages[2].content[0]", "messages[4].content[1]"}
    assert sent["messages"][4]["content"][1] == {
        "type": "tool_result",
        "tool_use_id": "call_3",
        "content": content,
        "cache_control": {"type": "ephemeral"},
    }
    assert cache_counts(second)[0] == cache_counts(first)[1] > 0
    assert second.attributes["headroom.cache.outcome"] == "hit"


@json_and_stream
def test_gpt_through_chat_arrives_with_a_cache_key(site, client, stream):
    messages = opening()
    _, _, first = chat(site, client, GPT, messages, ORDERS[0], stream)
    usage, span, second = chat(site, client, GPT, messages, ORDERS[1], stream)
    assert_same_key(first, second)
    assert span.attributes["gen_ai.usage.cache_read.input_tokens"] == usage.prompt_tokens_details.cached_tokens > 0


@json_and_stream
def test_responses_arrive_with_a_cache_key(site, client, stream):
    system = new_system_prompt()
    for order in ORDERS:
        trace, tools = Trace(), [{"type": "function", **function} for function in functions(order)]
        body = {"model": GPT, "instructions": system, "input": "hello", "tools": tools, "extra_headers": trace.headers}
        reply = client.responses.create(**body, stream=stream)
        if stream:
            reply = list(reply)[-1].response
        assert reply.output_text == TEXT
    assert_same_key(*(request.json() for request in site.upstream.received[-2:]))
    read = site.collector.span(trace).attributes["gen_ai.usage.cache_read.input_tokens"]
    assert read == reply.usage.input_tokens_details.cached_tokens > 0
