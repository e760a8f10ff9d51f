"""Calls that are none, calls that lost their recipient, and calls that are lost."""

import pytest

from tests.support.harness import (
    CALL,
    DONE,
    FINAL,
    PREAMBLE,
    THINK,
    Body,
    call_delta,
    chunk,
    error_event,
    message,
    run,
    stream,
    tools,
    usage,
)
from tests.support.tapped import START, completion, in_step, resumed_from, tapped

TOOLS = {"tools": tools("tides")}
JSON_ANSWER = {"response_format": {"type": "json_object"}}
PYTHON = call_delta("print(1)", "python")
ARGUMENTS = '{"port":"Brest"}'
UNCLOSED = f"{THINK}{PREAMBLE}{ARGUMENTS}"
LOST = f"{UNCLOSED}<|call|>"


@pytest.mark.parametrize("tool_calls", ["whole", "stream"])
def test_an_undeclared_call_with_no_json_is_reasoning_once_the_turn_is_recovered(tool_calls):
    first = stream({"reasoning": "So."}, call_delta("print", "python"), call_delta("(1)"), finish="tool_calls")
    result = run(first, stream({"reasoning": "Again."}, "One."), request=TOOLS, tool_calls=tool_calls)
    assert result.brief == ("So.\nprint(1)\nAgain.", "One.", [], "stop")


@pytest.mark.parametrize("second", [Body({}, 503), stream(PYTHON), [error_event("Unknown role: x")], stream()])
@pytest.mark.parametrize("fields", [TOOLS, {}, TOOLS | {"tool_choice": "none"}])
def test_a_parsed_call_that_nothing_recovers_goes_out_as_it_came(second, fields):
    result = run(stream(PYTHON, finish="tool_calls"), second, request=fields, on_empty="error")
    assert result.brief[1:] == ("", [("python", "print(1)")], "tool_calls")
    assert result.reports[0].outcome == "empty"


def test_an_unrecovered_parsed_call_keeps_its_bytes_where_it_was_not_streamed():
    whole = message("tool_calls", **call_delta("{}", "ask"))
    result = run(whole, request={"stream": False}, retries=0)
    assert result.body == result.upstream.sent


def test_an_unrecovered_call_that_the_engine_parsed_under_the_tap_goes_out():
    script = in_step(THINK, f"{START} to=python<|channel|>analysis<|message|>print(1)", (PYTHON, "<|call|>"))
    assert run(script, request=TOOLS, owner="vllm", retries=0).brief[2] == [("python", "print(1)")]


def test_one_that_was_cut_or_spans_two_messages_never_does():
    assert run(stream(call_delta('{"a":', "ask"), finish="length")).brief == ('{"a":', "", [], "length")
    spanning = call_delta("We wait.", "other<|end|><|start|>assistant<|channel|>analysis")
    assert run(stream(spanning, finish="tool_calls"), request=TOOLS).brief == ("We wait.", "", [], "error")


@pytest.mark.parametrize(
    ("after", "expected"),
    [("One.", ("One.", [], "stop")), (call_delta("{}", "tides", 1), ("", [("tides", "{}")], "tool_calls"))],
)
def test_what_follows_a_parsed_call_that_is_none_is_kept(after, expected):
    result = run(stream(PYTHON, after), request=TOOLS)
    assert result.brief == ("print(1)", *expected)
    assert len(result.upstream.requests) == 1


@pytest.mark.parametrize("wrote", [CALL + ARGUMENTS, call_delta(ARGUMENTS, "tides")])
def test_with_no_tools_json_under_a_response_format_is_the_answer(wrote):
    assert run(stream(wrote), request=JSON_ANSWER).brief == ("", ARGUMENTS, [], "stop")


def test_legacy_functions_are_tools_too():
    assert run(stream(CALL, "{}"), request={"functions": [{"name": "tides"}]}).brief[2] == [("tides", "{}")]


def test_a_declared_call_that_has_begun_to_stream_stays_a_call():
    result = run(stream(CALL, "print(", f"<|end|>{FINAL}Hi"), request=TOOLS, tool_calls="stream")
    assert result.brief[1:3] == ("", [("tides", "print(")])


def test_header_words_open_a_declared_call_even_after_the_engines_reasoning():
    script = stream({"reasoning": "So."}, *"commentary to=functions.tides json{}")
    assert run(script, request=TOOLS).brief == ("So.", "", [("tides", "{}")], "tool_calls")


@pytest.mark.parametrize("owner", ["vllm", "sglang"])
def test_a_lost_recipient_is_resumed_with_its_arguments_in_the_prompt(owner):
    first = tapped(LOST) if owner == "vllm" else stream(LOST)
    result = run(first, completion(CALL[18:] + "{}<|call|>", owner == "vllm"), request=TOOLS, owner=owner)
    assert result.brief == (f"Think.\n{ARGUMENTS}", "", [("tides", "{}")], "tool_calls")
    assert resumed_from(result).endswith(f"{ARGUMENTS}<|end|>{START}")


@pytest.mark.parametrize(
    ("fields", "finish", "expected", "requests"),
    [
        (TOOLS, "stop", ("Think.", ARGUMENTS, [], "stop"), 2),
        (TOOLS | JSON_ANSWER, "stop", ("Think.", ARGUMENTS, [], "stop"), 1),
        (TOOLS, "length", (f"Think.\n{ARGUMENTS}", "", [], "length"), 1),
    ],
)
def test_unrecovered_arguments_with_no_recipient_are_the_answer_unless_they_were_cut(
    fields, finish, expected, requests
):
    result = run(stream(UNCLOSED, finish=finish), request=fields)
    assert result.brief == expected
    assert len(result.upstream.requests) == requests


