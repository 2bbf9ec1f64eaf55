"""Both example gateways under their real servers, between the providers' SDKs and the emulated provider."""

import asyncio
import gzip
import sys
import threading
import uuid

import anthropic
import httpx
import httpx2
import openai
import pytest

from headroom_middleware._cli.emulator import ProviderApp
from headroom_middleware._cli.emulator.replies.common import TEXT
from tests.support.servers import HOST, serve_asgi, serve_command

COMMANDS = {
    "fastapi": ["uvicorn", "--host", HOST, "--port", "{port}", "examples.fastapi_gateway:app"],
    "flask": ["gunicorn", "--bind", HOST + ":{port}", "--threads", "4", "--preload", "examples.flask_gateway:app"],
}
SORTED = ["edit", "read", "search"]
ORDERS = [["search", "edit", "read"], ["read", "search", "edit"]]
HELLO = {"model": "claude-sonnet-4-5", "max_tokens": 16, "messages": [{"role": "user", "content": "hello"}]}
COMPRESSED = gzip.compress(b'{"type": "message"}')


class Upstream:
    """The emulated provider, and beside it the awkward upstreams, each under its own path."""

    def __init__(self):
        self.provider = ProviderApp(record=True)
        self.caller_left = threading.Event()

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return
        match scope["path"].split("/")[1]:
            case "endless":
                await self.endless(receive, send)
            case "compressed":
                await send({"type": "http.response.start", "status": 200, "headers": [(b"content-encoding", b"gzip")]})
                await send({"type": "http.response.body", "body": COMPRESSED})
            case _:
                await self.provider(scope, receive, send)

    async def endless(self, receive, send):
        async def ping():
            while True:
                await send({"type": "http.response.body", "body": b": ping\n\n", "more_body": True})
                await asyncio.sleep(0.02)

        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
        pings = asyncio.create_task(ping())
        while (await receive())["type"] != "http.disconnect":
            pass
        pings.cancel()
        self.caller_left.set()


@pytest.fixture(scope="module")
def upstream():
    app = Upstream()
    with serve_asgi(app) as app.url:
        yield app


@pytest.fixture(scope="module", params=COMMANDS)
def gateway(request, upstream):
    with serve_command([sys.executable, "-m", *COMMANDS[request.param]], env={"UPSTREAM_URL": upstream.url}) as url:
        yield url


@pytest.fixture
def received(upstream):
    upstream.provider.received.clear()
    return upstream.provider.received


@pytest.fixture
def http(gateway):
    with httpx.Client(base_url=gateway, trust_env=False, timeout=30) as client:
        yield client


@pytest.fixture
def sdk_options():
    with httpx2.Client(trust_env=False) as client:
        yield {"api_key": "sk-test", "http_client": client, "max_retries": 0}


@pytest.fixture
def system():
    """Long enough to cache, and new to both the gateway and the provider."""
    return f"You are agent {uuid.uuid4().hex[:8]}. " + "Answer briefly. " * 500


def schema(order):
    return {"type": "object", "properties": {name: {"type": "string"} for name in order}}


def functions(order):
    return [{"name": name, "parameters": schema(order), "strict": False} for name in order]


def assert_same_key(received):
    first, second = (request.json()["prompt_cache_key"] for request in received)
    assert first == second
    assert 0 < len(first) <= 64


@pytest.mark.parametrize("stream", [False, True], ids=["json", "stream"])
def test_messages(gateway, sdk_options, received, system, stream):
    messages = anthropic.Anthropic(base_url=gateway, **sdk_options).messages

    def ask(order):
        body = HELLO | {"system": system, "tools": [{"name": name, "input_schema": schema(order)} for name in order]}
        if not stream:
            return messages.create(**body)
        with messages.stream(**body) as events:
            return events.get_final_message()

    first, second = map(ask, ORDERS)
    assert first.content[0].text == second.content[0].text == TEXT
    assert second.usage.cache_read_input_tokens == first.usage.cache_creation_input_tokens > 0
    sent = received[0].json()
    assert [tool["name"] for tool in sent["tools"]] == list(sent["tools"][0]["input_schema"]["properties"]) == SORTED
    assert sent["system"] == [{"type": "text", "text": system, "cache_control": {"type": "ephemeral"}}]


@pytest.mark.parametrize("stream", [False, True], ids=["json", "stream"])
def test_chat_completions(gateway, sdk_options, received, system, stream):
    create = openai.OpenAI(base_url=f"{gateway}/v1", **sdk_options).chat.completions.create

    def ask(order):
        body = {
            "model": "gpt-5",
            "messages": [{"role": "system", "content": system}, *HELLO["messages"]],
            "tools": [{"type": "function", "function": function} for function in functions(order)],
        }
        if not stream:
            reply = create(**body)
            return reply.choices[0].message.content, reply.usage.prompt_tokens_details.cached_tokens > 0
        *chunks, last = create(**body, stream=True, stream_options={"include_usage": True})
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        return text, last.usage.prompt_tokens_details.cached_tokens > 0

    assert [ask(order) for order in ORDERS] == [(TEXT, False), (TEXT, True)]
    assert [tool["function"]["name"] for tool in received[0].json()["tools"]] == SORTED
    assert_same_key(received)


@pytest.mark.parametrize("stream", [False, True], ids=["json", "stream"])
def test_responses(gateway, sdk_options, received, system, stream):
    responses = openai.OpenAI(base_url=f"{gateway}/v1", **sdk_options).responses

    def ask(order):
        tools = [{"type": "function", **function} for function in functions(order)]
        body = {"model": "gpt-5", "instructions": system, "input": "hello", "tools": tools}
        if not stream:
            return responses.create(**body)
        with responses.stream(**body) as events:
            return events.get_final_response()

    first, second = map(ask, ORDERS)
    assert first.output_text == second.output_text == TEXT
    assert first.usage.input_tokens_details.cached_tokens == 0 < second.usage.input_tokens_details.cached_tokens
    assert [tool["name"] for tool in received[0].json()["tools"]] == SORTED
    assert_same_key(received)


def test_other_paths_pass_untouched_with_their_query_headers_and_status(http, received):
    reply = http.post("/v1/messages/count_tokens?beta=true", content=b'{ "a": 1.10 }', headers={"x-api-key": "sk-test"})
    [sent] = received
    assert (sent.path, sent.query, sent.body) == ("/v1/messages/count_tokens", "beta=true", b'{ "a": 1.10 }')
    assert sent.headers["x-api-key"] == "sk-test"
    assert (reply.status_code, reply.json()["error"]["type"]) == (404, "not_found_error")


def test_a_compressed_reply_stays_compressed(http):
    with http.stream("POST", "/compressed/v1/messages", json=HELLO) as reply:
        assert (reply.headers["content-encoding"], b"".join(reply.iter_raw())) == ("gzip", COMPRESSED)


def test_chunks_arrive_before_the_end_and_leaving_closes_the_upstream(http, upstream):
    upstream.caller_left.clear()
    with http.stream("POST", "/endless/v1/messages", json=HELLO) as reply:
        lines = reply.iter_lines()
        assert next(lines) == ": ping"
        assert not upstream.caller_left.is_set()
    assert upstream.caller_left.wait(30)
