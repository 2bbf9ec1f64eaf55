"""Claude where only the top-level marker is safe, and Claude behind Responses."""

import json
from dataclasses import replace

import anthropic
import httpx2
import openai
import pytest

from tests.support.bodies import CLAUDE, MARKER, accept, request, text, tools, user
from tests.support.conversations import SYSTEM, dialogue, document, verdict
from tests.support.harness import MESSAGES, RESPONSES
from tests.support.meaning import assert_same_meaning, marker_paths

CONTINUE = {"type": "continue", "previous_message_id": "msg_1"}


class Threads:
    """Keeps each thread as the SDK's types describe it, and has the emulated provider bill the whole of it."""

    def __init__(self):
        self.app, self._held = None, {}

    def __call__(self, call):
        body = call.json()
        held = self._held.get(body.pop("thread").get("previous_message_id"), {"messages": []})
        whole = held | body | {"messages": held["messages"] + body["messages"]}
        reply = json.loads(b"".join(self.app.emulate(replace(call, body=json.dumps(whole).encode())).chunks))
        reply["id"] = f"msg_{len(self._held)}"
        if len(self._held) < 2:
            use = {"type": "tool_use", "id": f"toolu_{len(self._held)}", "name": "weather", "input": {"city": "Oslo"}}
            reply |= {"content": [use], "stop_reason": "tool_use"}
        messages = [*whole["messages"], {"role": "assistant", "content": reply["content"]}]
        self._held[reply["id"]] = {"system": whole["system"], "tools": whole["tools"], "messages": messages}
        return document(reply)


def test_the_sdks_tool_runner_reads_its_cache(served):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Gives the weather."""
        return f"Rain in {city}."

    threads = Threads()
    app = threads.app = served(threads)
    with httpx2.Client(trust_env=False) as http:
        client = anthropic.Anthropic(api_key="test", base_url=app.url, http_client=http, max_retries=0)
        runner = client.beta.messages.tool_runner(
            model="claude-sonnet-4-6", max_tokens=64, system=SYSTEM, tools=[weather], messages=[user("Oslo?")]
        )
        reads = [message.usage.cache_read_input_tokens for message in runner]
    assert verdict(app.last()) == "hit"
    assert [each.json["thread"]["type"] for each in app.outcomes] == ["create", "continue", "continue"]
    assert [marker_paths(each.json) for each in app.outcomes] == [[""]] * 3
    assert reads[0] == 0 < 2500 < reads[1] < reads[2]


def test_a_thread_is_marked_however_little_we_see_come_back(gateway):
    app = gateway()
    app.answer = lambda call: app.emulate(replace(call, body=call.body.replace(b'"thread"', b'"metadata"')))
    for number in range(30):
        thread = {"type": "continue", "previous_message_id": f"msg_{number}"}
        outcome = app.post(MESSAGES, request(MESSAGES, [user(f"{number} {SYSTEM}")], thread=thread), after=400)
        assert outcome.json == json.loads(outcome.sent) | {"cache_control": MARKER}


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"cache_control": MARKER}, "client_markers"),
        ({"messages": [user([text("Go on", cache_control=MARKER)])]}, "client_markers"),
        ({"resumption": {"type": "enabled"}}, "follow_up_must_match"),
    ],
)
def test_a_thread_is_left_alone_where_the_client_has_a_say(gateway, fields, reason):
    outcome = gateway(accept).post(MESSAGES, request(MESSAGES, thread=CONTINUE) | fields)
    assert (outcome.forwarded, outcome.result.skip_reason) == (outcome.sent, reason)


def test_claude_behind_responses_reads_its_cache(served):
    def call(turns):
        history = [{"role": ("user", "assistant")[at % 2], "content": each} for at, each in enumerate(dialogue(turns))]
        return {"model": CLAUDE, "instructions": SYSTEM, "input": history}

    app = served()
    with httpx2.Client(trust_env=False) as http:
        responses = openai.OpenAI(api_key="test", base_url=app.url, http_client=http, max_retries=0).responses
        written = responses.create(**call(1)).usage.input_tokens_details.cache_write_tokens
        app.last()
        with responses.stream(**call(2)) as stream:
            read = stream.get_final_response().usage.input_tokens_details.cached_tokens
    outcome = app.last()
    assert outcome.result.cache_read_tokens == read == written > 2500
    assert verdict(outcome) == "hit"
    assert "prompt_cache_key" not in outcome.json


@pytest.mark.parametrize(
    ("fields", "headers", "places"),
    [
        ({}, {}, {"input[0].content[0]", "input[2]", "tools[1]"}),
        ({}, {"x-api-key": "sk-or-test"}, {""}),
        ({"previous_response_id": "resp_1"}, {}, {""}),
        ({"previous_response_id": "resp_1", "model": "bedrock/us.anthropic.claude-sonnet-4-6"}, {}, set()),
    ],
)
def test_markers_stand_where_the_gateway_passes_them_on(gateway, fields, headers, places):
    call = {"type": "function_call", "call_id": "c", "name": "a", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "c", "output": "Done"}
    body = request(RESPONSES, [user("Go"), call, output], SYSTEM, model=CLAUDE, tools=tools(RESPONSES, "b", "a"))
    outcome = gateway(accept, placement="fixed").post(RESPONSES, body | fields, headers)
    assert_same_meaning(outcome.sent, outcome.forwarded)
    assert set(marker_paths(outcome.json)) == places


def open_thread(app, number):
    return app.post(
        MESSAGES, request(MESSAGES, system=SYSTEM, messages=[user(f"Question {number}")], thread={"type": "create"})
    )


def test_threads_that_end_at_once_are_soon_left_unmarked(gateway):
    app = gateway(accept)
    assert [bool(open_thread(app, number).result.edits) for number in range(6)] == [True] * 4 + [False] * 2
    assert app.post(MESSAGES, request(MESSAGES, thread=CONTINUE)).result.edits == ("markers",)
    assert open_thread(app, 7).result.edits == ("markers",)


@pytest.mark.parametrize("mode", ["observe", "active"])
def test_only_the_client_can_make_threads_share_their_opening(gateway, mode):
    app = gateway(mode=mode)
    last = [open_thread(app, number) for number in range(3)][-1].attributes
    assert last["headroom.cache.remedy"] == "change_prompt"
    assert "mark its system prompt" in last["headroom.cache.advice"]
