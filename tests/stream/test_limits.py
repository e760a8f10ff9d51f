"""Just past each limit, an error that names it. Below them, memory that does not grow."""

import asyncio
import gc
import gzip
import json

import pytest

from harmony_sse import HarmonyMiddleware
from harmony_sse.harmony.turn import Turn
from harmony_sse.stream.reply import Reply
from tests.support import inprocess, streams
from tests.support.harness import (
    CALL,
    CHAT,
    FINAL,
    SSE,
    THINK,
    Body,
    call_delta,
    chunk,
    message,
    request_with,
    run,
    stream,
    tools,
)

GZIP = ((b"content-encoding", b"gzip"),)
DEEP = b"[" * 200_000 + b"]" * 200_000


def test_a_request_at_the_limit_passes_and_one_byte_more_gets_413():
    size = len(json.dumps(request_with()))
    assert run(stream("Hi"), max_body_bytes=size).status == 200
    result = run(stream("Hi"), max_body_bytes=size - 1)
    assert result.status == 413
    assert result.upstream.requests == []
    assert "max_body_bytes" in result.error


def test_too_many_choices_get_413():
    result = run(request={"n": 129})
    assert result.status == 413
    assert "max_choices" in result.error


@pytest.mark.parametrize(
    ("script", "limit"),
    [
        (message(content="x" * 1000), {"max_body_bytes": 1000}),
        (Body(gzip.compress(bytes(10**7)), headers=GZIP), {"max_body_bytes": 10**5}),
        (Body([gzip.compress(bytes(10**7))], kind=SSE, headers=GZIP), {"max_event_bytes": 10**5}),
        (stream("a", "b", "c", "x" * 1000), {"max_event_bytes": 1000}),
        ([b"data: ", *[b"12345678"] * 200], {"max_event_bytes": 1000}),
        (stream(CALL, "é" * 51), {"max_arguments_bytes": 100}),
        (stream(call_delta("x" * 101, "tides")), {"max_arguments_bytes": 100}),
        (stream(*[CALL + "{}<|call|>"] * 3), {"max_calls": 2}),
        ([chunk({"content": "x"}, index=0), chunk({"content": "x"}, index=1)], {"max_choices": 1}),
    ],
)
def test_a_limit_on_a_response_is_named(script, limit):
    result = run(script, request={"tools": tools("tides")}, **limit)
    assert next(iter(limit)) in result.error
    assert result.ended is True
    assert len(result.upstream.requests) == 1
    assert result.upstream.running == 0


def test_a_deeply_nested_event_is_refused():
    assert "nesting" in run([b'data: {"choices":%b}\n\n' % DEEP]).error


def test_past_the_hold_limit_text_is_placed_with_no_error():
    assert run(stream(THINK, *"x" * 50), max_held_chars=20, retries=0).brief[:2] == ("Think.\n" + "x" * 50, "")
    fenced = "```\n<|end|>" + "x" * 50
    assert run(stream(FINAL, *fenced), max_held_chars=20).brief[1] == fenced


@pytest.mark.parametrize("form", ["parsed", "raw", "tapped"])
def test_a_finished_request_is_freed_without_the_garbage_collector(form):
    app = HarmonyMiddleware(inprocess.engine(streams.chat("vLLM", form)))

    def alive():
        return sum(isinstance(thing, Reply | Turn) for thing in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = alive()
        asyncio.run(inprocess.call(app, CHAT, json.dumps(request_with()).encode()))
        assert alive() == before
    finally:
        gc.enable()


@pytest.mark.parametrize(("form", "bytes_a_token"), [("parsed", 0.1), ("raw", 0.1), ("tapped", 4.5)])
def test_memory_grows_only_by_the_ids_of_a_tapped_turn(form, bytes_a_token):
    short, long = streams.chat("vLLM", form), streams.chat("vLLM", form, streams.PROSE.times(10))
    sizes = [asyncio.run(inprocess.bytes_per_stream(played, HarmonyMiddleware, count=2)) for played in (short, long)]
    assert sizes[1] - sizes[0] < bytes_a_token * (len(long.ids) - len(short.ids))
