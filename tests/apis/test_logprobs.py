"""The tap on Ollama."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harmony_sse.cli.display import assemble
from harmony_sse.harmony.read import tokens
from tests.support import captures
from tests.support.harness import CALL, FINAL, PREAMBLE, Body, chunk, message, run, stream, tools
from tests.support.ollama import CARDS, STOPS_SHORT, ends, thought, wrote

BOTH_FORMS = pytest.mark.parametrize("streamed", [True, False])
NO_START = "<|channel|>final<|message|>"
LOST_CALL = "<|channel|>commentary to=functions.tides<|message|>"
HEALTHY = [*thought(), *wrote(FINAL), *wrote("Hi.", "content"), *ends()]
RECORDED = captures.load("/chat/completions")
WEATHER = [("get_weather", '{"city":"Oslo"}')]


def ask(*scripts, streamed=True, fields=None, **options):
    request = {"stream": streamed, "tools": tools("tides"), **(fields or {})}
    return run(*scripts, request=request, owner=CARDS, **options)


@BOTH_FORMS
@pytest.mark.parametrize(
    ("name", "content", "calls"),
    [
        ("answer", "Oslo is the capital of Norway. It lies on a fjord.", []),
        ("emoji", "潮 🌊 𓀀\n", []),
        ("tool", "", WEATHER),
        ("tool-missing-start", "", WEATHER),
        ("bad-arguments", "", WEATHER),
    ],
)
def test_recorded_streams(name, content, calls, streamed):
    script = captures.script_of(RECORDED[f"ollama-0.24.0/parsed-logprobs.{name}.stream"])
    result = ask(script, streamed=streamed, fields={"tools": tools("get_weather")})
    assert result.brief[1:] == (content, calls, "tool_calls" if calls else "stop")
    assert b"logprob" not in result.body
    assert [(sent["stream"], sent["logprobs"]) for sent in result.upstream.requests] == [(True, True)]


def test_an_unstreamed_client_gets_one_body_with_its_usage_and_no_repair():
    result = ask(HEALTHY, streamed=False)
    assert result.json["object"] == "chat.completion"
    assert result.json["choices"][0]["message"] == {"role": "assistant", "content": "Hi.", "reasoning": "Think."}
    assert result.json["usage"]["total_tokens"] == 29
    assert result.upstream.requests[0]["stream_options"] == {"include_usage": True}
    assert not result.reports


def test_a_long_turn_fits_an_unstreamed_body_though_its_stream_would_not():
    script = [*thought(), *wrote(FINAL), *wrote(" a", "content") * 500, *ends()]
    assert len(b"".join(script)) > 100_000
    assert ask(script, streamed=False, max_body_bytes=60_000).brief[1] == " a" * 500


@BOTH_FORMS
def test_logprobs_that_the_client_asked_for_stay(streamed):
    result = ask(HEALTHY, streamed=streamed, fields={"logprobs": True})
    assert result.body.count(b'"logprob"') == b"".join(HEALTHY).count(b'"logprob"')


def test_the_logprobs_tap_needs_no_vocabulary(monkeypatch, tmp_path, caplog):
    script = [*thought(), *wrote(f"{NO_START}Hi."), *ends()]
    monkeypatch.setenv("TIKTOKEN_ENCODINGS_BASE", str(tmp_path))
    assert ask(script).brief == ("Think.", "Hi.", [], "stop")
    assert "vocabulary" not in caplog.text


@pytest.mark.parametrize("options", [{"tap": False}, {"mode": "observe"}])
def test_the_logprobs_tap_can_be_switched_off(options):
    result = ask(message(content="Hi."), streamed=False, **options)
    assert result.upstream.requests[0].keys() == {"model", "messages", "stream", "tools"}
    assert result.upstream.requests[0]["stream"] is False
    assert result.brief[1] == "Hi."


def test_an_ollama_with_no_logprobs_is_read_by_its_deltas(caplog):
    assert ask(stream({"reasoning": "Think."}, "Hi."), streamed=False).brief == ("Think.", "Hi.", [], "stop")
    assert "ollama returned no token ids" in caplog.text
    assert "source" not in caplog.text


def test_one_that_refuses_them_gets_the_clients_own_request():
    refusal = Body({"error": {"message": "logprobs are not supported"}}, 400)
    result = ask(refusal, message(content="Hi."), streamed=False)
    assert result.brief[1] == "Hi."
    assert result.upstream.requests[1]["stream"] is False


@settings(max_examples=60, deadline=None)
@given(st.text("a \n<|>é潮🌊𓀀\ufffd", min_size=1), st.text("a 潮🌊𓀀\ufffd", min_size=1))
def test_text_that_ollama_has_sent_arrives_unchanged(answer, reasoning):
    result = ask([*thought(reasoning), *wrote(FINAL), *wrote(answer, "content"), *ends()])
    assert result.brief == (reasoning, answer, [], "stop")


def test_the_parts_of_a_character_may_come_in_chunks_of_their_own():
    def part(text):
        return chunk({"content": text}, logprobs={"content": [{"token": "\ufffd"}]})

    script = [*thought(), *wrote(FINAL), part(""), part(""), part("🌊"), *wrote("!", "content"), *ends()]
    assert ask(script).brief[1] == "🌊!"


@pytest.mark.parametrize("tool_calls", ["whole", "stream"])
def test_arguments_with_a_split_character_are_taken_from_ollamas_call(tool_calls):
    arguments = '{"sea":"a 🌊 b"}'
    result = ask([*thought(), *wrote(CALL + arguments), *ends(call=("tides", arguments))], tool_calls=tool_calls)
    assert result.brief == ("Think.", "", [("tides", arguments)], "tool_calls")
    assert not result.reports


@BOTH_FORMS
@pytest.mark.parametrize(
    "dropped", [f"{NO_START}A 🌊 b", f"{NO_START}A 🌊", f"{NO_START}🌊 b", "A 🌊 b", f'{LOST_CALL}{{"a":"🌊"}}']
)
def test_a_character_that_no_delta_has_fails_the_turn(dropped, streamed):
    result = ask([*thought(), *wrote(dropped), *ends()], streamed=streamed, retries=0)
    assert "a character in it could not be read" in result.error
    assert "\ufffd" not in str(assemble(result.body))
    assert not assemble(result.body).tool_calls


def test_a_lost_character_is_retried_unless_the_answer_has_begun():
    assert ask([*thought(), *wrote(f"{NO_START}🌊"), *ends()], HEALTHY).brief[:2] == ("Think.\nThink.", "Hi.")
    assert ask([*thought(), *wrote(f"{NO_START}A b 🌊"), *ends()], HEALTHY).brief[1:] == ("A b", [], "error")


@pytest.mark.parametrize("before", [[*wrote(PREAMBLE), *wrote("Looking.", "content")], wrote(CALL + "{}")])
def test_a_preamble_or_an_earlier_call_does_not_make_up_for_it(before):
    dropped = f'{LOST_CALL}{{"a":"🌊"}}'
    assert ask([*thought(), *before, *wrote(f"<|end|>{dropped}"), *ends()]).brief[3] == "error"


def test_one_in_dropped_reasoning_does_not_cost_the_answer():
    script = [*wrote("<|channel|>Hm 🌊<|end|>"), *wrote(FINAL), *wrote("Hi.", "content"), *ends()]
    assert ask(script).brief[1:] == ("Hi.", [], "stop")


@BOTH_FORMS
@pytest.mark.parametrize("arguments", ['{"a":{"b":1}', "", "12"])
def test_a_call_that_may_have_been_cut_is_withheld_and_retried(arguments, streamed):
    broken = [*thought(), *wrote(CALL + arguments), *STOPS_SHORT]
    assert ask(broken, broken, streamed=streamed).brief[2:] == ([], "error")
    assert ask(broken, HEALTHY, streamed=streamed).brief[1:] == ("Hi.", [], "stop")


@BOTH_FORMS
def test_one_that_the_budget_has_cut_ends_in_length(streamed):
    packets = [*thought(), *wrote(CALL + '{"a":')]
    result = ask([*packets, *STOPS_SHORT], streamed=streamed, fields={"max_tokens": len(packets)})
    assert result.brief == ("Think.", "", [], "length")


def test_a_budget_that_ollama_has_ignored_explains_no_failure():
    result = ask([*thought(), *wrote(CALL + '{"a":'), *STOPS_SHORT], fields={"max_completion_tokens": 5})
    assert result.brief[3] == "error"


def test_an_answer_that_stops_short_is_an_error():
    result = ask([*thought(), *wrote(FINAL), *wrote("x x", "content")], HEALTHY)
    assert result.brief[1:] == ("x x", [], "error")


@pytest.mark.parametrize(("name", "shown"), [("tide-times", "tide_times"), ("2.tides", "_2_tides"), ("2x", "_2x")])
@pytest.mark.parametrize("is_parsed", [True, False])
def test_a_name_that_ollama_has_respelled_for_the_model_is_the_clients_again(name, shown, is_parsed):
    header = (CALL if is_parsed else LOST_CALL).replace("tides", shown)
    script = [*thought(), *wrote(header + "{}"), *ends(call=(name, "{}") if is_parsed else None)]
    assert ask(script, fields={"tools": tools(name)}).brief[2] == [(name, "{}")]


def test_names_that_it_would_spell_alike_are_left_to_it():
    result = ask(stream("Hi."), fields={"tools": tools("a-b", "a_b")})
    assert "logprobs" not in json.dumps(result.upstream.requests)


def test_the_tokens_that_are_remembered_have_a_cap(monkeypatch):
    monkeypatch.setattr(tokens, "_MAX_NUMBERED_BYTES", 12)
    assert "exceeds the limit" in ask(HEALTHY).error
