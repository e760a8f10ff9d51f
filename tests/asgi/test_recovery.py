"""Salvage, retry and report."""

import anyio
import pytest

from harmony_sse import HarmonyMiddleware
from harmony_sse.request.recovery import RetryBudget
from tests.support.harness import (
    CALL,
    DONE,
    FINAL,
    HEADER_ERROR,
    THINK,
    Body,
    HarmonyError,
    Upstream,
    chunk,
    error_event,
    event,
    message,
    post,
    request_with,
    run,
    stream,
    tools,
    usage,
)  # fmt: skip

THINKING = stream({"reasoning": "Think."}, finish=None)
TOOLS = {"tools": tools("tides")}


def caused(error):
    wrapper = RuntimeError("wrapped")
    wrapper.__cause__ = error
    return wrapper


FAILURES = {
    "event": lambda: [*THINKING, error_event(HEADER_ERROR), DONE],
    "flat event": lambda: [*THINKING, event({"object": "error", "message": HEADER_ERROR})],
    "raised": lambda: [*THINKING, HarmonyError("any words")],
    "in a group": lambda: [*THINKING, ExceptionGroup("g", [HarmonyError("x")])],
    "as a cause": lambda: [*THINKING, caused(caused(HarmonyError("x")))],
    "before the start": lambda: HarmonyError("x"),
    "500": lambda: Body({"error": {"message": HEADER_ERROR}}, 500),
}


@pytest.mark.parametrize("form", FAILURES)
def test_each_form_of_harmony_error_is_retried_or_reported(form, backend):
    result = run(FAILURES[form](), stream("Hi"), backend=backend, headers=[(b"authorization", b"key")])
    assert result.brief[1:] == ("Hi", [], "stop")
    assert result.raised is None
    assert result.repairs == {"retried"}
    assert result.upstream.bodies[0] == result.upstream.bodies[1]
    assert (b"authorization", b"key") in result.upstream.scopes[1]["headers"]
    assert run(FAILURES[form](), backend=backend).brief[3] == "error"


def test_a_retry_keeps_the_id_the_budget_and_true_usage():
    second = [
        packet.replace(b"chatcmpl-1", b"chatcmpl-2")
        for packet in stream({"reasoning_content": "Again."}, "Hi", used=usage(5, 4))
    ]
    result = run(stream({"reasoning": "Think."}, used=usage(5, 3)), second, request={"max_tokens": 20})
    assert result.brief == ("Think.\nAgain.", "Hi", [], "stop")
    assert result.turn["usage"] == usage(5, 7)
    assert result.upstream.requests[1]["max_tokens"] == 17
    assert b"reasoning_content" not in result.body
    assert result.reports[0].recoveries == (("retry", "recovered"),)
    assert result.reports[0].extra_tokens == 4


def test_unstreamed_turns_are_retried_too():
    result = run(message(reasoning="a"), message(content="Hi"), request={"stream": False})
    assert result.brief == ("a", "Hi", [], "stop")
    assert result.turn["usage"] == usage(5, 14)


@pytest.mark.parametrize(
    ("script", "options"),
    [
        ([*stream("It is", finish=None), error_event(HEADER_ERROR)], {}),
        ([*THINKING, error_event("out of memory")], {}),
        ([*THINKING, error_event(HEADER_ERROR)], {"retries": 0}),
        ([*THINKING, chunk({}, "abort"), DONE], {}),
        ([*THINKING, b'event: error\ndata: {"message":"boom"}\n\n', DONE], {}),
        ([*THINKING, b'error: {"message":"boom"}\n\n', DONE], {}),
        ([*stream("Hi", finish=None), chunk({}, "stop"), error_event("late")], {}),
        (stream(FINAL, "A<|end|><|channel|>analysis<|message|>wait", finish=None), {}),
        (stream({"reasoning": "a"}), {"retries": 0, "on_empty": "error"}),
    ],
)
def test_a_failure_that_is_not_retried_is_an_error(script, options):
    result = run(script, stream("Hi"), **options)
    assert result.brief[3] == "error"
    assert len(result.upstream.requests) == 1


def test_retries_are_bounded_and_an_error_outlives_an_empty_retry():
    result = run(FAILURES["event"](), *[stream({"reasoning": "a"})] * 5, retries=3)
    assert len(result.upstream.requests) == 4
    assert result.error == HEADER_ERROR


