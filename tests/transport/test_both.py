"""What both transports promise, on both libraries, over real sockets."""

import gc
import ssl
import subprocess
import time
from contextlib import closing, contextmanager
from functools import partial

import anthropic
import anyio.from_thread
import httpx
import httpx2
import ollama
import openai
import pytest

from harmony_sse import AsyncHarmonyTransport, HarmonyTransport
from tests.conformance import check
from tests.support.harness import CHAT, FINAL, THINK
from tests.support.servers import free_port, serving, wait_for
from tests.transport.engine import MEGABYTES, WORDS, Engine, asking


class Driver:
    """A sync or an async client, behind one sync face."""

    def __init__(self, library, portal, inner=None, **settings):
        self.library, self._portal = library, portal
        if inner is not None:
            inner = (library.AsyncHTTPTransport if portal else library.HTTPTransport)(**inner)
        transport = (AsyncHarmonyTransport if portal else HarmonyTransport)(inner, **settings)
        self._client = (library.AsyncClient if portal else library.Client)(transport=transport)

    def open(self, url, method="POST", stream=True, **options):
        send = partial(self._client.send, self._client.build_request(method, url, **options), stream=stream)
        return self._portal.call(send) if self._portal else send()

    def post(self, url, request, **options):
        return self.open(url, stream=False, json=request, **options)

    def reader(self, response):
        """A function that gives the next piece, and None at the end."""
        if not self._portal:
            return partial(next, response.iter_bytes(), None)
        return partial(self._portal.call, anext, response.aiter_bytes(), None)

    def close(self, what=None):
        what = what or self._client
        return self._portal.call(what.aclose) if self._portal else what.close()


@pytest.fixture(scope="module", params=["sync", "asyncio", "trio"])
def portal(request):
    if request.param == "sync":
        yield None
        return
    with anyio.from_thread.start_blocking_portal(request.param) as started:
        yield started


@pytest.fixture
def client_with(library, portal):
    @contextmanager
    def make(inner=None, **settings):
        with closing(Driver(library, portal, inner, **settings)) as driver:
            yield driver

    return make


@pytest.fixture
def client(client_with):
    with client_with({"verify": False}) as made:  # it spares the time to load the system's certificates
        yield made


def read_until(read, text):
    got = b""
    while text not in got:
        got += read()
    return got


def test_turns_are_repaired_and_retried_also_through_a_pool_of_one(engine, client_with, library):
    with client_with({"verify": False, "limits": library.Limits(max_connections=1)}) as client:
        retried = check.assemble_stream(client.post(engine.chat, asking("fail once")).content)
        whole = check.assemble_json(client.post(engine.chat, asking("Hi.", stream=False)).content)
    assert (retried["reasoning"], retried["content"]) == ("First.\nThink.", "fail once")
    assert (whole["reasoning"], whole["content"]) == ("Think.", "Hi.")


@pytest.mark.parametrize("said", ["endless", "silent"])
def test_text_comes_before_the_end_and_closing_stops_the_engine(engine, client, said):
    response = client.open(engine.chat, json=asking(said))
    read = client.reader(response)
    read_until(read, said.encode())
    assert engine.running
    client.close(response)
    engine.wait_until_stopped()


def test_dropping_a_stream_unread_stops_the_engine(engine, client):
    client.open(engine.chat, json=asking("silent"))
    client.open(engine.url, "GET", stream=False)  # the portal keeps its latest result
    gc.collect()
    engine.wait_until_stopped()


def test_a_client_that_does_not_read_holds_the_engine_up(engine, client):
    response = client.open(engine.chat, json=asking("flood"))
    time.sleep(0.15)
    assert len(engine.sent) < MEGABYTES / 8
    client.close(response)


@pytest.mark.parametrize("fields", [asking("hang"), asking("silent"), asking("endless", stream=False, stop=["never"])])
def test_a_time_out_is_the_librarys_own_and_is_not_followed_by_another_try(engine, client, fields):
    with pytest.raises(client.library.ReadTimeout):
        client.post(engine.chat, fields, timeout=client.library.Timeout(5, read=0.15))
    engine.wait_until_stopped()
    assert len(engine.asked) == 1


def test_so_is_a_connection_that_fails_or_is_cut(engine, client):
    with pytest.raises(client.library.ConnectError):
        client.post(f"http://127.0.0.1:{free_port()}{CHAT}", asking("Hi."))
    read = client.reader(client.open(engine.chat, json=asking("die")))
    read_until(read, b'"die"')
    with pytest.raises(client.library.RemoteProtocolError):
        read()


