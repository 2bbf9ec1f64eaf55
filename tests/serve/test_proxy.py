"""What the proxy passes on, what it keeps back, and what it does when either side fails."""

import json
import os
import socket
from contextlib import contextmanager
from unittest.mock import patch
from urllib.parse import quote

import anthropic
import httpx
import httpx2
import openai
import pytest

from headroom_middleware._cli.serve.app import Options, create_app
from tests.serve.upstream import COMPRESSED, Upstream
from tests.support.collector import Trace
from tests.support.deployment import ORDERS, SORTED, claude_request, new_system_prompt
from tests.support.servers import HOST, free_port, isolated_environment, serve_asgi, wait_until


@contextmanager
def proxy_to(upstream_url, timeout=60, **variables):
    """A client of what a worker serves, here in a thread."""
    with patch.dict(os.environ, isolated_environment(**variables), clear=True):
        app = create_app(Options(upstream_url, timeout, None))
    with serve_asgi(app) as url, httpx.Client(base_url=url, trust_env=False, timeout=30) as client:
        client.headers.clear()
        yield client


@pytest.fixture(scope="module")
def http(running_upstream):
    with proxy_to(running_upstream.url) as client:
        yield client


@contextmanager
def raw_request(http, head, body=b""):
    """For what an HTTP library would tidy up or refuse to send."""
    with socket.create_connection((HOST, http.base_url.port), timeout=30) as connection:
        connection.sendall(head.encode("latin-1") + b"\r\n\r\n" + body)
        yield connection


def status_of(http, head, body=b""):
    with raw_request(http, head, body) as connection, connection.makefile("rb") as answer:
        return int(answer.readline().split()[1])


def test_every_method_passes_with_its_body_and_one_connection_carries_them_all(http, upstream):
    methods = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "PROPFIND"]
    for method in methods:
        for body in (b"", b"\xff\x00 bytes"):
            assert http.request(method, "/echo", content=body).content == (b"" if method == "HEAD" else body)
            assert (upstream.seen[-1].method, upstream.seen[-1].body) == (method, body)
            assert upstream.seen[-1].header("transfer-encoding") == []
    assert len({seen.client for seen in upstream.seen}) == 1


def test_path_and_query_keep_their_spelling(http, upstream):
    targets = ["/model/arn%3Aaws%2Fx/invoke", "/m/gemini:go?alt=sse&key=a%2Bb+c&key=&flag", "//two//slashes/", "/a..b"]
    for target in targets:
        assert status_of(http, f"GET {target} HTTP/1.1\r\nhost: proxy") == 200
    assert [seen.target.decode() for seen in upstream.seen] == targets


def test_every_status_passes(http):
    for status in (201, 204, 304, 400, 401, 404, 429, 500, 503, 529):
        reply = http.post(f"/answer/{status}/v1/messages?retry-after=7", json=claude_request("Be brief."))
        assert (reply.status_code, reply.headers["retry-after"]) == (status, "7")
        assert reply.content == (b"" if status in (204, 304) else b"as you asked")


def test_only_the_end_to_end_request_headers_pass(http, upstream):
    trace = Trace()
    kept = [("x-api-key", "k"), ("x-twice", "1"), ("x-twice", "2"), ("x-latin", "caf\xe9"), *trace.headers.items()]
    kept += [("tracestate", "a=1"), ("baggage", "team=a%20b")]
    dropped = [("Connection", "keep-alive, X-This-Hop"), ("X-This-Hop", "1"), ("Keep-Alive", "5"), ("TE", "trailers")]
    dropped += [("Proxy-Authorization", "secret"), ("Upgrade", "h2c"), ("Trailer", "x"), ("Host", "proxy")]
    status_of(http, "GET /echo HTTP/1.1" + "".join(f"\r\n{name}: {value}" for name, value in dropped + kept))
    received = [(name.decode(), value.decode("latin-1")) for name, value in upstream.seen[0].headers]
    assert received == [("host", upstream.url.removeprefix("http://")), *kept]


