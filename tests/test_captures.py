"""Every chat response that was recorded from an engine."""

import re
from dataclasses import replace

import pytest

from harmony_sse.cli.display import assemble
from tests.support import captures
from tests.support.harness import Body, Server, run, tools

CHAT = {name: capture for name, capture in captures.load("/chat/completions").items() if "-live/" not in name}
GARBLED_PREAMBLE = re.compile(r"dynamo-0\.9\.1/parsed-step\d+\.tool-preamble")
HEALTHY = re.compile(
    r"/(chat_(ids_)?(answer|emoji|step6|tool_call|preamble_tool_call|n2_usage_logprobs)_(stream|whole)|parsed(-step3|-length)?\.(answer|short-answer)\.|parsed\.tool\.)"
)
OSLO, THOUGHT = "Oslo is the capital of Norway. It lies on a fjord.", "The user asks about Oslo. Keep it short."
WEATHER = [("get_weather", '{"city":"Oslo"}')]


@pytest.mark.parametrize("name", CHAT)
def test_replay(name):
    capture = CHAT[name]
    result = captures.replay(capture)
    before, after = assemble(capture["response"].encode()), assemble(result.body)
    assert result.ended
    assert result.raised is None
    if capture["status"] == 400:
        assert result.body == capture["response"].encode()
    elif "n2" not in name:
        assert result.turn["finish_reason"]
    if not GARBLED_PREAMBLE.match(name):
        assert "<|" not in str(replace(after, error=None))
    if HEALTHY.search(name):
        assert after == before
        in_pieces = after.tool_calls and "stream" in name and "dynamo" not in name
        if not in_pieces and not name.startswith(("dynamo-0.9.1", "ollama")):  # they repeat the role
            assert result.body == capture["response"].encode()
            assert not result.repairs


@pytest.mark.parametrize(
    ("name", "turn", "repair"),
    [
        ("dynamo-0.9.1/parsed.answer.stream", (THOUGHT, OSLO, [], "stop"), "response_shape"),
        (
            "dynamo-0.9.1/parsed.tool-preamble.stream",
            (THOUGHT, "Let me check the weather.", WEATHER, "tool_calls"),
            "missing_marker",
        ),
        ("dynamo-0.9.1/parsed-step7.tool.stream", (THOUGHT, "", WEATHER, "tool_calls"), "response_shape"),
        ("dynamo-0.9.1/unparsed.tool-double-to.whole", (THOUGHT, "", WEATHER, "tool_calls"), "malformed_header"),
        ("dynamo-1.6.1/unparsed.answer.stream", (THOUGHT, OSLO, [], "stop"), "stripped_markers"),
        ("dynamo-1.6.1/unparsed.tool-dirty-name.stream", (THOUGHT, "", WEATHER, "tool_calls"), "stripped_markers"),
        ("dynamo-1.6.1/parsed-nocallstop.tool-run-on.stream", (THOUGHT, "", WEATHER, "tool_calls"), "run_on"),
        ("llamacpp-b9222/none.answer.stream", (THOUGHT, OSLO, [], "stop"), "unlabelled_text"),
        ("llamacpp-b9222/none.tool-double-channel.stream", (THOUGHT, "", WEATHER, "tool_calls"), "salvaged"),
        ("llamacpp-b9222/parsed.missing-message.whole", ("", OSLO, [], "stop"), "salvaged"),
        ("llamacpp-b9222/parsed-special.answer.stream", (THOUGHT, OSLO, [], "stop"), "trailing_terminator"),
        ("vllm-0.27.1/chat_contaminated_name_stream", ("I need the forecast.", "", WEATHER, "tool_calls"), "tool_name"),
        ("vllm-0.27.1/chat_cut_in_header_stream", ("I need the forecast.", "", [], "length"), "leaked_harmony"),
        (
            "vllm-0.33.0/chat_missing_message_no_space_whole",
            ("A short reply will do.", "The harbour opens at nine.", [], "stop"),
            "missing_marker",
        ),
    ],
)
def test_each_kind_of_fault(name, turn, repair):
    result = captures.replay(CHAT[name])
    assert result.brief == turn
    assert repair in result.repairs


@pytest.mark.parametrize("name", ["vllm-0.33.0/chat_dup_to_stream", "dynamo-1.6.1/parsed.missing-start.whole"])
def test_an_empty_turn_that_nothing_mends_is_an_error_or_stays_as_it_came(name):
    assert "no answer and no tool call" in captures.replay(CHAT[name]).error
    assert captures.replay(CHAT[name], on_empty="pass").body == CHAT[name]["response"].encode()


@pytest.mark.parametrize("form", ["stream", "whole"])
def test_the_tap_recovers_what_vllm_dropped(form):
    capture = CHAT[f"vllm-0.33.0/chat_ids_dup_to_{form}"]
    request = {key: value for key, value in capture["request"].items() if key != "return_token_ids"}
    result = run(captures.script_of(capture), request={"stream": False, **request}, owner="vllm")
    assert result.brief == ("I need the forecast.", "", WEATHER, "tool_calls")
    assert b"token_ids" not in result.body
    assert len(result.upstream.requests) == 1


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in captures.load("/v1/completions")
        if re.search(r"keep(_stop_ids)?[._](tool\.|stream|whole)", name) and "tool" in name
    ],
)
def test_chat_from_recorded_completions(name):
    capture = captures.load("/v1/completions")[name]
    script = captures.script_of(capture)
    request = {"stream": "stream" in name, "tools": [{"type": "function", "function": {"name": "get_weather"}}]}
    result = run(
        script, Body({}, 500), request=request, owner="vllm" if "vllm" in name else "nvidia", source="completions"
    )
    assert result.brief[2:] == (WEATHER, "tool_calls")
    assert result.upstream.paths == ["completions"]


@pytest.mark.parametrize("form", ["stream", "whole"])
@pytest.mark.parametrize("era", ["keep", "keep-notrim-ids"])
@pytest.mark.parametrize(
    ("name", "content", "calls"),
    [("answer", OSLO, []), ("emoji", "潮 🌊 𓀀\n", []), ("tool", "", WEATHER), ("tool-missing-start", "", WEATHER)],
)
def test_sglang_with_no_settings(name, content, calls, era, form):
    capture = captures.load("/v1/completions")[f"sglang-1.0.1/completions-{era}.{name}.{form}"]
    result = Server(captures.script_of(capture), owner="sglang").ask(
        {"stream": form == "stream", "tools": tools("get_weather")}
    )
    assert result.brief[1:3] == (content, calls)
    assert b"token_ids" not in result.body
