"""Forced calls, and bad ones."""

import pytest

from tests.support import messages, responses
from tests.support.harness import CALL, FINAL, PREAMBLE, THINK, Body, call_delta, message, run, stream, tools
from tests.support.responses import assemble_response, call_item, message_item, response_stream
from tests.support.tapped import FAIL, completion, tapped

TOOLS = {"tools": tools("tides", "moon")}
REQUIRED = TOOLS | {"tool_choice": "required"}
NAMED = TOOLS | {"tool_choice": {"type": "function", "function": {"name": "tides"}}}
SUBSET = TOOLS | {
    "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools("tides")}}
}
CALLING, ANSWERING = stream(CALL + "{}"), stream(THINK, FINAL, "Hel", "lo.")
CALLED = [("tides", "{}")]
ENVELOPE = '{"name":"tides","arguments":{"a": 1}}'


def recovering(*scripts, request=TOOLS, **options):
    return run(*scripts, request=request, on_bad_call="recover", **options)


ENVELOPES = [
    ENVELOPE,
    ' [ {"parameters": {"a": 1},\n"name": "functions.tides"} ]\n',
    '{"type":"function","name":"tides","arguments":"{\\"a\\": 1}"}',
]
NO_ENVELOPES = [
    '{"name":"tide","arguments":{}}',
    '{"name":"tides","description":"Tide times.","parameters":{}}',
    '{"name":"tides","arguments":[1]}',
    '{"name":"tides"}',
    f"[{ENVELOPE},{ENVELOPE}]",
    f"Call {ENVELOPE}",
    ENVELOPE[:-1],
]


@pytest.mark.parametrize("text", ENVELOPES)
@pytest.mark.parametrize("request_", [REQUIRED, NAMED, SUBSET])
def test_an_envelope_is_the_call(text, request_):
    for script, streamed in [(stream(*text), True), (message(content=text), False)]:
        result = run(script, request=request_ | {"stream": streamed})
        assert result.brief == ("", "", [("tides", '{"a": 1}')], "tool_calls")
        assert result.repairs == {"forced_call"}


@pytest.mark.parametrize("text", [*NO_ENVELOPES, ENVELOPE.replace("tides", "moon")])
def test_anything_else_is_reasoning_once_the_turn_is_recovered(text):
    assert run(stream(*text), CALLING, request=NAMED).brief == (text, "", CALLED, "tool_calls")


def test_text_that_became_reasoning_is_joined_to_the_rest_and_excluded_with_it():
    again = stream(THINK, CALL, "{}")
    assert run(ANSWERING, again, request=REQUIRED).brief == ("Think.\nHello.\nThink.", "", CALLED, "tool_calls")
    assert b"Hel" not in run(ANSWERING, again, request=REQUIRED | {"include_reasoning": False}).body


def test_a_preamble_stays_the_answer():
    result = run(stream(THINK, PREAMBLE, "Looking.<|end|>", CALL, "{}"), request=REQUIRED)
    assert result.brief == ("Think.", "Looking.", CALLED, "tool_calls")


@pytest.mark.parametrize("on_empty", ["pass", "error"])
@pytest.mark.parametrize(
    ("second", "answer"),
    [
        (Body({}, 503), "Hello."),
        (stream("Again."), "Again."),
        (stream(), "Hello."),
        ([*stream(finish=None), *FAIL], "Hello."),
    ],
)
def test_if_nothing_recovers_the_turn_the_text_is_the_answer(second, answer, on_empty):
    result = run(ANSWERING, second, request=REQUIRED, on_empty=on_empty)
    assert result.brief[1:] == (answer, [], "stop")
    assert result.reports[0].outcome == "empty"


@pytest.mark.parametrize(
    ("script", "finish"), [(stream("Hel", finish="length"), "length"), (stream("Hel", finish=None), "error")]
)
def test_held_text_is_the_answer_before_an_error_or_length(script, finish):
    assert run(script, request=REQUIRED).brief[1:] == ("Hel", [], finish)


def test_an_answer_that_a_parse_error_broke_off_does_not_block_the_retry():
    assert run([*stream("Hel", finish=None), *FAIL], CALLING, request=REQUIRED).brief == (
        "Hel",
        "",
        CALLED,
        "tool_calls",
    )


def test_held_text_has_its_limit():
    result = run(stream(*["word "] * 30), CALLING, request=REQUIRED, max_held_chars=50)
    assert result.brief[1:] == ("word " * 30, [], "stop")