def test_only_the_end_to_end_response_headers_pass_and_no_cookie_is_kept(http, upstream):
    reply = http.get("/answer/200?set-cookie=a%3D1&set-cookie=b%3D2&connection=x-hop&x-hop=1&keep-alive=5")
    assert reply.headers.get_list("set-cookie") == ["a=1", "b=2"]
    assert {"connection", "x-hop", "keep-alive"}.isdisjoint(reply.headers)
    http.cookies.clear()
    http.get("/echo")
    assert upstream.seen[-1].header("cookie") == []


def test_a_compressed_answer_stays_compressed(http):
    with http.stream("POST", "/compressed/v1/messages", json=claude_request("Be brief.")) as reply:
        assert (reply.headers["content-encoding"], b"".join(reply.iter_raw())) == ("gzip", COMPRESSED)


def test_an_upload_flows_before_it_ends(http, upstream):
    def pieces():
        yield b"first "
        wait_until(lambda: upstream.seen and upstream.seen[0].body)
        yield b"x" * 2**20

    assert http.put("/files", content=pieces()).content == b"first " + b"x" * 2**20


def test_a_length_beside_chunks_does_not_reach_the_upstream(http, upstream):
    head = "POST /echo HTTP/1.1\r\nhost: proxy\r\ncontent-length: 2\r\ntransfer-encoding: chunked"
    if status_of(http, head, b"5\r\nhello\r\n0\r\n\r\n") == 400:  # some of uvicorn's parsers refuse it themselves
        assert upstream.seen == []
    else:
        assert upstream.seen[0].body == b"hello"


def test_an_event_arrives_before_the_next_is_sent(http, upstream):
    with http.stream("POST", "/held/v1/messages", json=claude_request("Be brief.")) as reply:
        lines = reply.iter_lines()
        assert next(lines) == ": first"
        upstream.may_finish.set()
        assert ": last" in lines


def test_the_upstreams_own_path_comes_first_and_names_the_api(upstream):
    with proxy_to(f"{upstream.url}/v1/") as http:
        assert http.post("/messages", json=claude_request(new_system_prompt(), ORDERS[0])).status_code == 200
    sent = upstream.provider.received[-1]
    assert (sent.path, [tool["name"] for tool in sent.json()["tools"]]) == ("/v1/messages", SORTED)


def test_a_refused_edit_is_sent_again_as_the_client_wrote_it():
    bodies = []

    async def strict(scope, receive, send):
        if scope["type"] == "http":
            bodies.append((await receive())["body"])
            await send({"type": "http.response.start", "status": 400 if b"cache_control" in bodies[-1] else 200})
            await send({"type": "http.response.body", "body": b'{"error": {"message": "cache_control: not allowed"}}'})

    body = json.dumps(claude_request(new_system_prompt())).encode()
    with serve_asgi(strict) as url, proxy_to(url) as http:
        assert http.post("/v1/messages", content=body).status_code == 200
    assert [each == body for each in bodies] == [False, True]


def test_nothing_sends_a_request_to_another_server(http, upstream):
    other = Upstream()
    with serve_asgi(other) as url:
        address = url.removeprefix("http://")
        for target in (f"//{address}/x", f"/@{address}/x", f"/\\{address}/x", f"/{url}/x", f"/%2F{address}"):
            assert status_of(http, f"GET {target} HTTP/1.1\r\nhost: proxy") == 200
        headers = f"host: {address}\r\nx-forwarded-host: {address}\r\nforwarded: host={address}"
        assert status_of(http, f"GET /x HTTP/1.1\r\n{headers}") == 200
        assert len(upstream.seen) == 6
        for line in (f"GET {url}/x", f"GET @{address}/x", f"CONNECT {address}", "OPTIONS *"):
            status_of(http, f"{line} HTTP/1.1\r\nhost: {address}")
        redirect = http.get(f"/answer/307?location={quote(url)}")
        assert (redirect.status_code, redirect.headers["location"]) == (307, url)
    assert other.seen == []
    assert {seen.header("host")[0] for seen in upstream.seen} == {upstream.url.removeprefix("http://")}


