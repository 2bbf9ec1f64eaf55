"""What `replay` says of the settings that are off by default, and of text that repeats behind a change."""

from functools import partial

import pytest

from tests.cli.test_logs import har_entry, payload
from tests.cli.traffic import BODIES, ROWS, START, conversation, figures
from tests.emulator.bodies import MARK, claude, text, user, words

RULES = "".join(f"Rule {number}: {words(20)}\n" for number in range(100))
FAN_OUT = [claude(user(f"Question {number}?"), system=RULES) for number in range(10)]


@pytest.fixture
def replay(replay):
    return partial(replay, quick=False)


def changes(result):
    return {name: option["change"] for name, option in result["options"].items()}


def spaced(bodies):
    return [{"time": START + 20 * number, "request": body} for number, body in enumerate(bodies)]


def test_sound_traffic_gains_from_none(replay):
    assert changes(replay(ROWS).json) == {"split_text": 0, "hold_cold": 0, "client_markers": 0}


def test_quick_leaves_them_out(replay):
    assert replay(ROWS, quick=True).json["options"] == {}
    assert "hold_cold" not in replay(ROWS, quick=True, as_json=False).output


def test_a_name_at_the_end_of_the_system_prompt_is_placed_and_won_back_by_split_text(replay):
    rows = spaced(claude(user(f"Question {n}?"), system=f"{RULES}The customer is number {n}.") for n in range(20))
    result = replay(rows).json
    assert changes(result) == {"split_text": pytest.approx(-0.7, abs=0.15), "hold_cold": 0, "client_markers": 0}
    option = result["options"]["split_text"]
    assert option["saving"] == pytest.approx(-option["change"] * result["cost"]["adaptive"], rel=0.001)
    [loss] = result["losses"]["adaptive"]
    assert (loss["cause"], loss["path"], loss["line"]) == ("unstable_prefix", "system", 101)
    assert loss["remedy"] == "split_text"
    printed = replay(rows, as_json=False)
    assert all(each in printed.prose for each in ("split_text=True $0.", "unstable_prefix", "line 101"))
    assert max(map(len, printed.output.splitlines())) <= 80


def test_a_client_that_marks_only_its_system_prompt_gains_from_more_markers(replay):
    result = replay(spaced(conversation(turns=10, system=[text(RULES, MARK)]))).json
    assert changes(result) == {"split_text": 0, "hold_cold": 0, "client_markers": pytest.approx(-0.55, abs=0.15)}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda body: {"time": START, "first_byte_time": START + 2, "end_time": START + 99, "request": body},
        lambda body: payload(START, body, endTime=START + 2),
        lambda body: har_entry(START, body),
    ],
)
def test_requests_that_overlap_in_the_log_all_write_unless_they_are_held(replay, wrap):
    result = replay(map(wrap, FAN_OUT)).json
    assert result["share"]["fixed"] == pytest.approx(1.25, abs=0.01)
    assert result["losses"]["fixed"][0]["remedy"] == "hold_cold"
    held = result["cost"]["adaptive"] - result["options"]["hold_cold"]["saving"]
    assert held / result["cost"]["no_caching"] == pytest.approx((1.25 + 9 * 0.1) / 10, abs=0.01)
    assert not any("--answer-time" in note for note in result["notes"])


def test_a_request_is_held_no_longer_than_the_setting(replay):
    rows = [{"time": START, "first_byte_time": START + 45, "request": body} for body in FAN_OUT]
    assert replay(rows).json["options"]["hold_cold"]["saving"] <= 0


def test_without_the_answers_times_only_hold_cold_rests_on_an_assumption(replay):
    rows = [{"time": START + number / 20, "request": body} for number, body in enumerate(FAN_OUT)]
    assumed, at_once = replay(rows), replay(rows, "--answer-time", "0")
    assert figures(assumed) == figures(at_once)
    assert (changes(assumed.json)["hold_cold"] < -0.7, changes(at_once.json)["hold_cold"]) == (True, 0)
    assert any("hold_cold's saving after 1 s" in note for note in assumed.json["notes"])


def test_without_any_times_hold_cold_is_not_modelled(replay):
    assert replay(BODIES).json["options"]["hold_cold"] == {"value": 30, "saving": None, "change": None}
    assert "hold_cold=30 needs times" in replay(BODIES, as_json=False).prose
