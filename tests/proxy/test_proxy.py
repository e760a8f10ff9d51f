"""`harmony-sse serve`, as a process in front of an upstream on a socket."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import time

import httpx
import pytest

from tests.conformance.check import assemble_stream
from tests.support import engine
from tests.support.servers import answers, free_port, proxy, serving, wait_for

LOG = []


@pytest.fixture(scope="module")
def upstream():
    with serving(engine.build(LOG)) as url:
        yield url


@pytest.fixture(scope="module")
def front(upstream):
    # By name, since aiohttp keeps cookies only for host names.
    with proxy(
        upstream.replace("127.0.0.1", "localhost") + "/v1/", env={"HARMONY_SSE_PORT": "tcp://10.0.0.1:80"}
    ) as process:
        yield process


def chat(front, text, **fields):
    request = {"model": "gpt-oss", "stream": True, "messages": [{"role": "user", "content": text}], **fields}
    return httpx.stream("POST", f"{front.url}/v1/chat/completions", json=request, headers={"authorization": "Bearer k"})


def turn(front, text):
    with chat(front, text) as reply:
        return assemble_stream(reply.read())


def raw(front, request):
    with socket.create_connection(("127.0.0.1", front.port), timeout=10) as connection:
        connection.sendall(request)
        return connection.makefile("rb").read()


def test_the_proxy_repairs_passes_credentials_and_says_what_works(front):
    assert turn(front, "Hi")["content"] == "Hi"
    assert next(entry for entry in reversed(LOG) if isinstance(entry, dict))["authorization"] == "Bearer k"
    assert "tap" in front.log
    assert "resume" in front.log
    assert "Bearer" not in front.log


def test_every_route_passes_without_hop_by_hop_headers(front):
    headers = {"connection": "x-hop", "x-hop": "1", "te": "trailers", "x-kept": "1"}
    reply = httpx.put(f"{front.url}/a%2Fb?q=%20", content=iter([b"x" * 10**6] * 3), headers=headers)
    seen = reply.json()
    assert seen["path"] == "/a%2Fb"
    assert seen["query"] == "q=%20"
    assert seen["size"] == 3 * 10**6
    assert seen["headers"]["x-kept"] == "1"
    assert not {"x-hop", "te", "content-type"} & set(seen["headers"])
    assert "keep-alive" not in reply.headers
    assert [httpx.get(f"{front.url}/{path}").json()["path"] for path in ("health", "metrics")] == [
        "/health",
        "/metrics",
    ]


def test_redirects_and_cookies_are_the_clients_own(front):
    assert httpx.get(f"{front.url}/redirect").status_code == 307
    assert "cookie" not in httpx.get(f"{front.url}/next").json()["headers"]


@pytest.mark.parametrize("target", ["//127.0.0.1:{}/x", "http://127.0.0.1:{}/x", "@127.0.0.1:{}/x", "/../x"])
def test_no_request_reaches_another_server(front, target):
    with socket.create_server(("127.0.0.1", 0)) as other:
        other.setblocking(False)
        port = other.getsockname()[1]
        answer = raw(
            front, f"GET {target.format(port)} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nConnection: close\r\n\r\n".encode()
        )
        if not answer.startswith(b"HTTP/1.1 400"):
            assert json.loads(answer.partition(b"\r\n\r\n")[2])["path"] in (target.format(port), "/x")
        with pytest.raises(BlockingIOError):
            other.accept()


def test_an_offer_to_upgrade_does_not_lose_the_body(front):
    head = b"POST /x HTTP/1.1\r\nHost: a\r\nConnection: Upgrade, close\r\nUpgrade: h2c\r\nContent-Length: 2\r\n\r\n"
    assert b'"size":2' in raw(front, head + b"{}")


def test_an_offer_to_upgrade_in_pieces_on_a_used_connection_does_not_lose_the_body(front):
    offer = b"POST /x HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nupGrade: h2c\r\nContent-Length: 12\r\n\r\n"
    offer += b"Upgrade: a\r\n"
    with socket.create_connection(("127.0.0.1", front.port), timeout=10) as connection:
        for size in (200, 7, 1):
            for at in range(0, len(offer), size):
                connection.sendall(offer[at : at + size])
                time.sleep(0.001)
            reply = http.client.HTTPResponse(connection)
            reply.begin()
            assert json.load(reply)["size"] == 12


def test_what_is_no_http_is_refused_at_once(front):
    assert raw(front, b"\x16\x03\x01\x02\x00\x01").startswith(b"HTTP/1.1 400")  # the start of a TLS handshake


def test_a_head_that_never_ends_is_refused(front):
    with contextlib.suppress(ConnectionError):  # the proxy hangs up on the rest
        assert raw(front, b"GET / HTTP/1.1\r\nA: " + b"a" * (2 << 20)).startswith(b"HTTP/1.1 400")
    assert httpx.get(f"{front.url}/x").is_success


def test_an_upstream_that_dies_gives_its_text_and_then_an_error(front):
    result = turn(front, "die")
    assert result["content"] == "0123456789"
    assert result["finish_reason"] == "error"


def test_a_request_that_could_not_be_sent_again_gets_a_new_connection(front):
    with httpx.Client() as client:
        assert len({client.get(f"{front.url}/x").json()["port"] for _ in range(5)}) == 5


def test_a_client_that_leaves_stops_the_upstream(front):
    LOG.clear()
    with chat(front, "endless") as reply:
        next(reply.iter_bytes())
    assert wait_for(lambda: "stopped" in LOG)


def test_a_slow_client_slows_its_upstream(front):
    LOG.clear()
    with httpx.stream("GET", f"{front.url}/flood") as reply:
        chunks = reply.iter_raw()
        next(chunks)
        time.sleep(1)
        assert LOG.count("sent") < 50


def test_a_dead_upstream_gives_502_and_a_silent_one_504(upstream):
    with proxy(f"http://127.0.0.1:{free_port()}") as front, chat(front, "Hi") as reply:
        assert reply.status_code == 502
        assert json.loads(reply.read())["error"]["code"] == "upstream_unavailable"
    with proxy(upstream, env={"HARMONY_SSE_READ_TIMEOUT": "0.3"}) as front, chat(front, "hang") as reply:
        assert reply.status_code == 504
        assert json.loads(reply.read())["error"]["code"] == "upstream_timeout"


def test_sigterm_drains_what_it_can_and_cuts_the_rest_with_an_error(upstream):
    with proxy(upstream, "--drain-timeout", "3") as front, chat(front, "slow") as short, chat(front, "endless") as long:
        front.child.terminate()
        assert [assemble_stream(reply.read())["finish_reason"] for reply in (short, long)] == ["stop", "error"]
        assert front.child.wait(10) == 0


def test_metrics_add_up_over_workers(upstream):
    with proxy(upstream, "--workers", "2") as front:
        for _ in range(20):
            turn(front, "Hi")
        pages = [httpx.get(f"{front.url}/harmony-sse/metrics").text for _ in range(5)]
    assert all('harmony_sse_repairs_total{repair="leaked_harmony"} 20.0' in page for page in pages)


def test_in_observe_mode_a_cut_stays_a_cut(upstream):
    with (
        proxy(upstream, "--mode", "observe") as front,
        chat(front, "die") as reply,
        pytest.raises(httpx.RemoteProtocolError),
    ):
        reply.read()


def test_workers_that_import_slowly_still_start(upstream, tmp_path):
    slow = "import sys, time\nif '--multiprocessing-fork' in sys.argv:\n    time.sleep(6)\n"
    (tmp_path / "sitecustomize.py").write_text(slow)
    with proxy(upstream, "--workers", "2", env={"PYTHONPATH": str(tmp_path)}) as front:
        assert "died" not in front.log


def test_a_dead_workers_streams_are_not_open(upstream):
    def open_streams():
        page = answers(f"{front.url}/harmony-sse/metrics")
        return page and re.findall(r"(?m)^harmony_sse_open_streams (\d)", page.text)

    with proxy(upstream, "--workers", "2") as front, chat(front, "endless"):
        wait_for(lambda: open_streams() == ["1"])
        for worker in re.findall(r"Started server process \[(\d+)\]", front.log):
            os.kill(int(worker), signal.SIGKILL)
        assert wait_for(lambda: open_streams() == ["0"])
