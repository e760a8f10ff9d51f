"""Engine detection, the optional library, and prompts."""

import json
import sys
from datetime import date
from pathlib import Path
from types import SimpleNamespace

import anyio
import pytest

from harmony_sse import HarmonyMiddleware
from harmony_sse.apis.chat.request import ChatRequest
from harmony_sse.engines import VLLM as VLLM_ENGINE
from harmony_sse.request.prompt import render_prompt
from tests.support import corpus, histories
from tests.support.harness import Body, Upstream, post, request_with, run, stream

VLLM = Body({"data": [{"id": "house", "root": "openai/gpt-oss-20b", "owned_by": "vllm"}]})
# From vLLM 0.27.1. A prompt names the day on which it is made.
RECORDED_ON = date(2026, 12, 25)
PROMPTS = json.loads(Path(__file__).parents[1].joinpath("data/vllm-prompts.json").read_text())


def ask_in_turn(*listings, count=None, backend="asyncio"):
    """Whether each request was tapped, and the credentials of each look-up."""
    listings, keys, upstream = list(listings), [], Upstream([stream("Hi")] * 9)

    async def app(scope, receive, send):
        if scope["method"] != "GET":
            return await upstream(scope, receive, send)
        keys.append(dict(scope["headers"])[b"authorization"])
        return await upstream.play(listings.pop(0), send)

    async def main():
        middleware = HarmonyMiddleware(app)
        for number in range(count or len(listings)):
            result = await post(
                middleware, request_with({"model": "house"}), headers=[(b"authorization", b"%d" % number)]
            )
            assert result.brief[1] == "Hi"

    anyio.run(main, backend=backend)
    return ["return_token_ids" in request for request in upstream.requests], keys


def test_an_alias_is_learnt_once_with_the_clients_credentials(backend):
    assert ask_in_turn(VLLM, count=3, backend=backend) == ([True] * 3, [b"0"])


@pytest.mark.parametrize("failure", [Body({}, 401), Body({}, 403), Body({"data": []}), Body({}, 503), RuntimeError()])
def test_a_failed_look_up_fails_nothing_and_is_not_remembered(failure):
    assert ask_in_turn(failure, VLLM) == ([False, True], [b"0", b"1"])


def test_wrong_keys_do_not_cost_a_right_one_its_tap():
    upstream = Upstream([stream("Hi")] * 30, "vllm")

    async def app(scope, receive, send):
        if (b"authorization", b"right") in scope["headers"]:
            return await upstream(scope, receive, send)
        await anyio.sleep(0.3 * (scope["method"] == "GET"))
        return await upstream.play(Body({}, 401), send)

    async def main():
        middleware = HarmonyMiddleware(app)
        async with anyio.create_task_group() as tasks:
            for key in [b"wrong"] * 20 + [b"right"]:
                tasks.start_soon(post, middleware, request_with(), "/v1/chat/completions", [(b"authorization", key)])

    anyio.run(main)
    assert [request.get("return_token_ids") for request in upstream.requests] == [True]


def test_only_the_first_request_waits_for_a_look_up_that_hangs(monkeypatch):
    monkeypatch.setattr("harmony_sse.asgi.request.MAX_WAIT", 0.3)
    assert ask_in_turn(Body([anyio.sleep_forever]), count=3) == ([False] * 3, [b"0"])


def test_the_answer_is_refreshed_in_the_background(monkeypatch):
    monkeypatch.setattr("harmony_sse.upstream.discovery._REFRESH_SECONDS", 0)
    assert ask_in_turn(VLLM, Body({"data": [{"id": "house"}]}), Body({}, 503))[0] == [True, True, False]


def test_a_named_engine_needs_no_listing():
    assert run(stream("Hi"), engine="vllm").upstream.requests[0]["return_token_ids"]
    assert "return_token_ids" not in run(stream("Hi"), owner="vllm", engine="generic").upstream.requests[0]


@pytest.mark.parametrize("cure", ["extra `harmony`", "TIKTOKEN_ENCODINGS_BASE"])
def test_without_the_library_there_is_one_warning_and_a_retry(monkeypatch, tmp_path, caplog, cure):
    if "extra" in cure:
        monkeypatch.setitem(sys.modules, "openai_harmony", None)
    else:
        monkeypatch.setenv("TIKTOKEN_ENCODINGS_BASE", str(tmp_path))
    app = HarmonyMiddleware(Upstream([stream({"reasoning": "a"}), stream("Hi")] * 2, "vllm"))
    assert [anyio.run(post, app, request_with()).brief[1] for _ in range(2)] == ["Hi", "Hi"]
    assert caplog.text.count(cure) == 1


@pytest.mark.parametrize("name", histories.REQUESTS)
def test_prompts_equal_the_ids_that_vllm_reported(monkeypatch, name):
    clock = SimpleNamespace(date=SimpleNamespace(today=lambda: RECORDED_ON))
    monkeypatch.setattr("harmony_sse.request.prompt.datetime", clock)
    assert (
        render_prompt(ChatRequest().read(histories.REQUESTS[name]), VLLM_ENGINE, corpus.library(), 4096)
        == PROMPTS[name]
    )


def test_the_look_up_is_not_compressed_and_hears_a_disconnect_when_it_is_done():
    heard = []

    async def app(scope, receive, send):
        await Upstream([stream("Hi")], "vllm")(scope, receive, send)
        if scope["method"] == "GET":
            heard.extend([dict(scope["headers"]).get(b"accept-encoding"), await receive(), await receive()])

    anyio.run(lambda: post(HarmonyMiddleware(app), request_with(), headers=[(b"accept-encoding", b"gzip")]))
    assert heard[0] in (None, b"identity")
    assert [message["type"] for message in heard[1:]] == ["http.request", "http.disconnect"]