def test_a_stall_is_recovered_and_a_slow_client_is_none(engine, client_with):
    with client_with({"verify": False}, stall_timeout=0.1) as client:
        assert b'"stall once"' in client.post(engine.chat, asking("stall once")).content
        read = client.reader(client.open(engine.chat, json=asking("Hi.")))
        body = read()
        time.sleep(0.2)
        assert check.assemble_stream(body + b"".join(iter(read, None)))["content"] == "Hi."
    assert len(engine.asked) == 3


def test_other_traffic_passes_untouched(engine, client):
    other = client.post(f"{engine.url}/v1/embeddings?a=%2F", {"input": THINK}, headers={"X-Mine": "1"})
    assert (other.status_code, THINK in other.json()["got"]) == (202, True)
    assert [(seen.url.query, seen.headers["x-mine"]) for seen in engine.seen] == [("a=%2F", "1")]
    signed = client.post(engine.chat, asking("Hi."), headers={"authorization": "AWS4-HMAC-SHA256 Signature=1"})
    assert FINAL.encode() in signed.content


def test_each_origin_is_known_for_itself_and_gets_only_its_own_key(engine, client_with):
    reports = []
    with (
        serving(other := Engine("organization_owner")) as url,
        client_with({"verify": False}, on_repair=reports.append) as client,
    ):
        for chat, key in [(engine.chat, "one"), (url + CHAT, "two")] * 2:
            client.post(chat, asking("Hi."), headers={"authorization": key})
    assert [report.engine for report in reports] == ["hosted", "lmstudio"] * 2
    assert [seen.headers["authorization"] for seen in (*engine.seen, *other.seen)] == ["one"] * 3 + ["two"] * 3


