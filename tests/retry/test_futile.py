"""An error that the original gets too is not ours, and is soon no longer retried."""

import random
import string
from uuid import UUID

import pytest

from tests.retry.test_refusals import ODD, USUAL, error, marked
from tests.support.conversations import CLAUDE, dialogue, document
from tests.support.harness import Answer

rng = random.Random(0)


def word():
    return "".join(rng.choices(string.ascii_lowercase, k=8))


ERRORS = {
    "always the same": lambda call, name: error("max_tokens: too large"),
    "empty": lambda call, name: Answer(403, []),
    "a count": lambda call, name: error(f"prompt is too long: {len(call.body)} tokens"),
    "an id": lambda call, name: document(
        {"error": f"Bad ({UUID(int=rng.getrandbits(128))})", "request_id": word()}, 400
    ),
    "an echo": lambda call, name: document({"detail": [{"loc": ["max_tokens"], "input": call.json()}]}, 422),
    "an echo in text": lambda call, name: error(f"Field required in {call.json()}"),
    "a long echo": lambda call, name: document({"msg": "Field required", "input": [call.json()] * 9}, 422),
    "a quoted value": lambda call, name: error(f"Unknown tool '{name} {name}'"),
    "a bare value": lambda call, name: error(f"There is no tool {name} here"),
    "Chinese": lambda call, name: error(f"输入过长{len(call.body)}"),
    "never the same": lambda call, name: error(f"{word()} {word()}"),
}


@pytest.mark.parametrize("answer", ERRORS.values(), ids=ERRORS)
def test_ten_requests_that_fail_anyway_cost_twelve_calls_at_most(gateway, answer):
    app, calls = gateway(), 0
    for _ in range(10):
        name = word()
        app.answer = lambda call, name=name: answer(call, name)
        calls += len(CLAUDE.post(app, dialogue(1, name)).calls)
    assert 11 <= calls <= 12


def failing(gateway):
    app = gateway(lambda call: error("Invalid value for 'temperature'"))
    assert [len(CLAUDE.post(app, headers=ODD).calls) for _ in range(3)] == [2, 1, 1]
    return app


def refuse(app, refusal):
    app.answer = lambda call: refusal if b"cache_control" in call.body else app.emulate(call)


def test_a_failing_caller_still_gets_markers(gateway):
    assert marked(CLAUDE.post(failing(gateway), headers=ODD))


@pytest.mark.parametrize(
    ("refusal", "headers", "after"),
    [
        (error("Invalid value for 'temperature'"), USUAL, 1),
        (error("Invalid value for 'temperature'"), ODD, 300),
        (error("Invalid value for 'temperature'", 403), ODD, 1),
        (error("Invalid value for 'messages'"), ODD, 1),
        (error("The model is not supported"), ODD, 1),
    ],
    ids=["another caller", "later", "another status", "another field", "other words"],
)
def test_the_retry_stays_on_for(gateway, refusal, headers, after):
    refuse(app := failing(gateway), refusal)
    assert CLAUDE.post(app, headers=headers, after=after).status == 200


def test_an_error_that_varies_never_covers_a_field_that_we_edit(gateway):
    app = failing(gateway)
    app.answer = lambda call: error("Invalid value for 'top_p'")
    CLAUDE.post(app, headers=ODD)
    refuse(app, error("Invalid value for 'content'"))
    assert CLAUDE.post(app, headers=ODD).status == 200


def test_rejected_callers_pause_nobody_else(gateway):
    app = gateway(lambda call: error(f"{word()} {word()}", 403))
    for key in "aabbccdd":
        CLAUDE.post(app, headers={"x-api-key": key})
    assert marked(CLAUDE.post(app, headers=USUAL))
