"""What the metrics count, and how many series they can grow to."""

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from tests.support.conversations import CLAUDE, GPT4_CHAT, SESSION, TOOLS, chat_usage, claude_usage, document
from tests.support.harness import Answer

MODEL = "gen_ai.request.model"


def by(app, name, label):
    return {
        value: app.total(name, {label: value})
        for value in {point.attributes[label] for point in app.points(name) if label in point.attributes}
    }


def test_requests_edits_skips_and_time(gateway):
    app = gateway()
    CLAUDE.post(app, 1, headers=SESSION)
    CLAUDE.post(app, 2, tools=TOOLS[::-1], headers=SESSION)
    CLAUDE.post(app, 3, system="Be kind.", headers=SESSION | {"x-headroom": "off"})
    app.post(CLAUDE.path, b"{")
    app.post("/health", b"{}")
    assert by(app, "headroom.requests", "headroom.cache.outcome") == {"miss": 2, "hit": 1, "unknown": 1}
    assert by(app, "headroom.requests", "headroom.cache.miss_cause") == {"first_seen": 1, "drift": 1}
    assert by(app, "headroom.edits", "headroom.edit") == {"markers": 2, "respelled": 2, "tool_order": 1}
    assert by(app, "headroom.skips", "headroom.skip.reason") == {"header_off": 1, "invalid_json": 1}
    (duration,) = app.points("headroom.overhead")
    assert duration.count == 4
    assert duration.sum > 0


def test_the_kinds_of_token_do_not_overlap(gateway):
    app = gateway(lambda call: document({"usage": claude_usage(1, 200, 30, 4)}))
    CLAUDE.post(app)
    expected = {"uncached": 1, "cache_read": 200, "cache_write": 30, "output": 4}
    assert by(app, "headroom.tokens", "headroom.token.kind") == expected


def test_our_own_errors_are_counted(gateway):
    app = gateway(cache_scope=lambda headers: 1 / 0)
    outcome = app.post(CLAUDE.path, CLAUDE.body())
    assert (outcome.status, outcome.forwarded, app.total("headroom.errors")) == (200, outcome.sent, 1)


def test_invented_model_names_make_few_series_and_leave_room_for_real_ones(gateway):
    app = gateway(lambda call: document({"usage": chat_usage(10)}))
    for number in range(200):
        GPT4_CHAT.post(app, ["Hi"], system=None, tools=(), model=f"invented-{number}")
    GPT4_CHAT.post(app)
    assert len(app.points("headroom.requests")) < 100
    assert (app.total("headroom.requests"), app.total("headroom.requests", {MODEL: "gpt-4o"})) == (201, 1)


def test_invented_names_that_a_priced_model_answers_leave_room_too(gateway):
    """A gateway that serves any name with its default model says which one answered."""
    app = gateway(lambda call: document({"model": "gpt-4o", "usage": chat_usage(10)}))
    for number in range(200):
        GPT4_CHAT.post(app, ["Hi"], system=None, tools=(), model=f"invented-{number}")
    GPT4_CHAT.post(app)
    assert len(app.points("headroom.requests")) < 100
    assert app.total("headroom.requests", {MODEL: "gpt-4o"}) >= 1


def test_a_known_models_failures_keep_its_label(gateway):
    app = gateway()
    CLAUDE.post(app)
    app.answer = lambda call: Answer(529)
    CLAUDE.post(app)
    assert by(app, "headroom.requests", MODEL) == {CLAUDE.model: 2}


def test_two_middlewares_on_one_provider_both_count(gateway):
    reader = InMemoryMetricReader()
    provider = MeterProvider([reader], shutdown_on_exit=False)
    for app in (gateway(meter_provider=provider), gateway(meter_provider=provider)):
        CLAUDE.post(app)
    (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
    (requests,) = (each for each in scope.metrics if each.name == "headroom.requests")
    assert [point.value for point in requests.data.data_points] == [2]
