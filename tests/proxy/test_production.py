"""The proxy among other servers: causes in its log, keys, TLS, base paths, headers, and an nginx in front."""

import errno
import json
import resource
import shutil
import subprocess
import sys

import anyio
import httpx
import pytest
from click.testing import CliRunner
from starlette.responses import Response

from harmony_sse.cli.commands import commands
from harmony_sse.proxy import connections
from harmony_sse.proxy.forwarding import BaseUrl
from tests.conformance import check
from tests.support import engine
from tests.support.harness import CHAT, Upstream, request_with, stream
from tests.support.servers import Process, free_port, proxy, serving

JSON_LOG = ("--log-format", "json")
ASKING = request_with({"messages": [{"role": "user", "content": "Hi"}]})


def reports_in(front):
    lines = [json.loads(line) for line in front.log.splitlines()]
    assert all({"time", "level", "message"} <= line.keys() for line in lines)
    return [line for line in lines if "cause" in line]


@pytest.fixture(scope="module")
def front():
    with serving(engine.build([])) as url, proxy(url, env={"HARMONY_SSE_UPSTREAM_KEY": "hush"}) as started:
        yield started


def test_headers_that_a_proxy_adds_and_its_own_key(front):
    sent = {"x-forwarded-for": "10.0.0.7", "via": "1.1 edge", "authorization": "Bearer mine", "cookie": "a" * 60_000}
    got = httpx.get(f"{front.url}/echo", headers=sent).json()["headers"]
    assert got["x-forwarded-for"] == "10.0.0.7, 127.0.0.1"
    assert got["via"] == "1.1 edge, 1.1 harmony-sse"
    assert got["x-forwarded-host"] == f"127.0.0.1:{front.port}"
    assert got["x-forwarded-proto"] == "http"
    assert got["authorization"] == "Bearer hush"
    assert len(got["cookie"]) == 60_000
    assert "hush" not in front.log
    assert "beyond loopback" not in front.log


def test_headers_that_are_too_large_are_named(front):
    reply = httpx.get(f"{front.url}/echo", headers={"cookie": "a" * 200_000})
    assert reply.status_code == 431
    assert reply.json()["error"]["code"] == "headers_too_large"


def test_a_trailing_slash_and_no_buffering(front):
    reply = httpx.post(f"{front.url}{CHAT}/", json=ASKING)
    assert check.assemble_stream(reply.content)["content"] == "Hi"
    assert reply.headers["x-accel-buffering"] == "no"


def test_the_proxy_is_ready_and_its_log_has_times(front):
    assert httpx.get(f"{front.url}/harmony-sse/ready").status_code == 200
    assert all(line[:4].isdigit() for line in front.log.splitlines())


def test_a_closed_port_and_the_limit_on_descriptors():
    serve = f"ulimit -Sn 256; exec {sys.executable} -m harmony_sse serve --port {{port}} --log-level warning"
    command = f"{serve} {' '.join(JSON_LOG)} --upstream http://127.0.0.1:{free_port()}"
    with Process("sh", "-c", command, ready="/harmony-sse/health") as front:
        reply = httpx.post(front.url + CHAT, json=ASKING, headers={"x-request-id": "r1"})
        assert reply.status_code == 502
        assert "refused" in reply.json()["error"]["message"]
        assert httpx.get(f"{front.url}/harmony-sse/ready").status_code == 503
        assert resource.prlimit(front.child.pid, resource.RLIMIT_NOFILE)[0] > 256
        (report,) = reports_in(front)
        assert len(front.log.splitlines()) == 1
    assert report["cause"] == "upstream_refused"
    assert report["model"] == "gpt-oss"
    assert report["request_id"] == "r1"


