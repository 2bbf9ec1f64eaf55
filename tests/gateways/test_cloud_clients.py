"""Bedrock's and Vertex's routes, called through the example gateways by the anthropic SDK's own clients.

Each client is given its token, region and project, so that it looks up no credential.
"""

import anthropic
import pytest

from headroom_middleware._cli.emulator.replies.common import TEXT
from tests.support.collector import Trace
from tests.support.deployment import (
    EXAMPLES,
    ORDERS,
    SORTED,
    ask_claude,
    cache_counts,
    claude_request,
    deploy,
    new_system_prompt,
)

BEDROCK_MODEL = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"


def bedrock(site):
    return anthropic.AnthropicBedrock(base_url=site.url, api_key="dummy", aws_region="us-east-1", **site.sdk_options)


def vertex(site):
    return anthropic.AnthropicVertex(
        base_url=f"{site.url}/v1", access_token="dummy", region="global", project_id="demo", **site.sdk_options
    )


@pytest.fixture(scope="module", params=EXAMPLES)
def site(request):
    with deploy(EXAMPLES[request.param]) as site:
        yield site


@pytest.mark.parametrize("stream", [False, True], ids=["json", "stream"])
@pytest.mark.parametrize(
    ("client", "provider", "model"),
    [
        (bedrock, "aws.bedrock", BEDROCK_MODEL),
        (bedrock, "aws.bedrock", f"arn:aws:bedrock:us-east-1:123456789012:inference-profile/{BEDROCK_MODEL}"),
        (vertex, "gcp.vertex_ai", "claude-sonnet-4-5@20250929"),
    ],
    ids=["bedrock", "bedrock-arn", "vertex"],
)
def test_shuffled_tools_hit_the_cache_and_usage_is_what_the_sdk_read(site, client, provider, model, stream):
    system, outcomes = new_system_prompt(), []
    for order in ORDERS:
        trace = Trace()
        reply = ask_claude(client(site), claude_request(system, order, model), stream, trace)
        span, usage, sent = site.collector.span(trace), reply.usage, site.upstream.received[-1].json()
        assert reply.content[0].text == TEXT
        assert [tool["name"] for tool in sent["tools"]] == SORTED
        assert cache_counts(span) == (usage.cache_read_input_tokens, usage.cache_creation_input_tokens)
        expected = {
            "gen_ai.provider.name": provider,
            "gen_ai.request.model": model,
            "gen_ai.request.stream": stream,
            "gen_ai.usage.input_tokens": usage.input_tokens + sum(cache_counts(span)),
            "gen_ai.usage.output_tokens": usage.output_tokens,
        }
        assert {name: span.attributes.get(name) for name in expected} == expected
        assert span.attributes["headroom.cost.usd"] > 0
        outcomes.append(span.attributes["headroom.cache.outcome"])
    assert outcomes == ["miss", "hit"]
