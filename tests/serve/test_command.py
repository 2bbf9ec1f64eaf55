"""`headroom-middleware serve` as a process: its start-up, its telemetry, its workers and its end."""

import json
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import anthropic
import httpx
import httpx2
import psutil
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from headroom_middleware._cli.main import main
from headroom_middleware._cli.serve.export import _SharedFileExporter
from tests.support.collector import Trace, collect
from tests.support.deployment import ORDERS, ask_claude, cache_counts, claude_request, new_system_prompt
from tests.support.servers import HOST, free_port, isolated_environment, wait_until

PROGRAM = Path(sys.executable).with_name("headroom-middleware")


@dataclass
class Served:
    process: subprocess.Popen
    http: httpx.Client
    log: Path


@pytest.fixture
def serve(upstream, tmp_path):
    @contextmanager
    def start(*arguments, workers=1, **variables):
        port, log = free_port(), tmp_path / "log"
        command = [PROGRAM, "serve", "--upstream", upstream.url, f"--port={port}", f"--workers={workers}", *arguments]
        with (
            log.open("w") as output,
            subprocess.Popen(command, env=isolated_environment(**variables), stdout=output, stderr=output) as process,
            httpx.Client(base_url=f"http://{HOST}:{port}", trust_env=False, timeout=60) as http,
        ):
            try:
                wait_until(lambda: process.poll() or log.read_text().count("startup complete") == workers, 120)
                wait_until(lambda: "running on" in log.read_text())
                yield Served(process, http, log)
            finally:
                upstream.may_finish.set()
                process.terminate()
                print(log.read_text())

    return start


def spans_in(text):
    resources = [resource for line in text.splitlines() for resource in json.loads(line)["resourceSpans"]]
    return [span for resource in resources for scope in resource["scopeSpans"] for span in scope["spans"]]


def test_an_sdk_hits_the_cache_and_spans_reach_a_collector_and_a_file(serve, upstream, tmp_path):
    file, system, traces = tmp_path / "spans.jsonl", new_system_prompt(), [Trace(), Trace()]
    variables = {"HEADROOM_MIDDLEWARE_PLACEMENT": "fixed"}
    with collect() as collector, serve("--spans", file, **collector.variables, **variables) as served:
        listening = [each for each in psutil.Process(served.process.pid).net_connections() if each.status == "LISTEN"]
        assert [each.laddr.ip for each in listening] == ["127.0.0.1"]
        with httpx2.Client(trust_env=False) as http:
            client = anthropic.Anthropic(base_url=str(served.http.base_url), api_key="sk-secret", http_client=http)
            first = ask_claude(client, claude_request(system, ORDERS[0]), False, traces[0]).usage
            second = ask_claude(client, claude_request(system, ORDERS[1]), True, traces[1]).usage
        span, passed_on = collector.span(traces[1]), upstream.seen[-1].header("traceparent")
        wait_until(lambda: traces[1].id in file.read_text())  # while it still runs
        answer = served.http.get("/answer/200?key=sk-secret")
        with pytest.raises(httpx.RemoteProtocolError):
            served.http.get("/broken")

    assert second.cache_read_input_tokens == first.cache_creation_input_tokens > 0
    assert cache_counts(span) == (second.cache_read_input_tokens, 0)
    assert (span.service, span.parent_id) == ("headroom-middleware", traces[1].caller_id)
    assert passed_on == [f"00-{traces[1].id}-{span.id}-01"]
    assert "headroom.requests" in collector.metrics
    assert [each["traceId"] for each in spans_in(file.read_text())] == [trace.id for trace in traces]
    assert [len(answer.headers.get_list(name)) for name in ("date", "server")] == [1, 1]
    log = served.log.read_text()
    assert "WARNING The upstream broke off its response" in log
    assert "Traceback" not in log
    assert "No span is kept" not in log
    assert "sk-secret" not in log + file.read_text()


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_lets_streams_finish_and_their_spans_reach_the_file(serve, upstream, tmp_path, workers):
    file, body = tmp_path / "spans.jsonl", claude_request("Be brief.")
    with serve("--spans", file, workers=workers, OTEL_BSP_SCHEDULE_DELAY="3600000") as served, ExitStack() as stack:
        replies = [stack.enter_context(served.http.stream("POST", "/held/v1/messages", json=body)) for _ in range(4)]
        served.process.terminate()
        wait_until(lambda: served.log.read_text().count("Shutting down") == workers)
        assert served.process.poll() is None
        upstream.may_finish.set()
        assert [reply.read() for reply in replies] == [b": first\n\n: last\n\n"] * 4
        assert served.process.wait(60) == 0
    assert [span["name"] for span in spans_in(file.read_text())] == ["chat claude-sonnet-4-5"] * 4


