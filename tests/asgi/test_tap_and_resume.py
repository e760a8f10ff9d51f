"""Token ids as the truth, resuming through /v1/completions, and chat served from there."""

import pytest

from tests.support.harness import (
    CALL,
    DONE,
    FINAL,
    PREAMBLE,
    THINK,
    Body,
    chunk,
    message,
    plain_tokens,
    run,
    stream,
    tokens,
    tools,
    usage,
)  # fmt: skip
from tests.support.tapped import FAIL, PROMPT, START, completion, resumed_from, tapped

TOOLS = {"tools": tools("tides", "get", "get_all")}
TIDES = [("tides", "{}")]


def test_ordinary_tokens_that_spell_a_marker_are_text_and_characters_arrive_whole():
    text = "<|end|> 🦩 <|return|>"
    result = run(tapped([*tokens(THINK + FINAL), *plain_tokens(text), 200002]), owner="vllm")
    assert result.brief == ("Think.", text, [], "stop")
    assert b"token_ids" not in result.body


def test_ids_that_the_client_asked_for_stay():
    result = run(tapped(f"{FINAL}Hi<|return|>"), request={"return_token_ids": True}, owner="vllm")
    assert [id for e in result.events for id in e["choices"][0].get("token_ids", [])] == tokens(f"{FINAL}Hi<|return|>")
    assert result.events[0]["prompt_token_ids"] == PROMPT
    assert result.brief[1] == "Hi"


def test_dynamo_is_asked_its_own_way():
    whole = message()
    whole.content["nvext"] = {"completion_token_ids": tokens(f"{CALL}{{}}<|call|>"), "timing": 1}
    result = run(whole, request=TOOLS | {"stream": False, "nvext": {"extra_fields": ["timing"]}}, owner="nvidia")
    assert result.upstream.requests[0]["nvext"] == {
        "extra_fields": ["timing", "completion_token_ids", "prompt_token_ids"]
    }
    assert result.brief[2] == TIDES
    assert result.json["nvext"] == {"timing": 1}


def test_a_null_does_not_hide_the_prompt_in_an_extension():
    whole = message(content="Hi")
    whole.content.update(prompt_token_ids=None, nvext={"prompt_token_ids": PROMPT})
    assert "nvext" not in run(whole, request={"stream": False}, owner="nvidia").json


def test_ids_that_are_no_harmony_are_not_trusted():
    packets = [
        chunk({"role": "assistant", "content": "Hi"}, token_ids=[5]),
        chunk({}, "stop", token_ids=[200005]),
        DONE,
    ]
    assert run(packets, owner="vllm").brief == ("", "Hi", [], "stop")


def test_when_ids_stop_the_text_takes_over():
    ending = (chunk({"content": "Hi"}, token_ids=tokens("Hi")), chunk({"content": " you"}), chunk({}, "stop"), DONE)
    assert run(tapped(FINAL, ending), owner="vllm").brief[1] == "Hi you"


@pytest.mark.parametrize(("fields", "finish"), [({"max_tokens": 13}, "length"), ({}, "error")])
def test_with_ids_a_call_is_cut_unless_a_terminator_came(fields, finish):
    assert run(tapped(CALL + "{}", (chunk({}, "tool_calls"), DONE)), request=TOOLS | fields, owner="vllm").brief[
        2:
    ] == ([], finish)


@pytest.mark.parametrize(
    "fields", [{"stop": ["<|end|>"]}, {"n": 2}, {"continue_final_message": True}, {"functions": [{}]}]
)
def test_what_is_not_tapped(fields):
    assert "return_token_ids" not in run(stream("Hi"), request=fields, owner="vllm").upstream.requests[0]


@pytest.mark.parametrize("with_ids", [True, False])
@pytest.mark.parametrize(
    ("wrote", "ending", "prompt", "rest", "expected"),
    [
        (f"{THINK}{FINAL}It", FAIL, f"{THINK}{FINAL}It", " is.<|return|>", ("It is.", [])),
        (f"{THINK}{CALL}{{", FAIL, f"{THINK}{CALL}{{", "}<|call|>", ("", TIDES)),
        (f"{THINK}{START} to=functions.tides<|channel|>x to=", FAIL, THINK + CALL, "{}<|call|>", ("", TIDES)),
        (f"{THINK}<|channel|>final", FAIL, THINK + FINAL, "Hi<|return|>", ("Hi", [])),
        (
            f"{THINK}{START} to=functions.get",
            FAIL,
            THINK + START,
            "<|channel|>final<|message|>Hi<|return|>",
            ("Hi", []),
        ),
        (f"{THINK}{START} to=functions.ti", FAIL, THINK + START, CALL[18:] + "{}<|call|>", ("", TIDES)),
        ("<|channel|>analysis<|message|>Think.<|call|>", None, THINK + START, CALL[18:] + "{}<|call|>", ("", TIDES)),
        (f"{THINK}{START} to=functions.tides<|call|>", None, THINK + CALL, "{}<|call|>", ("", TIDES)),
        (f"{THINK}{FINAL}<|return|>", None, THINK + FINAL, "Hi<|return|>", ("Hi", [])),
    ],
)
def test_resume_from_ids(wrote, ending, prompt, rest, expected, with_ids):
    request = TOOLS | {"max_tokens": 100, "stream_options": {"include_usage": True}, "cache_salt": "s", "priority": 1}
    result = run(tapped(wrote, ending), completion(rest, with_ids), request=request, owner="vllm")
    assert result.brief[:3] == ("Think.", *expected)
    assert resumed_from(result) == prompt
    sent, spent = result.upstream.requests[1], len(tokens(wrote))
    assert sent["max_tokens"] == 100 - spent
    assert sent["cache_salt"] == "s"
    assert sent["priority"] == 1
    assert sent["skip_special_tokens"] is False
    reasoning = {"completion_tokens_details": {"reasoning_tokens": 2}}
    assert result.turn["usage"] == usage(len(PROMPT), spent + len(tokens(rest))) | reasoning
    assert not {"messages", "tools"} & set(sent)


