"""Mounted over other people's code, what a guardrail takes out of a well-formed turn stays out."""

import functools

import anyio
import pytest
from fastapi import FastAPI
from prometheus_client import REGISTRY
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route

from harmony_sse import HarmonyMiddleware
from tests.support.harness import (
    CALL,
    CHAT,
    FINAL,
    Result,
    Upstream,
    call_delta,
    message,
    post,
    request_with,
    stream,
    tokens,
    tools,
)
from tests.support.tapped import FAIL, PROMPT, completion, in_step, said

ANALYSIS = "<|channel|>analysis<|message|>"
THOUGHT = [ANALYSIS, *said("reasoning", "Think", "."), "<|end|>"]
HI = [FINAL, *said("content", "Hi"), "<|return|>"]
ARGUMENTS = '{"key":"hunter2"}'
BLANKED = [*THOUGHT, FINAL, ({"content": ""}, "It is"), ({"content": ""}, " hunter2"), "<|return|>"]
LIFT = "say so with engine=vllm"

# What the ids spell beside each delta that the guardrail let through, and what the client then has.
DECISIONS = {
    "answer blanked": (BLANKED, ("Think.", "", [])),
    "end of the answer removed": (
        [*THOUGHT, FINAL, *said("content", "It is"), " hunter2", "<|return|>"],
        ("Think.", "It is", []),
    ),
    "answer replaced": ([*THOUGHT, FINAL, "hunter2", ({"content": "No."}, "<|return|>")], ("Think.", "No.", [])),
    "a line removed": (
        [*THOUGHT, FINAL, *said("content", "a\n"), "hunter2\n", *said("content", "b"), "<|return|>"],
        ("Think.", "a\nb", []),
    ),
    "reasoning stripped": ([ANALYSIS, "It is", " hunter2", "<|end|>", *HI], ("", "Hi", [])),
    "long reasoning stripped": ([ANALYSIS, *[" hunter2"] * 2000, "<|end|>", *HI], ("", "Hi", [])),
    "call removed": ([*THOUGHT, CALL, ARGUMENTS, "<|call|>"], ("Think.", "", [])),
    "second call removed": (
        [*THOUGHT, (call_delta("", "tides"), CALL), (call_delta("{}"), "{}"), "<|end|>", CALL, ARGUMENTS, "<|call|>"],
        ("Think.", "", [("tides", "{}")]),
    ),
    "arguments emptied": (
        [*THOUGHT, (call_delta("", "tides"), CALL), ARGUMENTS, (call_delta("{}"), "<|call|>")],
        ("Think.", "", [("tides", "{}")]),
    ),
}


def ask(*scripts, host=lambda upstream: upstream, streams=True, **settings):
    result = Result(upstream=Upstream(list(scripts), "vllm"))
    app = HarmonyMiddleware(host(result.upstream), **settings)
    request = request_with({"tools": tools("tides"), "stream": streams})
    return anyio.run(post, app, request, CHAT, (), None, result)


def unstreamed(steps):
    """The same turn as one message."""
    steps = [({}, step) if isinstance(step, str) else step for step in steps]
    turn = ask_directly(stream(*(delta for delta, _ in steps))).turn
    calls = [{"id": "c", "type": "function", "function": call} for call in turn["tool_calls"]]
    whole = message(reasoning=turn["reasoning"], content=turn["content"], tool_calls=calls)
    whole.content["prompt_token_ids"] = PROMPT
    whole.content["choices"][0]["token_ids"] = tokens("".join(wrote for _, wrote in steps))
    return whole


def ask_directly(script):
    return ask(script, models="another")


def withheld():
    return REGISTRY.get_sample_value("harmony_sse_unprotected_total", {"reason": "withheld"}) or 0


@pytest.mark.parametrize("streams", [True, False])
@pytest.mark.parametrize("decision", DECISIONS)
def test_a_guardrails_decision_stands_and_is_counted(decision, streams):
    steps, turn = DECISIONS[decision]
    before = withheld()
    result = ask(in_step(*steps) if streams else unstreamed(steps), streams=streams)
    assert result.brief == (*turn, "tool_calls" if turn[2] else "stop")
    assert b"hunter2" not in result.body
    assert len(result.upstream.requests) == 1
    assert withheld() - before == 1


def test_an_answer_whose_chunks_were_dropped_with_their_ids_stays_dropped():
    result = ask(in_step(*THOUGHT, FINAL))
    assert result.brief == ("Think.", "", [], "stop")
    assert len(result.upstream.requests) == 1


def test_a_turn_that_it_has_changed_is_retried_and_never_resumed():
    script = in_step(ANALYSIS, "hunter2", "<|end|>")[:-2]
    result = ask([*script, *FAIL], in_step(*THOUGHT, *HI))
    assert result.brief[1] == "Hi"
    assert result.upstream.paths == ["chat/completions"] * 2
    assert b"hunter2" not in result.body