def test_no_path_climbs_out_of_the_upstreams(upstream):
    with proxy_to(f"{upstream.url}/team") as http:
        for target in (
            "/../admin",
            "/a/../../admin",
            "/%2e%2E/admin",
            "/..%2fadmin",
            "/..\\admin",
            "/..;/admin",
            "/..",
        ):
            assert status_of(http, f"GET {target} HTTP/1.1\r\nhost: proxy") == 400
    assert upstream.seen == []


def test_the_operators_egress_proxy_is_used_unless_the_upstream_is_exempt(upstream):
    egress = Upstream()
    with serve_asgi(egress) as url:
        for exempt in ("", HOST):
            with proxy_to(upstream.url, http_proxy=url, no_proxy=exempt) as http:
                http.get(f"/exempt={exempt}")
    assert [seen.target.rpartition(b"/")[2] for seen in egress.seen] == [b"exempt="]
    assert [seen.target.decode() for seen in upstream.seen] == [f"/exempt={HOST}"]


@pytest.mark.parametrize("path", ["/silent/v1/messages", "/stalled/v1/messages", "/silent/other", "/stalled/other"])
def test_the_upstream_call_stops_when_the_client_leaves(http, upstream, path):
    body = json.dumps(claude_request("Be brief.")).encode()
    with raw_request(http, f"POST {path} HTTP/1.1\r\nhost: proxy\r\ncontent-length: {len(body)}", body) as connection:
        wait_until(lambda: upstream.seen and upstream.seen[0].complete)
        if "stalled" in path:
            connection.recv(1)
        assert not upstream.caller_left.is_set()
    assert upstream.caller_left.wait(30)
    assert http.post("/echo", content=b"next").content == b"next"


def test_half_an_upload_never_passes_for_a_whole_one(http, upstream):
    with raw_request(http, "POST /files HTTP/1.1\r\nhost: proxy\r\ntransfer-encoding: chunked", b"4\r\nhalf\r\n"):
        wait_until(lambda: upstream.seen and upstream.seen[0].body)
    assert upstream.caller_left.wait(30)
    assert not upstream.seen[0].complete


def test_an_upstream_that_is_down_gives_a_502_that_the_sdks_can_read(caplog):
    with proxy_to(f"http://{HOST}:{free_port()}") as http, httpx2.Client(trust_env=False) as sdk_http:
        options = {"base_url": str(http.base_url), "api_key": "sk-secret", "max_retries": 0, "http_client": sdk_http}
        with pytest.raises(anthropic.InternalServerError, match="did not answer: ConnectError") as claude:
            anthropic.Anthropic(**options).messages.create(**claude_request("Be brief."))
        with pytest.raises(openai.InternalServerError, match="did not answer: ConnectError") as gpt:
            openai.OpenAI(**options).models.list(extra_query={"key": "sk-secret"})
    assert claude.value.status_code == gpt.value.status_code == 502
    assert "The upstream did not answer: ConnectError" in caplog.text
    assert "sk-secret" not in caplog.text


def test_a_silent_upstream_gives_a_504_or_a_broken_stream(upstream):
    with proxy_to(upstream.url, timeout=1) as http:
        reply = http.post("/silent/v1/messages", json=claude_request("Be brief."))
        assert (reply.status_code, reply.json()["error"]["type"]) == (504, "timeout_error")
        assert upstream.caller_left.wait(30)
        with pytest.raises(httpx.RemoteProtocolError, match="incomplete"):
            http.get("/stalled")


def test_a_stream_that_breaks_does_not_look_finished(http):
    with pytest.raises(httpx.RemoteProtocolError, match="incomplete"):
        http.post("/broken/v1/messages", json=claude_request("Be brief."))
