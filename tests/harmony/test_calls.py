"""Calls that an engine has parsed, and when a call counts as cut."""

import pytest

from tests.support.harness import CALL, DONE, FINAL, THINK, call_delta, chunk, message, run, stream, tools, usage

TOOLS = {"tools": tools("tides", "sun")}
A, B = ("tides", '{"a":1}'), ("sun", '{"b":2}')
HALF = call_delta('{"a":', "tides")


def calls(*deltas, **options):
    return run(stream(*deltas), request=TOOLS, **options).brief[2]


@pytest.mark.parametrize(
    ("deltas", "expected"),
    [
        ([call_delta("", "ti"), call_delta(A[1], "des")], [A]),
        ([HALF, call_delta("1}", index=4)], [A]),
        ([HALF, call_delta("1}", id="call_9")], [A]),
        ([call_delta(A[1], "functions.tides", index=1)], [A]),
        ([call_delta(A[1], "tides"), call_delta(A[1], "tides")], [A]),
        ([call_delta(A[1], "tides"), call_delta(A[1], "tides", id="other")], [A, A]),
        ([call_delta(A[1], "tides"), call_delta(B[1], "sun", index=1, id="call_0")], [A, B]),
        ([HALF, call_delta('{"b":', "sun", 1), call_delta("1}"), call_delta("2}", index=1)], [A, B]),
        ([call_delta("", "tides"), call_delta(B[1], "sun", 1)], [("tides", "{}"), B]),
        ([call_delta(A[1], "tides"), call_delta("]}")], [A]),
        ([call_delta(A[1] + "<|call|><|start|>functions.tides", "tides")], [A]),
        ([call_delta(A[1], "tides"), *map(call_delta, "<|call|>")], [A]),
        ([call_delta('{"a":"<|call|>"}', "tides")], [("tides", '{"a":"<|call|>"}')]),
        ([HALF, call_delta("<|ca"), call_delta("ll|>")], [("tides", '{"a":')]),
        ([HALF, call_delta("<|ca")], [("tides", '{"a":<|ca')]),
        ([call_delta({"a": 1}, "tides")], [A]),
        ([THINK + CALL + A[1], call_delta('{"a": 1}', "tides")], [A]),
        ([THINK + CALL, call_delta(A[1], "tides")], [A]),
    ],
)
def test_pieces_are_mended(deltas, expected):
    assert calls(*deltas) == expected


def test_a_call_goes_out_in_one_delta_with_its_unknown_fields():
    first = call_delta('{"a":', "tides")
    first["tool_calls"][0]["signature"] = "s"
    events = run(stream(first, call_delta("1}")), request=TOOLS).events
    sent = [call for event in events for call in event["choices"][0]["delta"].get("tool_calls", [])]
    assert [(call["id"], call["function"]["arguments"], call["signature"]) for call in sent] == [("call_0", A[1], "s")]


def test_a_call_to_the_assistant_is_no_call():
    result = run(stream(call_delta("Hmm", "assistant<|channel|>analysis"), finish="tool_calls"), request=TOOLS)
    assert result.brief == ("Hmm", "", [], "error")


@pytest.mark.parametrize("deltas", [[HALF, call_delta("1}"), call_delta("]")], [CALL, '{"a":', "1}", "]<|call|>"]])
def test_streamed_arguments_go_out_as_they_come(deltas):
    result = run(stream(*deltas), request=TOOLS, tool_calls="stream")
    assert result.brief[2] == [A]
    assert result.body.count(b'"arguments"') == 2


@pytest.mark.parametrize(
    ("ending", "request_fields", "finish"),
    [
        ([chunk({}, "length"), DONE], {}, "length"),
        ([chunk({}, "content_filter"), DONE], {}, "content_filter"),
        ([chunk({}, "tool_calls", {"usage": usage(1, 9)}), DONE], {"max_tokens": 9}, "length"),
        ([chunk({}, "tool_calls", stop_reason=None), DONE], {}, "error"),
        ([chunk({}, "stop"), DONE], {"stop": ["x"], "min_tokens": 1}, "error"),  # so that the engine gets it
        ([DONE], {}, "error"),
        ([], {}, "error"),
    ],
)
@pytest.mark.parametrize("half", [HALF, call_delta("", "tides"), CALL + '{"a":'])
def test_a_cut_call_is_withheld(half, ending, request_fields, finish):
    assert run([*stream(half, finish=None), *ending], request=TOOLS | request_fields).brief[2:] == ([], finish)


def test_a_cut_call_is_withheld_although_another_follows():
    result = run(stream(call_delta("", "tides"), call_delta(B[1], "sun", 1), finish="length"), request=TOOLS)
    assert result.brief[2:] == ([B], "length")


def test_invalid_json_that_the_model_finished_goes_out_as_written():
    script = [*stream(HALF, finish=None), chunk({}, "tool_calls", stop_reason=200012), DONE]
    assert run(script, request=TOOLS).brief[2:] == ([("tides", '{"a":')], "tool_calls")