def test_what_it_takes_from_a_resume_stays_out_too():
    masked = completion("<|channel|>final<|message|>It is hunter2<|return|>")

    def guarded(request):
        return [packet.replace(b'"text":" hunter"', b'"text":" ***"') for packet in masked(request)]

    result = ask([*in_step(*THOUGHT)[:-2], *FAIL], guarded)
    assert result.brief[1] == "It is ***2"
    assert result.upstream.paths[1] == "completions"


def test_the_log_says_once_how_to_lift_this(caplog):
    app = HarmonyMiddleware(Upstream([in_step(*BLANKED)] * 2, "vllm"))
    for _ in range(2):
        anyio.run(post, app, request_with())
    assert caplog.text.count(LIFT) == 1


def test_naming_the_engine_lifts_it(caplog):
    assert ask(in_step(*BLANKED), engine="vllm").brief[1] == "It is hunter2"
    assert LIFT not in caplog.text


@pytest.mark.parametrize(
    "header", ["<|channel|>final<|message|>", "<|start|>assistant<|channel|>final ", "<|start|>final<|message|>"]
)
def test_after_a_malformed_header_what_is_missing_was_lost_and_is_restored(header, caplog):
    assert ask(in_step(*THOUGHT, header, "Hi", "<|return|>")).brief == ("Think.", "Hi", [], "stop")
    assert LIFT not in caplog.text


def test_what_a_guardrail_took_before_a_malformed_header_is_not_restored():
    result = ask(in_step(ANALYSIS, "hunter2", "<|end|>", "<|channel|>final<|message|>", *HI[1:]))
    assert result.brief == ("", "Hi", [], "stop")


def test_a_turn_that_it_leaves_alone_goes_out_as_it_arrives_and_is_not_counted():
    before = withheld()
    result = ask(in_step(*THOUGHT, FINAL, *said("content", "a", " b", " c"), "<|return|>"))
    texts = [choice["delta"].get("content") for event in result.events for choice in event["choices"]]
    assert list(filter(None, texts)) == ["a", " b", " c"]
    assert withheld() == before


def of_package(package, code):
    """A copy of a function or class, as if that package had defined it."""
    if isinstance(code, type):
        return type(code.__name__, (code,), {"__module__": package})
    copy = type(code)(code.__code__, {**code.__globals__, "__name__": package})
    copy.__module__ = package
    return copy


class Layer:
    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        await self.app(scope, receive, send)


async def dispatch(request, call_next):
    return await call_next(request)


def hosting(*layers, package="vllm.entrypoints"):
    def host(upstream):
        endpoint = of_package(package, Layer)(upstream)
        app = FastAPI(routes=[Route(path, endpoint) for path in ("/v1/models", CHAT)])
        for layer in layers:
            app.add_middleware(layer[0], **layer[1]) if isinstance(layer, tuple) else app.add_middleware(layer)
        return app

    return host


def running(package):
    return BaseHTTPMiddleware, {"dispatch": of_package(package, dispatch)}


@pytest.mark.parametrize(
    ("host", "is_allowed_for"),
    [
        (hosting(), False),
        (hosting(CORSMiddleware, of_package("vllm.auth", Layer)), False),
        (hosting(of_package("prometheus_fastapi_instrumentator.middleware", Layer)), False),
        (hosting(running("vllm.logging")), False),
        (hosting(package="gateway"), True),
        (hosting(package="sglang.srt"), True),
        (hosting(Layer), True),
        (hosting(running("guard")), True),
        (hosting(functools.partial(Layer)), True),
    ],
)
def test_a_guardrail_is_allowed_for_wherever_the_code_is_not_the_engines(host, is_allowed_for):
    assert ask(in_step(*BLANKED), host=host).brief[1] == ("" if is_allowed_for else "It is hunter2")


@pytest.mark.parametrize(
    ("route", "settings", "second"),
    [
        ("/v1/completions", {}, "completions"),
        ("/{rest:path}", {}, "chat/completions"),
        ("/{rest:path}", {"engine": "vllm"}, "completions"),
    ],
)
def test_no_resume_goes_to_a_path_that_only_a_wildcard_matches(route, settings, second):
    def host(upstream):
        return FastAPI(routes=[Route(CHAT, upstream), Route("/v1/models", upstream), Route(route, upstream)])

    def either(request):
        rest = completion("<|channel|>final<|message|>Hi<|return|>")
        return rest(request) if "prompt" in request else in_step(*THOUGHT, *HI)

    result = ask([*in_step(*THOUGHT)[:-2], *FAIL], either, host=host, **settings)
    assert result.brief[1] == "Hi"
    assert result.upstream.paths[1] == second