@pytest.mark.parametrize("delta", [{"refusal": "No."}, {"function_call": {"name": "f", "arguments": "{}"}}])
def test_other_kinds_of_answer_are_not_empty_turns(delta):
    result = run(stream(delta), stream("Hi"))
    assert result.body == b"".join(stream(delta))


@pytest.mark.parametrize(
    ("deltas", "error", "finish"),
    [
        ((FINAL, "Hi<|end|>"), HEADER_ERROR, "stop"),
        ((CALL, "{}<|call|>"), HEADER_ERROR, "tool_calls"),
        (("<|channel|>commentary<|message|>Hi<|end|>",), "Unexpected token 200002 while expecting start token", "stop"),
        (
            ("<|channel|>commentary<|message|>Hi<|end|>",),
            "Unexpected token 200005 while expecting start token",
            "error",
        ),
        (("Looking.<|end|>",), HEADER_ERROR, "error"),
        (({"reasoning": "a"},), "Failed to parse input at pos 9: It is 144.", "stop"),
        (({"reasoning": "a"},), "Failed to parse input at pos 9: \ufffd more thought", "error"),
        ((), f"Failed to parse input at pos 0: {THINK}", "error"),
        ((), f'Failed to parse input at pos 0: {CALL}{{"a":', "error"),
    ],
)
def test_salvage_needs_proof_that_the_turn_is_whole(deltas, error, finish):
    assert run([*stream(*deltas, finish=None), error_event(error)], request=TOOLS).brief[3] == finish


def test_an_error_does_not_quote_excluded_reasoning():
    result = run([error_event(f"Failed to parse input at pos 0: {THINK}")], request={"include_reasoning": False})
    assert result.error == "Failed to parse input at pos 0"


def test_another_exception_ends_the_stream_and_reaches_the_server():
    result = run([*THINKING, KeyError("private")])
    assert result.error == "the upstream failed with KeyError"
    assert isinstance(result.raised, KeyError)
    early = run(KeyError("private"))
    assert early.status == 0
    assert type(early.raised) is KeyError


def test_the_budget_allows_a_hundred_a_minute_or_a_share(monkeypatch):
    now = [0]
    monkeypatch.setattr("harmony_sse.request.recovery.monotonic", lambda: now[0])
    budget = RetryBudget(0.2)
    assert sum(budget.spend(b"") for _ in range(150)) == 100
    for _ in range(1000):
        budget.note_request()
    assert sum(budget.spend(b"") for _ in range(150)) == 100
    now[0] = 61
    assert sum(budget.spend(b"") for _ in range(150)) == 100


def test_a_misconfigured_engine_does_not_get_twice_the_load():
    upstream = Upstream([stream({"reasoning": "a"})] * 400)
    app = HarmonyMiddleware(upstream)

    async def many():
        for _ in range(150):
            await post(app, request_with())

    anyio.run(many)
    assert len(upstream.requests) == 250


def test_salvage_does_not_repeat_an_answer_that_has_gone_out():
    script = [*stream("It is", finish=None), error_event("Failed to parse input at pos 0: It is 144.")]
    assert run(script).brief[1:] == ("It is", [], "error")


@pytest.mark.parametrize(("spent", "budgets"), [(19, [20, 1]), (20, [20]), (21, [20])])
def test_a_retry_needs_some_of_the_budget_to_be_left(spent, budgets):
    result = run(stream({"reasoning": "a"}, used=usage(5, spent)), stream("Hi"), request={"max_tokens": 20})
    assert [request["max_tokens"] for request in result.upstream.requests] == budgets


@pytest.mark.parametrize("ending", [[error_event(HEADER_ERROR), DONE], [chunk({}, "stop"), DONE], []])
def test_no_turn_is_recovered_for_a_client_that_has_left(ending, backend):
    script = [*THINKING, lambda: anyio.sleep(0.01), *ending]
    result = run(script, stream("Hi"), leave_after=2, backend=backend)
    assert len(result.upstream.requests) == 1


def test_no_turn_is_recovered_for_a_client_that_leaves_after_the_failure():
    upstream = Upstream([stream({"reasoning": "a"}), stream("Hi")])
    has_failed = []

    async def app(scope, receive, send):
        await upstream(scope, receive, send)
        has_failed.append(True)
        await anyio.sleep(0.03)

    async def server(scope, receive, send):
        inbox = [await receive()]

        async def leaving():
            while not (inbox or has_failed):
                await anyio.sleep(0.001)
            return inbox.pop() if inbox else {"type": "http.disconnect"}

        await HarmonyMiddleware(app, engine="generic")(scope, leaving, send)

    anyio.run(post, server, request_with())
    assert len(upstream.requests) == 1


