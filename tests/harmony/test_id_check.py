"""Token ids are trusted only while they are whole, and account for the engine's own text."""

import json

import pytest

from tests.support import captures
from tests.support.harness import CALL, FINAL, PREAMBLE, call_delta, message, plain_tokens, run, tokens, tools
from tests.support.tapped import FAIL, completion, in_step, said, tapped

TOOLS = {"tools": tools("tides")}
ANALYSIS = "<|channel|>analysis<|message|>"
THOUGHT = [ANALYSIS, *said("reasoning", "Think", "."), "<|end|>"]
LIVE = {name: capture for name, capture in captures.load("/chat/completions").items() if "-live/" in name}


def ask(script, **options):
    return run(script, **{"request": TOOLS, "owner": "vllm", **options})


@pytest.mark.parametrize("first", ["<|message|>", ANALYSIS])
@pytest.mark.parametrize("second", ["<|message|>", "final<|message|>"])
def test_ids_with_their_headers_left_out_give_way_to_the_deltas(first, second):
    steps = [first, *said("reasoning", "Think", "."), ({"content": ""}, second), *said("content", " ", "Hi", " you")]
    result = ask(in_step(*steps, "<|return|>"))
    assert result.brief == ("Think.", " Hi you", [], "stop")
    assert result.repairs == set()


@pytest.mark.parametrize("header", ["<|message|>", "json<|message|>", "<|channel|>commentary<|message|>"])
def test_ids_that_lack_the_name_of_a_call_give_way_to_the_deltas(header):
    steps = [ANALYSIS, *said("reasoning", "Think."), (call_delta("", "tides"), header), (call_delta("{}"), "{}")]
    assert ask(in_step(*steps, "<|call|>")).brief == ("Think.", "", [("tides", "{}")], "tool_calls")


def test_a_stray_marker_that_the_model_wrote_does_not_end_the_trust():
    steps = [ANALYSIS, *said("reasoning", "a", "<|message|>", "b"), "<|end|><|channel|>final<|message|>Hi<|return|>"]
    assert ask(in_step(*steps)).brief == ("ab", "Hi", [], "stop")