def test_a_call_that_lost_an_event_is_withheld():
    *head, last = stream(call_delta('{"a":"x', "tides"), call_delta('z"}'), finish=None)
    result = run([*head, chunk(call_delta("y"))[:-9] + b"\n\n", last, chunk({}, "tool_calls"), DONE], request=TOOLS)
    assert b"tides" not in result.body
    assert b"cut off" in result.body


def test_text_after_a_streamed_call_is_dropped_but_an_unstreamed_message_has_no_order():
    assert run(stream(call_delta(A[1], "tides"), "Invented."), request=TOOLS).brief[1:3] == ("", [A])
    for content in ("Beside.", f"{FINAL}Beside.<|return|>"):
        whole = message("tool_calls", content=content, **call_delta(A[1], "tides"))
        assert run(whole, request=TOOLS | {"stream": False}).brief[1:3] == ("Beside.", [A])


def test_tool_choice_none_offers_no_tools():
    assert run(stream(CALL, "{}"), request=TOOLS | {"tool_choice": "none"}).brief == ("{}", "", [], "error")


@pytest.mark.parametrize("mode", ["whole", "stream"])
@pytest.mark.parametrize(
    "deltas",
    [
        [THINK + CALL + A[1] + "<|call|>" + CALL.replace("tides", "sun") + B[1] + "<|call|>"],
        [call_delta(A[1], "tides"), call_delta(B[1], "sun", 1)],
        [call_delta(A[1], "tides"), call_delta("", "sun", 1), call_delta(B[1], index=1)],
        [call_delta(A[1], "tides"), call_delta('{"b":', "sun", 1)],
        [call_delta("", "tides"), call_delta(B[1], "sun", 1), call_delta(A[1])],
        [HALF, call_delta('{"b":', "sun", 1), call_delta("1}"), call_delta("2}", index=1)],
    ],
)
def test_only_the_first_call_goes_out_where_the_request_allows_one(deltas, mode):
    result = run(stream(*deltas), request={**TOOLS, "parallel_tool_calls": False}, tool_calls=mode)
    assert result.brief[2:] == ([A], "tool_calls")
    assert "run_on" in result.repairs


def test_only_the_first_unstreamed_call_goes_out_where_the_request_allows_one():
    both = [*call_delta(A[1], "tides")["tool_calls"], *call_delta(B[1], "sun", 1)["tool_calls"]]
    request = {**TOOLS, "parallel_tool_calls": False, "stream": False}
    assert run(message("tool_calls", tool_calls=both), request=request).brief[2:] == ([A], "tool_calls")


def test_a_call_that_is_none_does_not_use_up_the_one_call():
    script = stream(call_delta("Hmm", "assistant"), call_delta(A[1], "tides", 1), finish="tool_calls")
    assert run(script, request={**TOOLS, "parallel_tool_calls": False}).brief == ("Hmm", "", [A], "tool_calls")


@pytest.mark.parametrize("mode", ["whole", "stream"])
@pytest.mark.parametrize("index", [0, 1])
def test_the_arguments_of_a_dropped_call_do_not_join_the_call_before(index, mode):
    invented = [call_delta("", "sun", index, id="other"), call_delta(B[1], index=index)]
    assert calls(call_delta("", "tides"), call_delta(A[1]), "Done.", *invented, tool_calls=mode) == [A]


@pytest.mark.parametrize(
    ("more", "repairs"),
    [
        ({}, set()),
        ({"type": "function"}, set()),
        ({"id": "call_0"}, {"tool_call_shape"}),
        ({"function": {"name": "tides", "arguments": "1}"}}, {"tool_call_shape"}),
    ],
)
def test_only_a_fragment_that_repeats_the_id_or_name_is_a_repair(more, repairs):
    rest = call_delta("1}")
    rest["tool_calls"][0] |= more
    result = run(stream(HALF, rest, finish="tool_calls"), request=TOOLS)
    assert result.brief[2] == [A]
    assert result.repairs == repairs


def test_a_healthy_streamed_call_keeps_its_bytes():
    result = run(stream(HALF, call_delta("1}"), finish="tool_calls"), request=TOOLS, tool_calls="stream")
    assert result.body == result.upstream.sent


def test_a_second_call_that_is_cut_costs_nothing_where_the_request_allows_one():
    script = stream(call_delta(A[1], "tides"), call_delta('{"b":', "sun", 1), finish="length")
    result = run(script, request={**TOOLS, "parallel_tool_calls": False})
    assert result.brief[2] == [A]
    assert result.repairs == {"run_on"}


def test_what_follows_a_terminator_in_later_fragments_is_no_argument():
    assert calls(HALF, call_delta("1<|call|>"), call_delta("23}")) == [("tides", '{"a":1')]


def test_a_call_that_is_none_is_dropped_after_a_real_one():
    result = run(stream(call_delta(A[1], "tides"), call_delta("Hmm", "assistant", 1)), request=TOOLS)
    assert result.brief == ("", "", [A], "tool_calls")


def test_a_name_has_a_limit():
    assert "a tool's name" in run(stream(call_delta("{}", "n" * 5000)), request=TOOLS).error
