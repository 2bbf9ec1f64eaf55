"""The provider is the last resort, usage outranks our rules, and every loss has its remedy."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.conversations import (
    CLAUDE,
    CLAUDE_CHAT,
    GPT4_CHAT,
    GPT56_RESPONSES,
    MARKER,
    SESSION,
    SSE,
    SYSTEM,
    TOOLS,
    chat_usage,
    claude_usage,
    dialogue,
    document,
    prose,
    sse,
    verdict,
)
from tests.support.harness import CHAT, MESSAGES, Answer


def answering(gateway, *usages, **settings):
    answers = iter(usages)
    return gateway(lambda call: document({"usage": next(answers)}), **settings)


def advice(outcome):
    return outcome.attributes["headroom.cache.advice"]


def loss(outcome):
    return verdict(outcome), outcome.attributes["headroom.cache.path"], outcome.attributes["headroom.cache.remedy"]


@pytest.mark.parametrize(
    ("before", "after", "name"),
    [
        ({"headers": {"anthropic-beta": "a"}}, {"headers": {"anthropic-beta": "a,b"}}, "anthropic-beta"),
        ({"headers": {"anthropic-beta": "a"}}, {}, "anthropic-beta"),
        ({}, {"headers": {"anthropic-novelty": "on"}}, "anthropic-novelty"),
        ({"novelty": {"level": 1}}, {"novelty": {"level": 2}}, "novelty"),
    ],
)
def test_a_changed_field_or_header_is_named_before_the_provider(gateway, before, after, name):
    app = answering(gateway, claude_usage(0, 0, 3000), claude_usage(0, 0, 3600))
    CLAUDE.post(app, 1, **before)
    outcome = CLAUDE.post(app, 2, **after)
    assert loss(outcome) == ("drift", name, "change_prompt")
    assert name in advice(outcome)
    assert [event["headroom.drift.path"] for event in outcome.events("prefix_drift")] == [name]


def test_the_order_of_betas_is_no_change(gateway):
    app = answering(gateway, claude_usage(0, 0, 3000), claude_usage(0, 0, 3600))
    outcomes = [CLAUDE.post(app, turns, headers={"anthropic-beta": each}) for turns, each in ((1, "a,b"), (2, "b, a"))]
    assert loss(outcomes[1]) == ("provider", "tools", "affinity")


@pytest.mark.parametrize("conversations", [1, 3])
def test_a_field_that_has_changed_at_no_cost_is_no_suspect(gateway, conversations):
    app = gateway()
    for number in range(3):
        if number == 2:
            app.upstream.provider.evict()
        history = number + 1 if conversations == 1 else dialogue(1, f"case {number}")
        outcome = GPT4_CHAT.post(app, history, user=f"user {number}")
    assert verdict(outcome) == "provider"


def test_a_changed_parameter_that_is_read_in_full_is_no_drift(gateway):
    app = answering(gateway, chat_usage(3000), chat_usage(3600, 2944), chat_usage(4200))
    outcomes = [
        GPT4_CHAT.post(app, turns, model="house-model", tool_choice=choice, headers=SESSION)
        for turns, choice in ((1, "auto"), (2, "none"), (3, "required"))
    ]
    assert (verdict(outcomes[1]), outcomes[1].events("prefix_drift"), outcomes[1].result.drift) == ("hit", [], None)
    assert verdict(outcomes[2]) == "provider"


@pytest.mark.parametrize(("model", "cause"), [("qwen3-coder", "unstable_prefix"), ("claude-sonnet-4-5", "provider")])
def test_claude_codes_billing_block_is_a_suspect_on_other_hosts(gateway, model, cause):
    app = answering(gateway, *[chat_usage(3000, cache_write_tokens=3000 * ("claude" in model))] * 2)
    for nonce in ("a1b2c", "d3e4f"):
        system = [GPT4_CHAT.text(f"x-anthropic-billing-header: cch={nonce};"), GPT4_CHAT.text(SYSTEM)]
        outcome = GPT4_CHAT.post(app, model=model, system=system, tools=())
    assert verdict(outcome) == cause
    assert ("ATTRIBUTION_HEADER" in advice(outcome)) == (cause != "provider")


def test_a_late_system_message_is_a_suspect_when_only_the_head_is_read(gateway):
    app = answering(gateway, chat_usage(3000, cache_write_tokens=3000), chat_usage(3700, cache_write_tokens=3700))
    CLAUDE_CHAT.post(app, 1)
    body = CLAUDE_CHAT.body(2)
    body["messages"].insert(-1, {"role": "system", "content": "Two steps are left."})
    assert loss(app.post(CHAT, body, after=5)) == ("unstable_prefix", "messages[3]", "change_prompt")


@pytest.mark.parametrize(("read", "expected"), [(4752, "hit"), (4224, "provider")])
def test_a_hosts_block_size_is_learned_from_its_counts(gateway, read, expected):
    app = answering(gateway, chat_usage(3400), chat_usage(4000, 3168), chat_usage(5200, 3696), chat_usage(5800, read))
    verdicts = [verdict(GPT4_CHAT.post(app, turns, model="qwen3-5-9b")) for turns in (1, 2, 3, 4)]
    assert verdicts == ["first_seen", "hit", "hit", expected]


def test_an_unknown_host_is_not_blamed_for_a_short_prompt_until_it_has_read_one(gateway):
    app = answering(gateway, chat_usage(500), chat_usage(600), chat_usage(700, 599), chat_usage(800))
    short = {"model": "house-model", "system": prose("rules", 400), "tools": ()}
    verdicts = [verdict(GPT4_CHAT.post(app, dialogue(turns, tokens=50), **short)) for turns in (1, 2, 3, 4)]
    assert verdicts == ["below_minimum", "below_minimum", "hit", "provider"]


def test_tokens_that_the_provider_added_are_not_lost(gateway):
    app = answering(gateway, *({"input_tokens": n, "input_tokens_details": {"cached_tokens": 0}} for n in (1568, 1690)))
    for turns in (1, 2):
        outcome = GPT56_RESPONSES.post(app, dialogue(turns, tokens=10), system=None, tools=())
    assert (verdict(outcome), outcome.result.tokens_lost) == ("below_minimum", 0)


@pytest.mark.parametrize(
    ("model", "key", "word", "remedy"),
    [
        ("grok-4.3", "sk-test", "x-grok-conv-id", "affinity"),
        ("mistral-large-latest", "sk-test", "prompt_cache_key", "affinity"),
        ("qwen/qwen3.6-plus", "sk-or-test", "cache_control", "change_prompt"),
        ("llama-4", "sk-test", "caching is turned on", "none"),
        ("house-model", "sk-test", "model_aliases", "none"),
    ],
)
def test_advice_fits_the_host(gateway, model, key, word, remedy):
    app = answering(gateway, chat_usage(3000), chat_usage(3600))
    outcome = [GPT4_CHAT.post(app, turns, model=model, headers={"x-api-key": key}) for turns in (1, 2)][-1]
    assert (word in advice(outcome), loss(outcome)[2]) == (True, remedy)


@pytest.mark.parametrize(
    ("settings", "fields", "expected"),
    [
        ({"mode": "observe"}, {}, ("not_marked", "tools", "activate")),
        ({"mode": "observe"}, {"after": 4000}, ("not_marked", "tools", "none")),
        ({"mode": "observe", "auth_mode": "oauth"}, {}, ("not_marked", "tools", "none")),
        ({"placement": "off"}, {}, ("not_marked", "tools", "none")),
        ({}, {"system": [CLAUDE.text(SYSTEM, cache_control=MARKER)]}, ("not_marked", "messages[0]", "client_markers")),
        ({"max_ttl": "5m"}, {"after": 400}, ("expired", "tools", "none")),
    ],
)
def test_each_loss_has_its_place_and_remedy(gateway, settings, fields, expected):
    app = gateway(**settings)
    assert loss([CLAUDE.post(app, turns, **fields) for turns in (2, 3)][-1]) == expected


def test_what_active_mode_would_save_is_what_observe_mode_reports(gateway):
    bills, lost = {}, 0
    for mode in ("observe", "active"):
        app = gateway(mode=mode)
        results = [CLAUDE.post(app, dialogue(n, f"case {case}")).result for case in range(3) for n in range(1, 5)]
        bills[mode], lost = sum(each.cost for each in results), lost + sum(each.cost_lost for each in results)
    assert lost == pytest.approx(bills["observe"] - bills["active"], rel=0.1)


@pytest.mark.parametrize(("hold", "remedy"), [(0.0, "hold_cold"), (0.01, "none")])
def test_a_prefix_that_was_still_being_written_is_won_by_holding(gateway, hold, remedy):
    app, overlapping = gateway(hold_cold=hold), []

    async def overlap():
        app.upstream.before_answer = None
        with ThreadPoolExecutor(1) as pool:
            overlapping.append(pool.submit(CLAUDE.post, app, after=0.1).result())

    app.upstream.before_answer = overlap
    CLAUDE.post(app)
    assert loss(overlapping[0]) == ("concurrent", "tools", remedy)


def test_a_drift_has_its_place_and_line(gateway):
    app = gateway()
    outcome = [CLAUDE.post(app, turns, system=f"Hi.\nTurn {turns}.\n{SYSTEM}") for turns in (1, 2)][-1]
    assert (*loss(outcome), outcome.attributes["headroom.cache.line"]) == ("drift", "system", "change_prompt", 2)


def test_a_prefix_that_only_a_failed_request_sent_is_first_seen(gateway):
    error = {"type": "error", "error": {"type": "overloaded_error"}}
    app = gateway(lambda call: Answer(200, [sse(error)], SSE))
    assert "overloaded_error" in advice(CLAUDE.post(app, stream=True))
    app.answer = app.emulate
    assert verdict(CLAUDE.post(app)) == "first_seen"


@pytest.mark.parametrize(
    ("answer", "body", "word"),
    [
        (Answer(429), GPT4_CHAT.body(), "429"),
        (Answer(), GPT4_CHAT.body(), "no usage"),
        (Answer(200, [sse({"choices": []}, "data: [DONE]")], SSE), GPT4_CHAT.body(stream=True), "include_usage"),
        (document({"usage": {"prompt_tokens": 3000}}), GPT4_CHAT.body(), "cached tokens"),
        (document({"usage": chat_usage(10, 3000)}), GPT4_CHAT.body(), "more cached tokens than input"),
        (
            Answer(200, [b"x"], {"content-type": "application/json", "content-encoding": "lzma"}),
            GPT4_CHAT.body(),
            "encoding",
        ),
        (document({"usage": chat_usage(3000)}), b"{", "invalid_json"),
        (document({"usage": chat_usage(3000)}), GPT4_CHAT.body(system=SYSTEM * 9), "max_body_bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unknown_says_why(gateway, answer, body, word):
    outcome = gateway(lambda call: answer, max_body_bytes=50_000).post(CHAT, body)
    assert (verdict(outcome), word in advice(outcome), outcome.result.advice) == ("unknown", True, advice(outcome))


@pytest.mark.parametrize(
    ("settings", "theirs", "gap"),
    [
        ({"max_ttl": "5m"}, {}, 777),
        ({"mode": "observe"}, {}, 5),
        ({}, {"system": f"Run 1\n{SYSTEM}"}, 5),
        ({}, {"tools": TOOLS[1:]}, 5),
    ],
    ids=["expired", "not marked", "unstable system", "unstable tools"],
)
def test_a_clients_advice_is_the_same_whether_or_not_another_tenant_sent_the_prefix(gateway, settings, theirs, gap):
    alone, beside = gateway(**settings), gateway(**settings)
    beside.post(MESSAGES, CLAUDE.body(**theirs), {"x-api-key": "sk-theirs"})
    first, second = (CLAUDE.post(app, tools=TOOLS[::-1], after=gap) for app in (alone, beside))
    assert advice(first) != advice(second)
    assert first.result.advice == second.result.advice


def test_a_client_among_others_is_still_told_of_its_own_drift(gateway):
    app = gateway()
    CLAUDE.post(app, dialogue(1, "law"), headers={"x-api-key": "sk-theirs"})
    CLAUDE.post(app, 1)
    assert "tools[3] is new" in CLAUDE.post(app, 2, tools=(*TOOLS, "zip")).result.advice
