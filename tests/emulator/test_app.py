"""The emulated provider over HTTP, read by the providers' own SDKs."""

import asyncio
import base64
import json
import struct
import zlib

import anthropic
import httpx
import httpx2
import openai
import pytest

from headroom_middleware._cli.emulator import ProviderApp
from headroom_middleware._cli.emulator.replies.common import TEXT
from tests.emulator.bodies import MARK, chat, claude, text, user, words
from tests.support.servers import serve_asgi

MARKED = claude(user([text(words(2000), MARK)]))
BEDROCK = {"anthropic_version": "bedrock-2023-05-31", "max_tokens": 16, "messages": MARKED["messages"]}


@pytest.fixture
def app():
    return ProviderApp(record=True)


@pytest.fixture
def url(app):
    with serve_asgi(app) as url:
        yield url


@pytest.fixture
def options(url):
    with httpx2.Client(trust_env=False) as client:
        yield {"base_url": url, "http_client": client, "max_retries": 0}


@pytest.fixture
def http(url):
    with httpx.Client(base_url=url, trust_env=False) as client:
        yield client


@pytest.mark.parametrize(
    "connect",
    [
        lambda options: anthropic.Anthropic(api_key="test", **options),
        lambda options: anthropic.AnthropicVertex(region="global", project_id="p", access_token="test", **options),
    ],
    ids=["anthropic", "vertex"],
)
def test_messages(options, connect):
    client = connect(options)
    first = client.messages.create(**MARKED)
    with client.messages.stream(**MARKED) as stream:
        second = stream.get_final_message()
    anthropic.types.Message.model_validate(first.to_dict())
    assert first.content[0].text == second.content[0].text == TEXT
    assert second.usage.cache_read_input_tokens == first.usage.cache_creation.ephemeral_5m_input_tokens > 0
    assert second.usage.output_tokens == first.usage.output_tokens


@pytest.mark.parametrize("body", [chat(user(words(2000))), MARKED], ids=["gpt", "claude"])
def test_chat_completions(options, body):
    create = openai.OpenAI(api_key="test", **options).chat.completions.create
    first = create(**body)
    *chunks, last = create(**body, stream=True, stream_options={"include_usage": True})
    type(first).model_validate(first.to_dict())
    assert first.choices[0].message.content == "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == TEXT
    assert last.usage.prompt_tokens >= last.usage.prompt_tokens_details.cached_tokens >= 1920
    assert not any(chunk.usage for chunk in create(**body, stream=True))


def test_responses(options):
    responses = openai.OpenAI(api_key="test", **options).responses
    first = responses.create(model="gpt-5.6", input=words(2000))
    with responses.stream(model="gpt-5.6", input=words(2000)) as stream:
        second = stream.get_final_response()
    type(first).model_validate(first.to_dict())
    assert first.output_text == second.output_text == TEXT
    assert second.usage.input_tokens_details.cached_tokens == first.usage.input_tokens_details.cache_write_tokens > 0


def test_the_sdks_read_refusals(options):
    with pytest.raises(anthropic.BadRequestError, match="Found 5"):
        anthropic.Anthropic(api_key="test", **options).messages.create(**claude(user([text("a", MARK)] * 5)))
    with pytest.raises(openai.BadRequestError) as refusal:
        openai.OpenAI(api_key="test", **options).responses.create(model="gpt-5", input="a", prompt_cache_key="k" * 65)
    assert (refusal.value.param, refusal.value.code) == ("prompt_cache_key", "string_above_max_length")


def bedrock_events(stream):
    while stream:
        length, headers_length, prelude_checksum = struct.unpack_from(">III", stream)
        frame, stream = stream[:length], stream[length:]
        assert prelude_checksum == zlib.crc32(frame[:8])
        assert int.from_bytes(frame[-4:]) == zlib.crc32(frame[:-4])
        yield json.loads(base64.b64decode(json.loads(frame[12 + headers_length : -4])["bytes"]))


def test_bedrock(http):
    model = "/model/arn%3Aaws%3Abedrock%3Aus-east-1%3A1%3Ainference-profile%2Fus.anthropic.claude-sonnet-4-5-v1%3A0"
    written = http.post(f"{model}/invoke", json=BEDROCK).json()["usage"]["cache_creation_input_tokens"]
    first, *_, last = bedrock_events(http.post(f"{model}/invoke-with-response-stream", json=BEDROCK).content)
    assert first["message"]["usage"]["cache_read_input_tokens"] == written > 0
    assert last["amazon-bedrock-invocationMetrics"]["cacheReadInputTokenCount"] == written

    refused = http.post(f"{model}/invoke", json=BEDROCK | {"cache_control": MARK})
    assert (refused.status_code, refused.json()) == (400, {"message": "cache_control: Extra inputs are not permitted"})


@pytest.mark.parametrize("content", [b"{", b"[]", b"{}", b"\xff", b"[" * 100_000], ids=lambda content: str(content[:2]))
def test_a_broken_body_is_a_400(http, content):
    assert http.post("/v1/messages", content=content).status_code == 400


def test_other_paths_are_a_404_and_still_recorded(app, http):
    assert http.post("/v1/messages/count_tokens?beta=true", content=b"{ }", headers={"X-Test": "1"}).status_code == 404
    [seen] = app.received
    assert (seen.path, seen.query, seen.body) == ("/v1/messages/count_tokens", "beta=true", b"{ }")
    assert seen.headers["x-test"] == "1"


def test_eviction_restores_the_first_reply(app, http):
    cold, warm = (http.post("/v1/messages", json=MARKED).content for _ in range(2))
    app.provider.evict()
    assert http.post("/v1/messages", json=MARKED).content == cold != warm


def test_concurrent_requests_each_pay_and_entries_follow_the_clock():
    now = 0

    async def reads():
        nonlocal now
        app = ProviderApp(clock=lambda: now, before_answer=asyncio.Barrier(2).wait)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://provider") as client:
            for now in (0, 300, 601):  # noqa: B007 - the clock reads it
                pair = await asyncio.gather(*(client.post("/v1/messages", json=MARKED) for _ in range(2)))
                hits.append([reply.json()["usage"]["cache_read_input_tokens"] > 0 for reply in pair])

    hits = []
    asyncio.run(reads())
    assert hits == [[False, False], [True, True], [False, False]]
