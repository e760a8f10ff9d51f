import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import messages, responses
from tests.support.harness import (
    CALL,
    DONE,
    FINAL,
    PREAMBLE,
    THINK,
    Body,
    chunk,
    message,
    run,
    stream,
    tools,
    usage,
)
from tests.support.tapped import FAIL, PROMPT, completion, in_step, said, tapped

BOTH_FORMS = pytest.mark.parametrize("streamed", [True, False])
STOP = {"stop": ["END"]}
TEXT = st.text("ab\né", max_size=6)


@settings(max_examples=300, deadline=None)
@given(
    pieces=st.lists(TEXT.filter(bool), min_size=1, max_size=12),
    strings=st.lists(TEXT.filter(bool), min_size=1, max_size=3),
    way=st.sampled_from(["parsed", "raw", "tapped"]),
    streamed=st.booleans(),
    includes=st.booleans(),
)
def test_the_client_gets_the_text_before_the_earliest_match(pieces, strings, way, streamed, includes):
    pieces = ["So", *pieces]
    answer, thought = "".join(pieces), "Think " + "".join(strings)
    header = f"<|channel|>analysis<|message|>{thought}<|end|>{FINAL}"
    script = {
        "parsed": stream({"reasoning": thought}, *pieces),
        "raw": stream(header, *pieces),
        "tapped": in_step(({"reasoning": thought}, header), *said("content", *pieces)),
    }[way]
    request = {"stop": strings, "stream": streamed, "include_stop_str_in_output": includes}
    result = run(script, request=request, owner="vllm" if way == "tapped" else None)
    matches = sorted((answer.find(string), len(string)) for string in strings if string in answer)
    start, size = matches[0] if matches else (len(answer), 0)
    assert result.brief == (thought, answer[: start + size * includes], [], "stop")
    last = (result.events[-1] if streamed else result.json)["choices"][0]
    assert last.get("stop_reason") == (answer[start : start + size] or None)
    assert result.upstream.requests[0].keys().isdisjoint({"stop", "include_stop_str_in_output"})


def test_only_what_could_begin_one_is_held_and_the_rest_keeps_its_bytes():
    script = stream(*["a "] * 20, "the E", "Nd", " b")
    result = run(script, request=STOP)
    assert [event["choices"][0]["delta"].get("content") for event in result.events[21:-1]] == ["the ", "ENd", " b"]
    assert result.packets[:21] == script[:21]
    assert not result.reports


@BOTH_FORMS
def test_the_engine_is_cancelled_soon_after_a_match_and_usage_is_as_far_as_it_is_known(streamed):
    request = STOP | {"stream": streamed, "stream_options": {"include_usage": True}}
    result = run(tapped(f"{THINK}{FINAL}Hi END{' more' * 2000}"), request=request, owner="vllm")
    assert result.brief == ("Think.", "Hi ", [], "stop")
    assert result.repairs == {"stop_string"}
    counts = (result.events[-1] if streamed else result.json)["usage"]
    assert counts["prompt_tokens"] == len(PROMPT)
    assert counts["completion_tokens"] < 100
    assert result.upstream.sent.count(b"data:") < 100


@BOTH_FORMS
@pytest.mark.parametrize("finish", ["stop", "length"])
def test_a_turn_that_ends_soon_after_has_the_engines_usage(streamed, finish):
    result = run(stream("Hi END", " a", finish=finish, used=usage(5, 7)), request=STOP | {"stream": streamed})
    assert result.brief[1:] == ("Hi ", [], "stop")
    assert (result.events[-1] if streamed else result.json)["usage"] == usage(5, 7)


def test_an_error_after_the_match_is_of_no_concern():
    assert run([*stream("Hi END", finish=None), *FAIL], request=STOP).brief[1:] == ("Hi ", [], "stop")


@pytest.mark.parametrize(("ending", "finish"), [(FAIL, "error"), ((chunk({}, "length"), DONE), "length")])
def test_what_was_held_goes_out_before_any_ending(ending, finish):
    assert run([*stream("Hi EN", finish=None), *ending], request=STOP).brief[1:] == ("Hi EN", [], finish)


def test_a_lost_turn_is_resumed_and_a_match_may_span_the_two_generations():
    result = run(tapped(f"{THINK}{FINAL}Hi E", FAIL), completion("ND more<|return|>"), request=STOP, owner="vllm")
    assert result.brief == ("Think.", "Hi ", [], "stop")
    assert "stop" not in result.upstream.requests[1]


