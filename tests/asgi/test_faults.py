"""Faults at every point. Each must end in the right answer or a clear error, and leave nothing running."""

import asyncio
import gzip

import anyio
import pytest

from harmony_sse import HarmonyMiddleware
from tests.support.harness import (
    CALL,
    DONE,
    FINAL,
    HEADER_ERROR,
    SSE,
    THINK,
    Body,
    HarmonyError,
    Upstream,
    chunk,
    error_event,
    post,
    request_with,
    run,
    stream,
    tools,
)  # fmt: skip
from tests.support.tapped import FAIL, completion, tapped

REQUEST = {"tools": tools("tides")}
TURNS = {
    "answer": (stream(THINK, FINAL, "It ", "is."), "It is.", []),
    "call": (stream(THINK, CALL, '{"a":', "1}"), "", [("tides", '{"a":1}')]),
}
DEATHS = {
    "harmony error": [HarmonyError(HEADER_ERROR)],
    "crash": [OSError("boom")],
    "error event": [error_event("boom"), DONE],
    "silence": [],
    "half an event": [b'data: {"id":"chatc'],
}


# What comes of a death after 0, 1, 2 … events. The fourth is the first of the answer or the arguments, the fifth their
# last, the sixth has the finish reason, and the seventh is [DONE].
RETRIED, WHOLE, ERROR = "retried", "whole", "error"
OUTCOMES = {
    ("answer", "harmony error"): [RETRIED] * 4 + [ERROR] * 3 + [WHOLE],
    ("answer", "silence"): [RETRIED] * 4 + [ERROR] * 2 + [WHOLE] * 2,
    ("answer", "half an event"): [RETRIED] * 4 + [ERROR] * 2 + [WHOLE] * 2,
    ("call", "harmony error"): [RETRIED] * 7 + [WHOLE],
    ("call", "silence"): [RETRIED] * 3 + [ERROR] * 3 + [WHOLE] * 2,
    ("call", "half an event"): [RETRIED] * 3 + [ERROR] * 3 + [WHOLE] * 2,
}
NEVER_RETRIED = [ERROR] * 7 + [WHOLE]  # the engine's own failure is no fault of the model's


@pytest.mark.parametrize("death", DEATHS)
@pytest.mark.parametrize("turn", TURNS)
def test_the_upstream_dies_at_each_event(turn, death, backend):
    packets, answer, calls = TURNS[turn]
    for at, outcome in enumerate(OUTCOMES.get((turn, death), NEVER_RETRIED)):
        result = run(packets[:at] + DEATHS[death], packets, request=REQUEST, backend=backend)
        if outcome == ERROR:
            said = answer if at > 4 else answer[: 3 * (at == 4)]
            expected = (said, calls if at > 4 else [], "error")
        else:
            expected = (answer, calls, "tool_calls" if calls else "stop")
        assert result.brief[1:] == expected, at
        assert len(result.upstream.requests) == (2 if outcome == RETRIED else 1), at
        assert result.upstream.running == 0


@pytest.mark.parametrize("death", DEATHS)
def test_the_upstream_dies_at_each_event_of_a_resume(death):
    rest = completion('<|channel|>commentary to=functions.tides<|message|>{"a":1}<|call|>')({"prompt": []})
    call_is_whole = len(rest) - 3  # a finish reason, the usage and [DONE] are left
    turn_is_whole = len(rest) if death in ("crash", "error event") else call_is_whole
    for at in range(len(rest) + 1):
        result = run(tapped(THINK, FAIL), rest[:at] + DEATHS[death], request=REQUEST, owner="vllm")
        assert result.upstream.paths[:2] == ["chat/completions", "completions"]
        assert result.brief[2] == ([("tides", '{"a":1}')] if at >= call_is_whole else []), at
        assert result.brief[3] == ("tool_calls" if at >= turn_is_whole else "error"), at
        assert result.upstream.running == 0


@pytest.mark.parametrize("intruder", [b"\x00\xff garbage\n\n", b"data: [1]\n\n", chunk({}, "stop"), b": ping\n\n"])
@pytest.mark.parametrize("turn", TURNS)
def test_garbage_or_a_second_ending_at_each_event(turn, intruder):
    packets, answer, calls = TURNS[turn]
    for at in range(len(packets) + 1):
        result = run([*packets[:at], intruder, *packets[at:]], request=REQUEST)
        if b"finish_reason" not in intruder:
            assert (intruder in result.body) == (at < len(packets))
            result.packets = [result.body.replace(intruder, b"")]
        assert result.brief[1:3] == (answer, calls)