def test_a_resume_that_ends_with_no_finish_reason_has_failed():
    assert run(tapped(f"{FINAL}It", FAIL), [DONE], owner="vllm").brief[1:] == ("It", [], "error")


def test_a_preamble_does_not_block_a_resume():
    wrote = f"{THINK}{PREAMBLE}Wait.<|end|>"
    result = run(tapped(wrote + START, FAIL), completion(CALL[18:] + "{}<|call|>"), request=TOOLS, owner="vllm")
    assert result.brief == ("Think.", "Wait.", TIDES, "tool_calls")


def test_without_ids_only_a_raw_preamble_may_be_followed_by_a_resume():
    call = completion(CALL[18:] + "{}", with_ids=False)
    for content, finish in ((f"{THINK}{PREAMBLE}Wait.<|end|>{START}", "tool_calls"), ("Wait.", "error")):
        result = run([*stream(content, finish=None), *FAIL], call, request=TOOLS, owner="sglang")
        assert result.brief[1] == "Wait."
        assert result.brief[3] == finish


def test_a_second_resume_forces_final_once_the_turn_holds_reasoning():
    scripts = (
        tapped("<|channel|>", FAIL),
        completion("<|channel|>analysis<|message|>More.<|return|>"),
        completion("Hi<|return|>"),
    )
    result = run(*scripts, owner="vllm", retries=2)
    assert result.brief == ("More.", "Hi", [], "stop")
    assert resumed_from(result).endswith(f"More.<|end|>{FINAL}")


def test_resume_without_ids_closes_the_reasoning_and_forces_nothing():
    first = stream({"reasoning_content": "Think `<|end|>`."})
    result = run(first, completion(CALL[18:] + "{}", with_ids=False), request=TOOLS, owner="sglang")
    sent = result.upstream.requests[1]
    assert result.brief[2] == TIDES
    assert sent["prompt"][-9:] == [*plain_tokens("Think `<|end|>`."), *tokens("<|end|>" + START)][-9:]
    assert sent["max_tokens"] == 4096 - len(sent["prompt"])


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"response_format": {"type": "structural_tag"}}, {}),
        ({"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto"}}, **TOOLS}, {}),
        ({"guided_regex": "a"}, {}),
        ({}, {"resume": False}),
        ({}, {"max_resume_bytes": 3}),
    ],
)
def test_where_a_resume_would_be_wrong_the_turn_is_retried(fields, options):
    result = run(stream({"reasoning": "Think."}), stream("Hi"), request=fields, owner="sglang", **options)
    assert result.upstream.paths == ["chat/completions"] * 2
    assert result.brief[1] == "Hi"


def test_a_refused_resume_gives_way_to_a_retry():
    result = run(tapped(THINK, FAIL), Body({}, 404), stream("Hi"), owner="vllm")
    assert result.upstream.paths == ["chat/completions", "completions", "chat/completions"]
    assert result.brief[1] == "Hi"


def test_chat_from_completions():
    result = run(completion(f"{THINK}{FINAL}Hi", with_ids=False), source="completions", request={"logprobs": True})
    assert result.brief == ("Think.", "Hi", [], "stop")
    assert result.upstream.paths == ["completions"]
    assert result.events[0]["id"] == "chatcmpl-2"
    assert result.upstream.requests[0]["logprobs"] == 0
    assert result.reports == []


@pytest.mark.parametrize("wrote", ["finalHi", "analysiswe must.assistantfinalHi", "finall<|message|>Hi"])
def test_raw_output_begins_in_a_header_even_with_its_markers_stripped(wrote):
    assert run(completion(wrote, with_ids=False), source="completions").brief[1] == "Hi"


def test_logprobs_from_completions_are_respelled():
    logprobs = {"tokens": ["Hi"], "token_logprobs": [-1], "top_logprobs": [{"Hi": -1}]}
    whole = Body({"choices": [{"index": 0, "text": f"{FINAL}Hi", "finish_reason": "stop", "logprobs": logprobs}]})
    result = run(whole, source="completions", request={"stream": False})
    entry = {"token": "Hi", "logprob": -1, "bytes": [72, 105]}
    assert result.json["choices"][0]["logprobs"] == {"content": [entry | {"top_logprobs": [entry]}]}


