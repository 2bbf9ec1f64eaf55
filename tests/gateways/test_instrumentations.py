"""Our span between the framework's and the upstream call's, in whichever order they were set up."""

import pytest

from tests.support.collector import Trace
from tests.support.deployment import claude_request, deploy, gunicorn, new_system_prompt, uvicorn

GATEWAYS = "tests.gateways.instrumented_gateways"
CONTRIB = "opentelemetry.instrumentation"
ORDERS = ["ours_first", "theirs_first", "automatic"]


@pytest.fixture(scope="module")
def fastapi():
    with deploy(uvicorn(f"{GATEWAYS}:asgi")) as site:
        yield site


@pytest.fixture(scope="module")
def flask():
    with deploy(gunicorn(f"{GATEWAYS}:wsgi")) as site:
        yield site


def nesting(site, framework, order, call):
    """Send a request, and name its spans from the caller's down to the upstream call's."""
    trace = Trace()
    site.http.post(f"/{order}/{call}/v1/messages", json=claude_request(new_system_prompt()), headers=trace.headers)
    spans = {
        framework: site.collector.span(trace, framework if order.endswith("built_in") else f"{CONTRIB}.{framework}"),
        "ours": site.collector.span(trace),
        "httpx": site.collector.span(trace, f"{CONTRIB}.httpx"),
    }
    assert spans["ours"].attributes["gen_ai.usage.cache_write.input_tokens"] > 0

    names = {span.id: name for name, span in spans.items()}
    path = ["httpx"]
    while (parent := spans[path[0]].parent_id) != trace.caller_id:
        path.insert(0, names[parent])
    return [f"{name} {spans[name].kind}" for name in path]


@pytest.mark.parametrize("call", ["handler", "stream"])
@pytest.mark.parametrize("order", [*ORDERS, "built_in"])
def test_under_fastapi(fastapi, order, call):
    if order == "built_in":
        pytest.importorskip("fastapi.telemetry", reason="this FastAPI has no tracing of its own")
    assert nesting(fastapi, "fastapi", order, call) == ["fastapi SERVER", "ours INTERNAL", "httpx CLIENT"]


@pytest.mark.parametrize("call", ["handler", "stream", "stream_with_context"])
@pytest.mark.parametrize("order", [*ORDERS, "around_the_app"])
def test_under_flask(flask, order, call):
    assert nesting(flask, "flask", order, call) == ["flask SERVER", "ours INTERNAL", "httpx CLIENT"]


def test_around_a_whole_fastapi_app_ours_is_the_server_span(fastapi):
    assert nesting(fastapi, "fastapi", "around_the_app", "handler")[0] == "ours SERVER"