def test_a_retry_asks_for_no_more_tokens_at_least_than_at_most():
    result = run(stream(used=usage(5, 5)), stream("Hi"), request={"max_tokens": 20, "min_tokens": 18})
    assert result.upstream.requests[1]["min_tokens"] == result.upstream.requests[1]["max_tokens"] == 15


@pytest.mark.parametrize("finishes", [("stop", "length"), ("length", "stop")])
def test_of_two_finish_reasons_the_worse_one_stands(finishes):
    script = [chunk({"role": "assistant", "content": "Hi"}), *(chunk({}, finish) for finish in finishes), DONE]
    assert run(script).brief[1:] == ("Hi", [], "length")


def test_a_retry_that_ends_without_its_last_word_is_still_reported_as_recovered():
    result = run(stream({"reasoning": "a"}), stream(THINK + FINAL + "Hi<|end|>", finish=None))
    assert result.brief[1:] == ("Hi", [], "stop")
    assert result.reports[0].recoveries == (("retry", "recovered"),)


def test_a_redirect_is_no_failed_turn_whatever_it_says():
    result = run(Body({"error": {"message": HEADER_ERROR}}, 307), stream("Hi"))
    assert result.status == 307
    assert len(result.upstream.requests) == 1


def test_a_stop_string_that_the_engine_had_may_have_ended_the_reasoning_so_there_is_no_retry():
    outcomes = []
    result = run(stream({"reasoning": "a"}, "<|end|>"), request={"stop": ["<|end|>"]}, on_repair=outcomes.append)
    assert [report.outcome for report in outcomes] == ["empty"]
    assert result.brief == ("a", "", [], "stop")
    assert len(result.upstream.requests) == 1


def test_a_stream_that_breaks_off_before_its_second_choice_is_an_error():
    result = run([chunk({"role": "assistant", "content": "Hi"}), chunk({}, "stop")], request={"n": 2})
    assert "ended before" in result.error


def test_text_in_the_same_chunk_as_an_error_is_not_lost():
    last = chunk({"content": " there"}, top={"error": {"message": "provider went away"}})
    result = run([chunk({"role": "assistant", "content": "Hi"}), last])
    assert result.brief[1] == "Hi there"
    assert result.error == "provider went away"


def test_a_limit_holds_in_an_unstreamed_response():
    two = [{"id": id, "type": "function", "function": {"name": "tides", "arguments": "{}"}} for id in "ab"]
    result = run(message(tool_calls=two), request={"stream": False, "tools": tools("tides")}, max_calls=1)
    assert result.status == 502
    assert "max_calls=1" in result.error


def test_a_lost_call_that_spent_the_budget_ends_in_length():
    header = "<|start|>assistant<|channel|>commentary to=functions.tides<|end|>"
    result = run(stream(THINK, header, used=usage(5, 7)), request={"tools": tools("tides"), "max_tokens": 7})
    assert result.brief == ("Think.", "", [], "length")


def test_usage_after_a_retry_has_the_first_generations_prompt_and_cache():
    first = usage(5, 7) | {"prompt_tokens_details": {"cached_tokens": 2}}
    second = usage(6, 3) | {"prompt_tokens_details": {"cached_tokens": 6}}
    request = {"stream_options": {"include_usage": True}}
    result = run(stream({"reasoning": "a"}, used=first), stream("Hi", used=second), request=request)
    assert [event["usage"] for event in result.events if event.get("usage")] == [first | usage(5, 10)]


def test_a_retry_streams_although_the_failed_generation_had_finished():
    result = run(stream({"reasoning": "a"}), stream("H", "i"))
    assert result.brief == ("a", "Hi", [], "stop")
    assert result.repairs == {"retried"}


def test_a_raw_call_that_was_open_at_a_parse_error_is_not_sent_twice():
    first = [*stream(THINK, CALL, "{}", finish=None), error_event(HEADER_ERROR), DONE]
    result = run(first, stream(CALL, '{"a":1}'), request={"tools": tools("tides")})
    assert result.brief[2:] == ([("tides", '{"a":1}')], "tool_calls")


def test_an_answer_that_the_client_has_begun_may_need_no_more():
    result = run(stream(), request={"continue_final_message": True})
    assert result.brief == ("", "", [], "stop")