def test_the_other_formats():
    forced = messages.ask(ANSWERING, CALLING, request={"tool_choice": {"type": "any"}})
    assert messages.brief(forced) == ("Think.\nHello.", "", [("tides", {})], "tool_use")
    request = {"tool_choice": {"type": "function", "name": "tides"}}
    scripts = response_stream(message_item("Hel", "lo.")), response_stream(call_item("tides", "{}"))
    assert assemble_response(responses.ask(*scripts, request=request)) == ("Hello.", "", CALLED, "completed")
    assert assemble_response(responses.ask(scripts[0], request=request)) == ("", "Hello.", [], "completed")
    bridged = responses.ask(ANSWERING, CALLING, request=request | {"store": False})
    assert assemble_response(bridged)[1:] == ("", CALLED, "completed")


def test_a_built_in_tool_may_be_the_call_that_was_required():
    script = response_stream(message_item("Hel", "lo."))
    request = {"tool_choice": "required", "tools": [responses.TIDES, {"type": "file_search"}]}
    assert responses.ask(script, request=request).body == b"".join(script)


BAD = [("browser.open", '{"id":2}'), ("tides", '{"a":b}')]


@pytest.mark.parametrize(("name", "arguments"), BAD)
@pytest.mark.parametrize("is_parsed", [True, False])
@pytest.mark.parametrize("tool_calls", ["whole", "stream"])
def test_a_bad_call_is_recovered_or_goes_out_as_written(name, arguments, is_parsed, tool_calls):
    raw = stream(f"<|channel|>commentary to={name}<|message|>", arguments, "<|call|>")
    bad = stream(call_delta(arguments, name), finish="tool_calls") if is_parsed else raw
    assert recovering(bad, CALLING, tool_calls=tool_calls).brief == (arguments, "", CALLED, "tool_calls")
    assert recovering(bad, tool_calls=tool_calls).brief == ("", "", [(name, arguments)], "tool_calls")
    assert recovering(bad, bad).brief[2] == [(name, arguments)]
    assert run(bad, CALLING, request=TOOLS).brief[2] == [(name, arguments)]


def test_one_after_a_preamble_is_resumed_or_else_not_lost():
    first = tapped(f"{THINK}{PREAMBLE}Looking.<|end|>{CALL}{{a}}<|call|>")
    resumed = recovering(first, completion("<|channel|>commentary to=tides<|message|>{}<|call|>"), owner="vllm")
    assert resumed.brief == ("Think.\n{a}", "Looking.", CALLED, "tool_calls")
    parsed = stream({"reasoning": "a"}, "Looking.", call_delta("{a}", "tides"), finish="tool_calls")
    assert recovering(parsed, CALLING).brief == ("a", "Looking.", [("tides", "{a}")], "tool_calls")


def test_a_custom_tools_bare_text_is_not_bad():
    request = {"store": False, "tools": [{"type": "custom", "name": "tides"}]}
    result = responses.ask(stream(CALL, "To Brest<|call|>"), request=request, on_bad_call="recover")
    assert responses.output_of(result)[0]["input"] == "To Brest"
    assert len(result.upstream.requests) == 1


@pytest.mark.parametrize("text", ENVELOPES)
def test_an_envelope_is_then_a_call_unless_json_was_asked_for(text):
    assert recovering(stream(*text)).brief == ("", "", [("tides", '{"a": 1}')], "tool_calls")
    assert recovering(stream(*text), request=TOOLS | {"response_format": {"type": "json_object"}}).brief[1] == text


@pytest.mark.parametrize("text", NO_ENVELOPES)
def test_an_answer_that_is_no_envelope_stays_where_bad_calls_are_recovered(text):
    result = recovering(stream(*text))
    assert result.brief == ("", text, [], "stop")
    assert result.reports == []


@pytest.mark.parametrize("opening", ["So", '{"total"'])
def test_one_that_cannot_become_an_envelope_is_not_held(opening):
    script = stream(opening, " a", " b")
    assert recovering(script).packets[:4] == script[:4]


@pytest.mark.parametrize(
    ("script", "request_", "repair"),
    [(stream("Hello."), REQUIRED, "forced_call"), (stream(call_delta("{a}", "tides")), TOOLS, "bad_call")],
)
def test_observe_mode_counts_and_changes_nothing(script, request_, repair):
    result = recovering(script, request=request_, mode="observe")
    assert result.body == b"".join(script)
    assert result.repairs == {repair}


def test_a_retry_that_is_refused_or_filtered_is_not_overruled_by_the_first_answer():
    assert run(ANSWERING, stream(finish="content_filter"), request=REQUIRED).brief[1:] == ("", [], "content_filter")
    result = messages.ask(ANSWERING, stream({"refusal": "No."}), request={"tool_choice": {"type": "any"}})
    assert messages.brief(result)[1] == "No."


def test_a_bad_call_after_a_preamble_goes_out_as_written_where_nothing_recovers_it():
    result = recovering(stream("Let me see.", call_delta("*** Begin", "patch"), finish="tool_calls"))
    assert result.brief == ("", "Let me see.", [("patch", "*** Begin")], "tool_calls")