@pytest.mark.parametrize(
    "script",
    [
        Body(b"<html>", kind=SSE),
        Body(b"not gzip", kind=SSE, headers=((b"content-encoding", b"gzip"),)),
        Body([gzip.compress(b"".join(TURNS["answer"][0]))[:40]], kind=SSE, headers=((b"content-encoding", b"gzip"),)),
        Body([b'{"choices":', RuntimeError()]),
    ],
)
def test_a_response_that_is_not_what_it_says_is_an_error(script):
    assert run(script).brief[3] == "error"


@pytest.mark.parametrize("last", [[DONE], [error_event(HEADER_ERROR)]])
def test_an_upstream_that_stalls_after_its_last_word_is_let_go(monkeypatch, last, backend):
    monkeypatch.setattr("harmony_sse.asgi.attempt._ENDING_GRACE", 0.01)
    result = run([*stream({"reasoning": "a"}, finish=None), *last, anyio.sleep_forever], stream("Hi"), backend=backend)
    assert result.brief[1] == "Hi"
    assert result.upstream.running == 0


@pytest.mark.parametrize("stalls", [True, False])
def test_the_client_leaves_at_each_event(monkeypatch, stalls, backend):
    monkeypatch.setattr("harmony_sse.asgi.attempt._DISCONNECT_GRACE", 0.01)
    for at in range(1, 7):
        thinking = stream(*[{"reasoning": "So"}] * (at - 1 if stalls else 500), finish=None)
        ending = [anyio.sleep_forever] if stalls else [HarmonyError("x")]
        result = run(thinking + ending, stream("Hi"), leave_after=at, backend=backend)
        assert len(result.upstream.requests) == 1
        assert result.upstream.running == 0
        assert result.raised is None
        assert result.upstream.sent.count(b"data:") < at + 10


@pytest.mark.parametrize("script", [stream("Hi"), stream(FINAL, "Hi<|return|>", "junk " * 99)])
def test_a_slow_client_gets_its_ending_although_the_upstream_is_stopped(monkeypatch, script, backend):
    for grace in ("_ENDING_GRACE", "_DISCONNECT_GRACE"):
        monkeypatch.setattr(f"harmony_sse.asgi.attempt.{grace}", 0.001)

    async def app(scope, receive, send):
        async def slowly(message):
            await anyio.sleep(0.02)
            await send(message)

        await HarmonyMiddleware(Upstream([script]))(scope, receive, slowly)

    assert anyio.run(post, app, request_with(), backend=backend).brief == ("", "Hi", [], "stop")


def test_the_client_leaves_during_a_resume():
    result = run(tapped(THINK, FAIL), completion(FINAL[18:] + "word " * 500), owner="vllm", leave_after=6)
    assert result.upstream.running == 0
    assert result.upstream.sent.count(b"word") < 20


def test_no_task_outlives_a_request_and_background_work_is_not_cancelled():
    finished = []

    async def app(scope, receive, send):
        await Upstream([stream("Hi")])(scope, receive, send)
        await receive()
        await asyncio.sleep(0.01)
        finished.append(True)

    async def main():
        await post(HarmonyMiddleware(app, engine="generic"), request_with())
        return asyncio.all_tasks()

    assert len(asyncio.run(main())) == 1
    assert finished == [True]


@pytest.mark.parametrize(
    "place",
    [
        "harmony.grammar.router.Router.text",
        "apis.chat.stream_sink.StreamSink.finish",
        "stream.template.Template.splice",
        "request.plan.Plan.first",
    ],
)
def test_a_bug_of_our_own_is_an_error_and_logs_no_text(monkeypatch, caplog, place):
    def broken(*_, **__):
        raise ZeroDivisionError("It is.".upper())

    monkeypatch.setattr(f"harmony_sse.{place}", broken)
    result = run(stream(THINK, FINAL, *["It is."] * 5))
    assert result.brief[3] == "error"
    assert "ZeroDivisionError" in caplog.text
    assert "IT IS" not in caplog.text


def test_the_app_hears_a_disconnect_when_the_client_leaves():
    heard = []

    async def app(scope, receive, send):
        async def listen():
            heard.append(await receive())

        await Upstream([[*stream("Hi", finish=None), listen]])(scope, receive, send)

    anyio.run(lambda: post(HarmonyMiddleware(app, engine="generic"), request_with(), leave_after=2))
    assert heard == [{"type": "http.disconnect"}]


@pytest.mark.parametrize("model", ["gpt-oss", "llama"])
def test_cancelling_a_request_cancels_the_app_before_it_returns(model, backend):
    upstream = Upstream([[*stream("Hi", finish=None), anyio.sleep_forever]])

    async def main():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(post, HarmonyMiddleware(upstream, engine="generic"), request_with({"model": model}))
            while b"Hi" not in upstream.sent:
                await anyio.sleep(0.001)
            tasks.cancel_scope.cancel()
        return upstream.running

    assert anyio.run(main, backend=backend) == 0