MASKS = {
    "replaced": ([({"content": "******"}, "hunter2")], "******"),
    "replaced after a wait": ([({}, "hunter"), ({}, "2"), ({"content": "******"}, "")], "******"),
    "replaced across tokens": ([({"content": "******"}, "hunter"), ({"content": ""}, "2")], "******"),
    "removed": ([({"content": ""}, "hunter2")], ""),
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("header", [FINAL, PREAMBLE])
@pytest.mark.parametrize("tools_offered", [True, False])
def test_text_that_an_inner_layer_masked_is_not_brought_back(mask, header, tools_offered):
    masked, shown = MASKS[mask]
    before = said("content", "The", " key", " is", ":")
    script = in_step(*THOUGHT, header, *before, *masked, *said("content", " now", "."), "<|return|>")
    result = ask(script, request=TOOLS if tools_offered else {})
    assert result.brief == ("Think.", f"The key is:{shown} now.", [], "stop")


def test_masked_reasoning_is_not_brought_back():
    steps = [ANALYSIS, *said("reasoning", "It", " is"), ({"reasoning": " ******"}, " hunter2"), "<|end|>" + FINAL]
    assert ask(in_step(*steps, *said("content", "Hi"))).brief == ("It is ******", "Hi", [], "stop")


def test_masked_text_is_not_brought_back_where_the_engine_parses_nothing():
    steps = [*said("content", ANALYSIS, "It", " is"), ({"content": " ******"}, " hunter2")]
    script = in_step(*steps, *said("content", "<|end|>", FINAL, "Hi"))
    assert ask(script).brief == ("It is ******", "Hi", [], "stop")


@pytest.mark.parametrize("tool_calls", ["whole", "stream"])
def test_masked_arguments_are_not_brought_back(tool_calls):
    pieces = [('{"key":"', '{"key":"'), ("******", "hunter2"), ('"}', '"}')]
    steps = [(call_delta("", "tides"), CALL), *((call_delta(shown), wrote) for shown, wrote in pieces)]
    result = ask(in_step(*THOUGHT, *steps, "<|call|>"), tool_calls=tool_calls)
    assert result.brief[2:] == ([("tides", '{"key":"******"}')], "tool_calls")


def test_masked_text_is_not_brought_back_in_a_call_that_the_engine_sends_at_its_end():
    steps = [CALL, '{"key":"hunter2"}', (call_delta('{"key": "******"}', "tides"), "<|call|>")]
    assert ask(in_step(*THOUGHT, *steps)).brief[2] == [("tides", '{"key": "******"}')]


@pytest.mark.parametrize("shown", ["It is ****** now.", "It is now."])
def test_masked_text_is_not_brought_back_in_an_unstreamed_answer(shown):
    whole = message(reasoning="**Think** ******", content=shown)
    wrote = f"{ANALYSIS}**Think** ******<|end|>{FINAL}It is hunter2 now.<|return|>"
    whole.content["choices"][0]["token_ids"] = tokens(wrote)
    assert ask(whole, request={"stream": False}).brief[1] == shown


def test_arguments_that_the_engine_wrote_again_keep_the_models_bytes():
    wrote = '{"b":"é","a":1.0}'
    steps = [CALL, wrote, (call_delta(json.dumps({"a": 1, "b": "é"}), "tides"), "<|call|>")]
    assert ask(in_step(*THOUGHT, *steps)).brief[2] == [("tides", wrote)]


def test_an_engine_that_falls_silent_in_mid_answer_loses_nothing():
    script = in_step(*THOUGHT, FINAL, *said("content", "a", " b"), *[" c"] * 300, "<|return|>")
    assert ask(script).brief[1] == "a b" + " c" * 300


def test_a_cut_inside_a_character_adds_nothing():
    ids = [*tokens(FINAL + "a"), *plain_tokens(" 🦩")[:-1]]
    result = run(tapped(ids), request={"max_tokens": len(ids)}, owner="vllm")
    assert result.brief[1] == "a "


def test_a_resume_writes_half_a_character_again():
    front = tokens(FINAL + "a")
    result = run(tapped([*front, *plain_tokens("🦩")[:-1]], FAIL), completion("🦩<|return|>"), owner="vllm")
    assert result.brief[1] == "a🦩"
    assert result.upstream.requests[1]["prompt"][-len(front) :] == front


@pytest.mark.parametrize("name", [name for name in LIVE if "0.27.1" not in name])
def test_a_real_engines_own_deltas_never_end_the_trust(name):
    """The result is that of the ids alone."""
    capture = LIVE[name]
    request = {key: value for key, value in capture["request"].items() if key not in ("return_token_ids", "nvext")}
    ids = tokens(capture["model_wrote"])
    ids = ids[: next(at for at, id in enumerate(ids, 1) if id in (200002, 200012))]
    owner = "vllm" if "vllm" in name else "nvidia"
    result = run(captures.script_of(capture), request={"stream": False, **request}, owner=owner, retries=0)
    from_ids = run(tapped(ids), request={**request, "stream": True}, owner="vllm", retries=0)
    has_no_reasoning = result.status != 200  # an unstreamed error
    assert result.brief[has_no_reasoning:] == from_ids.brief[has_no_reasoning:]


def test_a_mask_that_comes_after_a_whole_sentence_is_noticed_too():
    steps = [FINAL, "key ", "hunter2", ({"content": "key ****** ok"}, " ok"), "<|return|>"]
    assert ask(in_step(*THOUGHT, *steps)).brief[1] == "key ****** ok"


def test_a_mask_in_a_call_that_comes_after_its_last_id_is_noticed():
    steps = [CALL, '{"k":"hunter2"}', "<|call|>", (call_delta('{"k":"******"}', "tides"), "")]
    assert ask(in_step(*THOUGHT, *steps)).brief[2] == [("tides", '{"k":"******"}')]


def test_what_a_content_filter_withheld_stays_withheld():
    script = in_step(*THOUGHT, FINAL, *said("content", "key "), "hunter2", finish="content_filter")
    assert ask(script).brief[1:] == ("key ", [], "content_filter")
    for whole in (message("content_filter", content=""), message(refusal="No.")):
        whole.content["choices"][0]["token_ids"] = tokens(f"{FINAL}hunter2<|return|>")
        assert b"hunter2" not in ask(whole, request={"stream": False}).body


def test_a_new_field_with_no_header_id_at_all_ends_the_trust():
    steps = [ANALYSIS, *said("reasoning", "Think", "."), *said("content", "Hi", " you")]
    assert ask(in_step(*steps)).brief == ("Think.", "Hi you", [], "stop")


@pytest.mark.parametrize(("stop_tokens", "is_tapped"), [([13], False), ([200002], True)])
def test_a_stop_token_of_the_clients_own_would_come_back_from_the_ids(stop_tokens, is_tapped):
    result = ask(in_step(*THOUGHT), request={"stop_token_ids": stop_tokens})
    assert ("return_token_ids" in result.upstream.requests[0]) == is_tapped


ABANDONED = f'{CALL}{{"port": wait, where'
SECOND_THOUGHT = f"<|end|><|start|>assistant{ANALYSIS}Brest."
REAL_CALL = f'<|end|>{CALL}{{"port":"Brest"}}<|call|>'
GLUED = ABANDONED.removeprefix(CALL) + REAL_CALL.replace("<|start|>assistant", "").removesuffix("<|call|>")


@pytest.mark.parametrize("streams", [True, False])
def test_a_call_that_dynamo_glues_to_an_abandoned_one_is_read_from_the_ids(streams):
    steps = [*THOUGHT, ABANDONED, ({"reasoning": "\nBrest."}, SECOND_THOUGHT), (call_delta(GLUED, "tides"), REAL_CALL)]
    whole = message(reasoning="Think.\nBrest.", **call_delta(GLUED, "tides"))
    whole.content["choices"][0]["token_ids"] = tokens(f"{ANALYSIS}Think.<|end|>{ABANDONED}{SECOND_THOUGHT}{REAL_CALL}")
    result = ask(in_step(*steps) if streams else whole, request={**TOOLS, "stream": streams})
    reasoning = 'Think.\n{"port": wait, where\nBrest.'
    assert result.brief == (reasoning, "", [("tides", '{"port":"Brest"}')], "tool_calls")


@pytest.mark.parametrize(
    ("wrote", "reasoning", "content"),
    [
        ("Write `<|channel|>final<|message|>` first.", "Write `<|channel|>final<|message|>` first.", "Done."),
        ("Write `<|channel|>final<|message|>` first.", "Write `", "` first.Done."),
        ("<|channel|> opens a header.", "<|channel|> opens a header.", "Done."),
        ("<|channel|> opens a header.", " opens a header.", "Done."),
        ("End on <|end|> here.", "End on  here.", "Done."),
    ],
)
def test_a_marker_that_the_model_only_spelled_is_text_whatever_the_engine_made_of_it(wrote, reasoning, content):
    whole = message(reasoning=reasoning, content=content)
    ids = [*tokens(ANALYSIS), *plain_tokens(wrote), *tokens(f"<|end|>{FINAL}Done.<|return|>")]
    whole.content["choices"][0]["token_ids"] = ids
    assert ask(whole, request={"stream": False}).brief == (wrote, "Done.", [], "stop")


def test_an_answer_that_opens_like_a_header_word_keeps_the_trust():
    steps = [*THOUGHT, FINAL, *said("content", "finally"), " y", "<|return|>"]
    assert ask(in_step(*steps)).brief[1] == "finally y"