@pytest.fixture(scope="module")
def over_tls(tmp_path_factory):
    """The engine's URL, and its certificate."""
    key, certificate = (tmp_path_factory.mktemp("tls") / name for name in ("key", "certificate"))
    flags = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=e -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(["openssl", *flags.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    with serving(Engine(), ssl_keyfile=key, ssl_certfile=certificate) as url:
        yield url.replace("http", "https") + CHAT, certificate


def test_tls_is_the_inner_transports(over_tls, client_with, library):
    url, certificate = over_tls
    with client_with({"verify": ssl.create_default_context(cafile=certificate)}) as client:
        assert check.assemble_stream(client.post(url, asking("Hi.")).content)["content"] == "Hi."
    with client_with() as client, pytest.raises(library.ConnectError):
        client.post(url, asking("Hi."))


def test_the_environments_proxy_is_used(engine, client_with, monkeypatch):
    """The engine stands in for the proxy, and nothing listens at the address itself."""
    for name in ("no_proxy", "NO_PROXY", "HTTP_PROXY", "https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", engine.url)
    with client_with() as client:
        reply = client.post(f"http://127.0.0.1:{free_port()}{CHAT}", asking("Hi."))
    assert check.assemble_stream(reply.content)["content"] == "Hi."


@pytest.mark.parametrize("said", ["hang", "silent"])
def test_cancelling_stops_the_engine(engine, library, backend, said):
    async def main():
        async with library.AsyncClient(
            transport=AsyncHarmonyTransport(library.AsyncHTTPTransport(verify=False))
        ) as client:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(partial(client.post, engine.chat, json=asking(said)))
                await anyio.to_thread.run_sync(wait_for, lambda: engine.asked)
                tasks.cancel_scope.cancel()
            await anyio.to_thread.run_sync(engine.wait_until_stopped)

    anyio.run(main, backend=backend)


def test_the_sdks_get_every_api_and_raise_their_own_errors(engine, library):
    http_client = library.Client(transport=HarmonyTransport())
    with openai.OpenAI(base_url=f"{engine.url}/v1", api_key="none", max_retries=0, http_client=http_client) as sdk:
        assert sdk.chat.completions.create(**asking("Hi.", stream=False)).choices[0].message.content == "Hi."
        assert sdk.responses.create(model="gpt-oss", input="Hi.", store=False).output_text == "Hi."
        with pytest.raises(openai.APITimeoutError):
            sdk.chat.completions.create(**asking("hang"), timeout=0.15)
        with pytest.raises(openai.APIConnectionError):
            sdk.with_options(base_url=f"http://127.0.0.1:{free_port()}/v1").chat.completions.create(**asking("Hi."))


def test_anthropics_and_ollamas_libraries_talk_straight_to_an_engine(engine):
    http_client = anthropic.DefaultHttpxClient(transport=HarmonyTransport())
    with anthropic.Anthropic(base_url=engine.url, api_key="none", http_client=http_client) as sdk:
        thinking, text = sdk.messages.create(**asking("Hi.", stream=False), max_tokens=99).content
    assert (thinking.thinking, text.text) == ("Think.", "Hi.")
    parts = ollama.Client(engine.url, transport=HarmonyTransport()).chat(**asking("Hi."))
    assert "".join(part.message.content for part in parts) == "Hi."


def test_one_transport_serves_both_libraries(engine):
    transport = HarmonyTransport()
    for library in (httpx, httpx2):
        with library.Client(transport=transport) as client:
            assert b'"Hi."' in client.post(engine.chat, json=asking("Hi.")).content


def test_a_redirect_of_the_chat_route_leads_the_client_to_its_own(engine):
    http_client = anthropic.DefaultHttpxClient(transport=HarmonyTransport())
    with anthropic.Anthropic(base_url=f"{engine.url}/old", api_key="a", max_retries=0, http_client=http_client) as sdk:
        assert sdk.messages.create(**asking("Hi.", stream=False), max_tokens=99).content[1].text == "Hi."
        with pytest.raises(anthropic.APIStatusError, match="redirects"):
            sdk.with_options(base_url=f"{engine.url}/lost").messages.create(**asking("Hi."), max_tokens=99)


def test_an_inner_transport_may_read_the_request_and_the_response(engine, library):
    logged = []

    class Logging(library.HTTPTransport):
        def handle_request(self, request):
            response = super().handle_request(request)
            logged.append(request.content + response.read())
            return response

    with library.Client(transport=HarmonyTransport(Logging(verify=False))) as client:
        assert check.assemble_stream(client.post(engine.chat, json=asking("Hi.")).content)["content"] == "Hi."
    assert b'"messages"' in logged[-1]


def test_credentials_in_the_url_do_not_replace_the_clients(engine):
    with httpx.Client(transport=HarmonyTransport(), auth=("real", "key")) as client:
        client.get(engine.url.replace("//", "//a:b@"))
    assert engine.seen[0].headers["authorization"] == "Basic cmVhbDprZXk="


def test_an_ending_does_not_wait_for_an_upstream_that_lingers(engine, client, monkeypatch):
    monkeypatch.setattr("harmony_sse.asgi.attempt._ENDING_GRACE", 60)
    response = client.open(engine.chat, json=asking("linger"))
    read = client.reader(response)
    read_until(read, b"[DONE]")
    assert engine.running
    client.close(response)
    engine.wait_until_stopped()


def test_closing_an_async_client_ends_its_requests_and_starts_none(engine, backend):
    async def ask(client):
        with pytest.raises(httpx.ReadError):
            await client.post(engine.chat, json=asking("endless"))

    async def main():
        client = httpx.AsyncClient(transport=AsyncHarmonyTransport(httpx.AsyncHTTPTransport(verify=False)))
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(ask, client)
            await anyio.wait_all_tasks_blocked()
            await client.aclose()
        await anyio.sleep(0.1)

    anyio.run(main, backend=backend)
    wait_for(lambda: not engine.running, 5)


def test_trio_can_exit_with_a_stream_open(engine):
    async def main():
        client = httpx.AsyncClient(transport=AsyncHarmonyTransport(httpx.AsyncHTTPTransport(verify=False)))
        return await client.send(client.build_request("POST", engine.chat, json=asking("endless")), stream=True)

    assert anyio.run(main, backend="trio").status_code == 200
    engine.wait_until_stopped()


@pytest.mark.parametrize("model", ["gpt-oss", "llama"])
@pytest.mark.parametrize("settings", [{}, {"stall_timeout": 9}, {"mode": "observe"}], ids=str)
def test_a_long_answer_comes_whole_and_in_order(engine, client_with, model, settings):
    with client_with({"verify": False}, **settings) as client:
        reply = client.post(engine.chat, asking("words", model=model))
    assert check.assemble_stream(reply.content)["content"].endswith("words" + "".join(WORDS))