@pytest.mark.parametrize(("preamble", "turn"), [("Wait E", ("Wait E", [("tides", '"END"')])), ("A END", ("A ", []))])
def test_a_preamble_is_part_of_the_answer_and_arguments_are_not(preamble, turn):
    result = run(stream(f'{THINK}{PREAMBLE}{preamble}<|end|>{CALL}"END"'), request=STOP | {"tools": tools("tides")})
    assert result.brief[1:] == (*turn, "tool_calls" if turn[1] else "stop")


def test_logprobs_do_not_spell_what_follows():
    scored = [chunk({"content": text}, logprobs={"content": [{"token": text}]}) for text in ("Hi", "END", "secret")]
    assert b"secret" not in run([*stream(finish=None), *scored, chunk({}, "stop"), DONE], request=STOP).body


def test_sglang_names_the_string_its_own_way():
    assert run(stream("Hi END"), request=STOP, owner="sglang").events[-1]["choices"][0]["matched_stop"] == "END"


def test_the_other_formats():
    got = messages.message_in(messages.ask(stream(THINK, FINAL, "Hi END a"), request={"stop_sequences": ["k", "END"]}))
    assert got["content"][-1]["text"] == "Hi "
    assert got["stop_reason"] == "stop_sequence"
    assert got["stop_sequence"] == "END"
    bridged = responses.ask(stream("Hi END a"), request=STOP | {"store": False})
    assert responses.assemble_response(bridged)[1:] == ("Hi ", [], "completed")


@pytest.mark.parametrize(
    "fields",
    [
        {"stop": ["END", "<|call|>"]},
        {"stop": [""]},
        {"stop": [5]},
        {"stop": ["a" * 300]},
        *(STOP | more for more in ({"n": 2}, {"min_tokens": 5}, {"ignore_eos": True}, {"echo": True})),
    ],
)
def test_what_the_engine_still_gets(fields):
    sent = run(message(content="Hi"), request=fields | {"stream": False}).upstream.requests[0]
    assert sent["stop"] == fields["stop"]
    assert sent["stream"] is False


def test_an_upstream_that_cannot_stream_gets_the_clients_own_request():
    refusal = Body({"error": {"message": "streaming is not supported"}}, 400)
    result = run(refusal, message(content="Hi"), request=STOP | {"stream": False})
    assert result.brief[1] == "Hi"
    assert result.upstream.requests[1]["stop"] == ["END"]


def test_an_unstreamed_client_keeps_the_fields_of_any_chunk():
    steps = [chunk({"refusal": text}, None, {"nvext": {"completion_token_ids": [7]}}) for text in ("No", ".")]
    script = [*stream(finish=None), *steps, chunk({}, "stop", {"timings": {"ms": 3}}), DONE]
    body = run(script, request=STOP | {"stream": False}).json
    assert body["nvext"] == {"completion_token_ids": [7, 7]}
    assert body["timings"] == {"ms": 3}
    assert body["choices"][0]["message"]["refusal"] == "No."


@pytest.mark.parametrize(
    "script", [stream({"reasoning": "a"}), [*stream("Hi ", finish=None), chunk({}, "stop", stop_reason="END"), DONE]]
)
def test_observe_mode_counts_and_changes_nothing(script):
    result = run(script, request=STOP, mode="observe")
    assert result.body == b"".join(script)
    assert result.repairs == {"stop_string"}
    assert result.upstream.requests[0]["stop"] == ["END"]


def test_an_unstreamed_response_keeps_the_fields_that_are_not_routed():
    script = stream("Hi", {"annotations": [1], "audio": {"id": "a"}}, {"annotations": [2]})
    message = run(script, request=STOP | {"stream": False}).json["choices"][0]["message"]
    assert message["annotations"] == [1, 2]
    assert message["audio"] == {"id": "a"}


def test_the_line_break_that_joins_two_messages_is_no_match():
    script = stream(THINK, PREAMBLE, "Checking.<|end|>", FINAL, "It is 5.\nMore")
    result = run(script, request={"stop": "\n", "tools": tools("tides")})
    assert result.brief == ("Think.", "Checking. It is 5.", [], "stop")


def test_a_match_in_the_preamble_of_a_forced_call_leaves_the_call():
    request = STOP | {"tools": tools("tides"), "tool_choice": "required"}
    result = run(stream(THINK, PREAMBLE, "Let me END see.<|end|>", CALL, "{}<|call|>"), request=request)
    assert result.brief == ("Think.", "Let me ", [("tides", "{}")], "tool_calls")


def test_an_empty_resume_is_not_put_down_to_stop_strings_that_the_engine_never_got():
    result = run(tapped(THINK, FAIL), completion(""), completion("Hi."), request=STOP, owner="vllm", retries=2)
    assert result.upstream.paths == ["chat/completions", "completions", "completions"]
    assert result.brief[1] == "Hi."