def test_a_time_out_and_response_headers():
    async def upstream(scope, receive, send):
        asked = (await receive()).get("body", b"")
        await anyio.sleep(5 if b"slow" in asked else 0)
        size = 200_000 if b"huge" in asked else 60_000
        await Response("{}", 400, {"x-padding": "a" * size})(scope, receive, send)

    with serving(upstream) as url, proxy(url, *JSON_LOG, "--read-timeout", "1", "--engine", "generic") as front:
        statuses = [
            httpx.post(front.url + CHAT, json=ASKING | {"user": user}).status_code for user in ("large", "huge", "slow")
        ]
        assert statuses == [400, 502, 504]
        assert [report["cause"] for report in reports_in(front)] == ["headers_too_large", "upstream_timeout"]


def test_running_out_of_descriptors_is_named():
    assert connections.failure_to_connect(OSError(errno.EMFILE, "Too many open files")).cause == "out_of_descriptors"


def test_a_private_authority(tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    with serving(engine.build([]), ssl_keyfile=key, ssl_certfile=certificate) as url:
        with proxy(url.replace("http", "https"), *JSON_LOG) as front:
            assert "--ca-file" in httpx.post(front.url + CHAT, json=ASKING).json()["error"]["message"]
            assert reports_in(front)[0]["cause"] == "upstream_tls"
        with proxy(url.replace("http", "https"), "--ca-file", certificate) as front:
            assert httpx.post(front.url + CHAT, json=ASKING).status_code == 200
        doctor = ["doctor", url.replace("http", "https"), "--model", "gpt-oss"]
        assert "--ca-file" in CliRunner().invoke(commands, doctor).output
        assert "the answer arrives" in CliRunner().invoke(commands, [*doctor, "--ca-file", str(certificate)]).output


@pytest.mark.parametrize(
    ("base", "chat", "other"),
    [
        ("", "/v1/chat/completions", "/health"),
        ("/v1", "/v1/chat/completions", "/health"),
        ("/engine", "/engine/v1/chat/completions", "/engine/health"),
        ("/openai/v1/", "/openai/v1/chat/completions", "/openai/health"),
        ("/v1/openai", "/v1/openai/chat/completions", "/v1/openai/health"),
        ("/v1beta/openai/v1", "/v1beta/openai/v1/chat/completions", "/v1beta/openai/health"),
        ("/api/v3", "/api/v3/chat/completions", "/api/v3/health"),
    ],
)
def test_an_upstream_with_any_base_path(base, chat, other):
    destination = BaseUrl(f"http://127.0.0.1:1{base}")
    scopes = [{"raw_path": path.encode(), "query_string": b""} for path in (CHAT, "/health")]
    assert [destination.url_for(scope).path for scope in scopes] == [chat, other]


NGINX = """daemon off; master_process off; pid {folder}/pid; error_log stderr; events {{}}
http {{
  access_log off; client_body_temp_path {folder}; proxy_temp_path {folder};
  fastcgi_temp_path {folder}; uwsgi_temp_path {folder}; scgi_temp_path {folder};
  proxy_read_timeout 1s; proxy_http_version 1.1;
  server {{ listen 127.0.0.1:{port}; location /bare/ {{ proxy_pass {bare}/; }} location / {{ proxy_pass {front}; }} }}
}}"""


@pytest.mark.skipif(not shutil.which("nginx"), reason="it needs nginx")
def test_a_silent_stream_stays_alive_through_an_nginx_with_a_short_idle_limit(tmp_path):
    packets = stream("Hi", " there")
    silent = [*packets[:2], lambda: anyio.sleep(2), *packets[2:]]
    with serving(Upstream([silent, silent])) as url, proxy(url, "--stall-timeout", "50", "--keepalive", "0.2") as front:
        nginx = Process("nginx", "-p", tmp_path, "-c", tmp_path / "nginx.conf", ready="/harmony-sse/health")
        (tmp_path / "nginx.conf").write_text(NGINX.format(folder=tmp_path, port=nginx.port, bare=url, front=front.url))
        with nginx:
            assert check.assemble_stream(httpx.post(nginx.url + CHAT, json=ASKING).content)["content"] == "Hi there"
            with pytest.raises(httpx.RemoteProtocolError):
                httpx.post(f"{nginx.url}/bare{CHAT}", json=ASKING)