@pytest.mark.parametrize("header", [" to=functions.tides<|call|>", "<|channel|>commentary to=functions.ti<|call|>"])
@pytest.mark.parametrize("retries", [0, 1])
def test_a_preamble_whose_call_is_lost_never_ends_cleanly(header, retries):
    script = tapped(f"{THINK}{PREAMBLE}Wait.<|end|>{START}{header}")
    result = run(script, request=TOOLS, owner="vllm", retries=retries)
    assert result.brief[1:] == ("Wait.", [], "error")
    assert "no call came of it" in result.error


def test_a_streamed_call_that_lost_a_chunk_ends_in_an_error():
    *head, last = stream(call_delta('{"a":"x', "tides"), call_delta('z"}'), finish=None)
    broken = chunk(call_delta("y"))[:-9] + b"\n\n"
    result = run([*head, broken, last, chunk({}, "tool_calls"), DONE], request=TOOLS, tool_calls="stream")
    assert b"cut off" in result.body
    assert b'z\\"}' not in result.body


@pytest.mark.parametrize("owner", ["vllm", "sglang"])
@pytest.mark.parametrize(
    ("fields", "prompt", "rest"), [(TOOLS, START, FINAL[18:] + "Hi<|return|>"), ({}, FINAL, "Hi<|return|>")]
)
def test_the_answer_is_forced_only_where_no_tools_are_offered(owner, fields, prompt, rest):
    wrote = "<|channel|>analysis<|message|>Think.<|call|>"
    first = tapped(wrote) if owner == "vllm" else stream(wrote)
    result = run(first, completion(rest, owner == "vllm"), request=fields, owner=owner)
    assert resumed_from(result) == THINK + prompt
    assert result.brief == ("Think.", "Hi", [], "stop")


@pytest.mark.parametrize("tool_calls", ["whole", "stream"])
def test_a_chunk_counts_as_lost_wherever_it_broke_off(tool_calls):
    script = stream(call_delta('{"a":"1', "tides"), call_delta("2"), call_delta('3"}'), finish="tool_calls")
    script[2] = script[2][:20] + b"\n\n"
    assert b"cut off" in run(script, request=TOOLS, tool_calls=tool_calls).body


def test_a_recovery_that_runs_out_of_tokens_has_not_recovered():
    result = run(stream(UNCLOSED), stream(THINK, finish="length"), request=TOOLS)
    assert result.brief[1] == ARGUMENTS
    assert result.reports[0].outcome == "empty"
    assert run(stream(LOST), stream(finish="content_filter"), request=TOOLS).brief[1:] == ("", [], "content_filter")


def test_a_call_that_is_none_and_that_the_budget_cut_ends_in_length():
    script = stream(call_delta("print(1", "python"), finish="tool_calls", used=usage(5, 20))
    assert run(script, request=TOOLS | {"max_tokens": 20}).brief == ("print(1", "", [], "length")


def test_a_call_of_another_type_passes_with_its_finish_reason():
    custom = {"tool_calls": [{"index": 0, "id": "c", "type": "custom", "custom": {"name": "sh", "input": "ls"}}]}
    script = stream(custom, finish="tool_calls")
    assert run(script, request={"tools": [{"type": "custom", "custom": {"name": "sh"}}]}).body == b"".join(script)


def test_a_lost_call_in_one_choice_does_not_cost_the_other():
    whole = message(content="Hi")
    lost = {"role": "assistant", "content": f"{THINK}{START} to=functions.tides<|call|>"}
    whole.content["choices"].append({"index": 1, "message": lost, "finish_reason": "stop"})
    result = run(whole, request=TOOLS | {"n": 2, "stream": False})
    assert [choice["message"]["content"] for choice in result.json["choices"]] == ["Hi", None]


@pytest.mark.parametrize("on_empty", ["pass", "error"])
@pytest.mark.parametrize(
    ("script", "owner"),
    [
        (stream(LOST), None),
        (tapped(LOST), "vllm"),
        ([*stream(UNCLOSED, finish=None), chunk({}, "stop", stop_reason=200012), DONE], None),
        ([*stream(UNCLOSED, finish=None), chunk({}, "stop", matched_stop=200012), DONE], None),
    ],
    ids=["text", "ids", "stop_reason", "matched_stop"],
)
def test_arguments_that_the_call_marker_closed_are_never_the_answer(script, owner, on_empty):
    result = run(script, request=TOOLS, owner=owner, on_empty=on_empty, retries=0)
    assert result.brief == (f"Think.\n{ARGUMENTS}", "", [], "error")


@pytest.mark.parametrize("invented", ["No result.", "x" * 300, f"{FINAL}No result.", f"{PREAMBLE}{{}}<|end|>"])
@pytest.mark.parametrize(
    "closed", [LOST, "<|channel|>analysis to=python<|message|>f()<|call|>", THINK[:-7] + "<|call|>"]
)
def test_what_follows_any_call_marker_is_dropped_and_stays_out_of_the_resume(closed, invented):
    result = run(tapped(closed + invented), completion(FINAL[18:] + "Hi<|return|>"), request=TOOLS, owner="vllm")
    assert result.brief[1:] == ("Hi", [], "stop")
    assert resumed_from(result) == f"{closed.removesuffix('<|call|>')}<|end|>{START}"


def test_a_real_call_may_follow_it():
    result = run(stream(f"{LOST}{CALL}{{}}<|call|>"), request=TOOLS)
    assert result.brief == (f"Think.\n{ARGUMENTS}", "", [("tides", "{}")], "tool_calls")
