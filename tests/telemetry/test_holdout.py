"""A stable share of conversations is left untouched, to measure against."""

import pytest

from tests.support.conversations import CLAUDE, MARKER, TOOLS, dialogue, verdict

ARM = "headroom.holdout.arm"
SMALL = {"system": "Be brief.", "tools": TOOLS[:2][::-1]}


@pytest.mark.parametrize(
    "conversation",
    [
        lambda number: ("same", {"x-session-id": f"s{number}"}),
        lambda number: (f"case {number}", {}),
        lambda number: ("same", {"x-api-key": f"sk-{number}"}),
    ],
    ids=["by_session", "by_opening", "by_credential"],
)
def test_a_tenth_is_untouched_on_every_turn_and_worker(gateway, conversation):
    app, other, held = gateway(holdout=0.1), gateway(holdout=0.1), 0
    for number in range(300):
        topic, headers = conversation(number)
        first = CLAUDE.post(app, dialogue(1, topic, 9), headers=headers, **SMALL)
        later = CLAUDE.post(other, dialogue(3, topic, 9), headers=headers, **SMALL | {"system": "Be kind."})
        untouched = first.attributes[ARM] == "holdout"
        assert later.attributes[ARM] == first.attributes[ARM]
        assert (first.forwarded == first.sent, later.forwarded == later.sent) == (untouched, untouched)
        held += untouched
    assert 15 <= held <= 45
    assert [app.total("headroom.requests", {ARM: arm}) for arm in ("holdout", "treated")] == [held, 300 - held]
    for name in ("headroom.tokens", "headroom.cost"):
        assert {point.attributes[ARM] for point in app.points(name)} == {"holdout", "treated"}


def test_a_held_conversation_is_still_diagnosed(gateway):
    app = gateway(holdout=1)
    outcome = [CLAUDE.post(app, turns) for turns in (1, 2)][-1]
    assert (outcome.result.skip_reason, verdict(outcome)) == ("holdout", "not_marked")


def test_a_moving_marker_does_not_change_the_arm(gateway):
    app = gateway(holdout=0.5)
    for number in range(20):
        first = CLAUDE.post(app, [[CLAUDE.text(f"Case {number}", cache_control=MARKER)]])
        assert CLAUDE.post(app, [f"Case {number}", "Yes?", "Go on."]).attributes[ARM] == first.attributes[ARM]


@pytest.mark.parametrize(("options", "headers"), [({}, {}), ({"holdout": 0.5}, {"x-headroom": "off"})])
def test_no_arm_outside_the_experiment(gateway, options, headers):
    assert ARM not in CLAUDE.post(gateway(**options), headers=headers).attributes
