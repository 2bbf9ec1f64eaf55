"""`client_markers="complete"`: ours go where the client's leave room, and the emulated provider refuses none."""

import json
import random
from dataclasses import replace

import pytest

from tests.placement import workloads
from tests.placement.bills import bill
from tests.placement.workloads import prose, request, text, tool_turn, toolbox, user
from tests.support.harness import MESSAGES

SYSTEM = prose(random.Random(0), 2000)
SHORT, LONG = {"type": "ephemeral"}, {"type": "ephemeral", "ttl": "1h"}


def marked(block, marker=SHORT):
    return block | {"cache_control": marker}


def markers(value, path=()):
    """By path, nested and top-level ones too."""
    found = {}
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            found |= {path: item} if key == "cache_control" else markers(item, (*path, key))
    return found


def unmarked(value):
    if isinstance(value, dict):
        return {key: unmarked(item) for key, item in value.items() if key != "cache_control"}
    return [unmarked(item) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize(
    ("setting", "chooser", "outcome"), [("respect", "client", "partial"), ("complete", "middleware", "hit")]
)
def test_the_history_is_marked_for_a_client_that_marks_only_its_system_prompt(gateway, setting, chooser, outcome):
    front, rng = gateway(client_markers=setting), random.Random(0)
    system, messages = [marked(text(SYSTEM))], [user(prose(rng, 1500))]
    front.post(MESSAGES, request(system, messages))
    later = front.post(MESSAGES, request(system, messages + tool_turn(rng, 100)), after=5)
    assert (later.attributes["headroom.markers.chosen_by"], later.result.outcome) == (chooser, outcome)
    assert later.json["system"] == system


def test_the_system_prompt_gets_an_entry_under_a_top_level_marker(gateway):
    front = gateway(client_markers="complete")
    _, later = (front.post(MESSAGES, marked(request(SYSTEM, [user(each)])), after=5) for each in ("Who?", "When?"))
    assert markers(later.json) == {("system", 0): SHORT, (): SHORT}
    assert later.result.outcome == "hit"


@pytest.mark.parametrize(("max_ttl", "ours"), [("1h", {("system", 0): LONG}), ("5m", {})])
def test_a_marker_before_the_clients_hour_is_an_hour_too_or_is_left_out(gateway, max_ttl, ours):
    body = request(SYSTEM, [user([marked(text("Hello"), LONG)])])
    outcome = gateway(client_markers="complete", max_ttl=max_ttl).post(MESSAGES, body)
    assert markers(outcome.json) == markers(body) | ours


def test_a_client_that_uses_all_four_is_left_alone(gateway):
    body = marked(request([marked(text(f"{number} {SYSTEM}")) for number in range(3)], [user("Hello")]))
    outcome = gateway(client_markers="complete").post(MESSAGES, body)
    assert (outcome.forwarded, outcome.result.skip_reason) == (outcome.sent, "client_markers")


def with_some_markers(rng, body):
    """One to four, anywhere that the provider takes them."""
    body = json.loads(json.dumps(body))
    places = [*body["tools"], *body["system"]]
    for block in (block for message in body["messages"] for block in message["content"]):
        if block["type"] != "thinking":
            nested = block.get("content") if rng.random() < 0.5 else None
            places.append(nested[0] if nested else block)
    if rng.random() < 0.5:
        places[-1] = body
    chosen = sorted(rng.sample(range(len(places)), rng.randint(1, 3)))
    if rng.random() < 0.4 and len(places) - 1 not in chosen:
        chosen.append(len(places) - 1)
    hours = rng.randint(0, len(chosen))
    for count, index in enumerate(chosen):
        places[index]["cache_control"] = LONG if count < hours else SHORT
    return body


def with_nested_markers_lifted(call):
    """The emulated provider refuses a marker inside a tool result. Hosts that take one count it as the result's."""
    body = call.json()
    for block in (block for message in body["messages"] for block in message["content"]):
        if block["type"] == "tool_result" and "cache_control" in block["content"][0]:
            assert "cache_control" not in block
            block["cache_control"] = block["content"][0].pop("cache_control")
    return replace(call, body=json.dumps(body).encode())


@pytest.mark.parametrize("seed", range(3))
def test_any_clients_markers_stay_as_sent_and_nothing_is_refused(gateway, seed):
    front, rng = gateway(client_markers="complete", sort_tools=False, sort_schemas="off"), random.Random(seed)
    front.answer = lambda call: front.emulate(with_nested_markers_lifted(call))
    system, tools, added = [text(prose(rng, 1200)), text("Be brief.")], toolbox(rng, 2), []
    for _ in range(8):
        messages = [user([text(prose(rng, 300)), text("Go on.")])]
        for _ in range(6):
            body = with_some_markers(rng, request(system, messages, tools))
            outcome = front.post(MESSAGES, body, after=rng.choice([5, 500, 900]))
            assert (outcome.status, len(outcome.calls)) == (200, 1)
            theirs, all_of_them = markers(body), markers(outcome.json)
            assert len(all_of_them) <= 4
            assert all(all_of_them[path] == marker for path, marker in theirs.items())
            assert unmarked(outcome.json) == unmarked(body)
            added += [marker for path, marker in all_of_them.items() if path not in theirs]

            call, answer = tool_turn(rng, 100, rng.randint(1, 2))
            call["content"].insert(0, {"type": "thinking", "thinking": "Hm.", "signature": "c2ln"})
            results = [block | {"content": [text(block["content"])]} for block in answer["content"]]
            messages = [*messages, call, user(results)]
    assert SHORT in added
    assert LONG in added


def test_slow_chats_are_not_written_for_five_minutes_behind_a_marker_that_forbids_the_hour():
    requests = workloads.traffic(workloads.slow_chat, 0)[:150]
    requests = [(now, body | {"system": [marked(text(body["system"]))]}) for now, body in requests]
    assert bill(requests, client_markers="complete") <= 1.02 * bill(requests)
