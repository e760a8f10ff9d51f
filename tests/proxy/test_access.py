"""Who may spend the upstream's key."""

import json

import grpc
import httpx
import pytest

from tests.grpc.test_grpc import call, saying
from tests.support import engine
from tests.support.harness import CHAT, request_with
from tests.support.servers import free_port, proxy, serving

LOG = []
GRPC_PORT = free_port()
BODY = json.dumps(request_with({"max_tokens": 9}))


@pytest.fixture(scope="module")
def upstream():
    with serving(engine.build(LOG)) as url:
        yield url


@pytest.fixture(scope="module")
def keyed(upstream):
    with proxy(upstream, "--upstream-key", "theirs", "--client-key", "ours", "--grpc-port", GRPC_PORT) as started:
        yield started


@pytest.fixture(scope="module")
def unkeyed(upstream):
    with proxy(upstream, "--upstream-key", "theirs") as started:
        yield started


@pytest.mark.parametrize("path", [CHAT, CHAT + "/", "/v1/messages", "/v1/responses", "/v1/completions", "/other"])
@pytest.mark.parametrize("headers", [{}, {"authorization": "Bearer theirs"}, {"x-api-key": "our"}])
def test_without_the_client_key_nothing_reaches_the_upstream(keyed, path, headers):
    before = len(LOG)
    reply = httpx.post(keyed.url + path, content=BODY, headers=headers)
    assert reply.status_code == 401
    assert "client key" in reply.json()["error"]["message"]
    assert len(LOG) == before


@pytest.mark.parametrize("sent", [{"authorization": "bearer  ours"}, {"x-api-key": "ours"}, {"api-key": "ours"}])
def test_with_it_the_upstream_gets_only_its_own_key(keyed, sent):
    got = httpx.get(f"{keyed.url}/echo", headers={**sent, "origin": "https://app.example"}).json()["headers"]
    assert got["authorization"] == "Bearer theirs"
    assert "ours" not in json.dumps(got)
    assert "ours" not in keyed.log


def test_a_preflight_needs_no_key_and_is_given_none(keyed):
    asking = {"origin": "https://app.example", "access-control-request-method": "POST"}
    got = httpx.options(f"{keyed.url}/echo", headers=asking).json()["headers"]
    assert "authorization" not in got
    assert httpx.options(f"{keyed.url}/echo").status_code == 401


def test_probes_need_none(keyed):
    pages = [httpx.get(f"{keyed.url}/harmony-sse/{name}") for name in ("health", "ready", "metrics")]
    assert [page.status_code for page in pages] == [200] * 3


def test_grpc_needs_it_too(keyed):
    address = f"127.0.0.1:{GRPC_PORT}"
    assert call(address, saying("Hi"), metadata=[("authorization", "Bearer ours")]).choices[0].message.content == "Hi"
    with pytest.raises(grpc.RpcError) as refusal:
        call(address, saying("Hi"))
    assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://page.example"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1"},
        {"origin": "http://["},
        {"origin": "http://page.example:8080", "host": "page.example:8080"},
        {"sec-fetch-site": "cross-site"},
    ],
)
def test_with_no_client_key_a_page_of_another_origin_is_refused(unkeyed, headers):
    before = len(LOG)
    reply = httpx.post(unkeyed.url + CHAT, content=BODY, headers={"content-type": "text/plain", **headers})
    assert reply.status_code == 403
    assert len(LOG) == before


def test_programs_and_the_proxys_own_pages_are_served(unkeyed):
    for headers in ({}, {"origin": unkeyed.url, "sec-fetch-site": "same-origin"}):
        assert httpx.post(unkeyed.url + CHAT, content=BODY, headers=headers).status_code == 200


def test_with_neither_key_the_engine_decides(upstream):
    with proxy(upstream) as front:
        assert httpx.post(front.url + CHAT, content=BODY, headers={"origin": "https://page.example"}).status_code == 200