@pytest.mark.parametrize(
    ("fields", "refusals"), [({"n": 2}, []), ({"tool_choice": "required"}, []), ({}, [Body({}, 404)])]
)
def test_what_completions_cannot_honour_goes_to_the_chat_route(fields, refusals):
    result = run(*refusals, stream("Hi"), source="completions", request=fields)
    assert result.upstream.paths[-1] == "chat/completions"
    assert result.status == 200


def test_a_resume_asks_only_for_the_rest_of_min_tokens():
    result = run(tapped(THINK, FAIL), completion("Hi<|return|>"), request={"min_tokens": 50}, owner="vllm")
    assert result.upstream.requests[1]["min_tokens"] == 50 - len(tokens(THINK))


def test_half_a_character_before_a_marker_is_replaced():
    ids = [*tokens(THINK + FINAL + "Hi"), plain_tokens("\U0001faa9")[0], *tokens("<|return|>")]
    assert run(tapped(ids), owner="vllm").brief[1:] == ("Hi\ufffd", [], "stop")


def test_a_run_on_of_markers_alone_stops_the_upstream():
    script = tapped(THINK + FINAL + "Hi<|return|>" + "<|end|>" * 200)
    result = run(script, owner="vllm")
    assert result.brief[1:] == ("Hi", [], "stop")
    assert len(result.upstream.sent) < len(b"".join(script)) / 2


def test_an_unstreamed_client_that_asked_for_ids_keeps_them_through_a_repair():
    ids = tokens(THINK + FINAL + "Hi<|return|>")
    request = {"stream": False, "return_token_ids": True}
    whole = message(content=None, reasoning="Think.")
    whole.content["choices"][0]["token_ids"] = ids
    for script in (whole, tapped(ids)):
        result = run(script, request=request, owner="vllm")
        assert result.brief[1] == "Hi"
        sent = result.json["choices"] if result.body.startswith(b"{") else [e["choices"][0] for e in result.events]
        assert [id for choice in sent for id in choice.get("token_ids") or ()] == ids


def test_an_unstreamed_completion_becomes_a_chat_completion():
    choice = {"index": 0, "text": THINK + FINAL + "Hi", "finish_reason": "stop"}
    script = Body({"id": "cmpl-2", "object": "text_completion", "choices": [choice], "usage": usage(5, 7)})
    result = run(script, request={"stream": False}, owner="vllm", source="completions")
    assert result.json["object"] == "chat.completion"
    assert result.brief == ("Think.", "Hi", [], "stop")


@pytest.mark.parametrize(("status", "paths"), [(404, 2), (400, 2), (401, 1), (429, 1)])
def test_only_a_refusal_sends_a_completions_request_to_the_chat_route(status, paths):
    result = run(Body({"error": {"message": "no"}}, status), stream("Hi"), owner="vllm", source="completions")
    assert result.upstream.paths == ["completions", "chat/completions"][:paths]


def test_a_resume_goes_on_in_mid_message_where_only_the_chat_route_gives_ids():
    result = run(tapped(THINK + FINAL + "H", FAIL), completion("i<|return|>", with_ids=False), owner="nvidia")
    assert result.brief == ("Think.", "Hi", [], "stop")


def test_a_resume_from_text_takes_half_a_character():
    script = stream({"reasoning": "So \ud83c"})
    result = run(script, completion("Hi<|return|>", with_ids=False), owner="sglang")
    assert result.upstream.paths[-1] == "completions"
    assert result.brief[1] == "Hi"


def test_usage_after_a_resume_from_text_does_not_count_the_reasoning_as_prompt():
    request = {"stream_options": {"include_usage": True}}
    result = run(stream({"reasoning": "So."}), completion("Hi<|return|>", False), owner="sglang", request=request)
    before_the_turn = len(result.upstream.requests[1]["prompt"]) - len(tokens(resumed_from(result)))
    assert result.events[-1]["usage"]["prompt_tokens"] == before_the_turn


@pytest.mark.parametrize("spacing", [b",", b", "])
def test_a_long_prompt_that_is_parsed_late_gives_its_tools_its_size_and_a_resume(spacing):
    declared = "namespace functions {\n\ntype moon = () => any;\n\n}"
    prompt = [
        *tokens(f"<|start|>developer<|message|>{declared}<|end|><|start|>user<|message|>{'Go ' * 2500}"),
        *PROMPT,
    ]
    first = chunk({"role": "assistant"}, None, {"prompt_token_ids": []})
    first = first.replace(b": []", b":[]").replace(b"[]", b"[%b]" % spacing.join(b"%d" % id for id in prompt))
    call = CALL.replace("tides", "moon")
    request = {"stream_options": {"include_usage": True}}
    result = run([first, *tapped(THINK + call + "{", FAIL)[1:]], completion("}<|call|>"), request=request, owner="vllm")
    assert result.brief[2] == [("moon", "{}")]
    assert result.upstream.requests[1]["prompt"] == [*prompt, *tokens(THINK + call + "{")]
    assert result.events[-1]["usage"]["prompt_tokens"] == len(prompt)
    assert b"prompt_token_ids" not in result.body