def test_it_says_at_start_up_what_it_will_do(serve, upstream):
    with serve("--upstream", f"{upstream.url}/secret/v1/", HEADROOM_MIDDLEWARE_MODE="observe") as served:
        assert served.log.read_text().splitlines()[:3] == [
            f"Passing requests to {upstream.url.removeprefix('http://')}, in observe mode.",
            "--upstream ends in /v1, so clients must leave /v1 out of their paths.",
            "No span is kept: give --spans FILE, or set OTEL_EXPORTER_OTLP_ENDPOINT.",
        ]


def test_writers_do_not_tear_each_others_lines_even_in_a_pipe(tmp_path):
    pipe, writers = tmp_path / "pipe", 4
    os.mkfifo(pipe)
    all_open = threading.Barrier(writers)

    def write(_):
        provider, exporter = TracerProvider(shutdown_on_exit=False), _SharedFileExporter(str(pipe))
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        all_open.wait()
        for _ in range(5):
            provider.get_tracer(__name__).start_span("long", attributes={"text": "x" * 300_000}).end()
        exporter._file.close()

    with ThreadPoolExecutor(writers) as pool:
        pool.map(write, range(writers))
        assert len(spans_in(pipe.read_text())) == 5 * writers


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["--upstream", "api.anthropic.com"], {}, "--upstream must be an http:// or https:// URL"),
        (["--upstream", f"ftp://{HOST}"], {}, "--upstream must be an http:// or https:// URL"),
        (["--upstream", f"http://{HOST}:99999"], {}, "--upstream must be an http:// or https:// URL"),
        (["--upstream", f"http://me:secret@{HOST}"], {}, "--upstream takes no password"),
        (["--upstream", f"http://{HOST}?key=secret"], {}, "--upstream takes no password, query"),
        (["--spans", "no/such/folder/spans.jsonl"], {}, "--spans: cannot write to no/such/folder/spans.jsonl"),
        (["--workers", "2"], {"HEADROOM_MIDDLEWARE_MODE": "loud"}, "(HEADROOM_MIDDLEWARE_MODE) must be one of"),
        ([], {"HEADROOM_MIDDLEWARE_PLACMENT": "off"}, "did you mean HEADROOM_MIDDLEWARE_PLACEMENT?"),
        ([], {"OTEL_EXPORTER_OTLP_PROTOCOL": "smoke"}, "OTEL_EXPORTER_OTLP_PROTOCOL must be one of"),
    ],
)
def test_a_mistake_ends_it_at_start_up_with_one_line(upstream, arguments, variables, message, monkeypatch, capsys):
    for name, value in {"OTEL_SERVICE_NAME": "test", **variables}.items():
        monkeypatch.setenv(name, value)
    assert main(["serve", "--upstream", upstream.url, "--port=0", *arguments]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert "secret" not in line


def test_a_port_that_is_taken_ends_it(upstream):
    with socket.create_server((HOST, 0)) as taken:
        command = [PROGRAM, "serve", "--upstream", upstream.url, "--port", str(taken.getsockname()[1])]
        ended = subprocess.run(command, env=isolated_environment(), capture_output=True, text=True, timeout=120)
    assert ended.returncode == 2
    assert "address already in use" in ended.stderr.lower()
