"""Anthropic's Messages API."""

import pytest

from harmony_sse.apis.attachments import NO_IMAGE
from tests.support.harness import (
    CALL,
    DONE,
    FINAL,
    PREAMBLE,
    SSE,
    THINK,
    Body,
    HarmonyError,
    call_delta,
    chunk,
    encoding,
    error_event,
    message,
    run,
    stream,
    tokens,
    usage,
)
from tests.support.messages import MESSAGES, TIDES, ask, brief, message_in
from tests.support.tapped import FAIL, completion, tapped

BOTH_FORMS = pytest.mark.parametrize("streamed", [True, False])
NO_ROUTE = Body({"detail": "Not Found"}, 404)
OWN_STREAM = [b'event: message_start\ndata: {"a":"<|channel|>"}\n\n', b"event: message_stop\ndata: {}\n\n"]
USER = {"role": "user", "content": "Go."}
CACHED = {"cache_control": {"type": "ephemeral"}}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def sent(**fields):
    return ask(stream("Hi"), request=fields).upstream.requests[0]


@BOTH_FORMS
def test_a_turn_with_its_usage(streamed):
    wrote = f'{THINK}{PREAMBLE}Looking.<|end|>{CALL}{{"port": "Brest"}}'
    used = usage(50, 7) | {"prompt_tokens_details": {"cached_tokens": 20}}
    result = ask(stream(*wrote, used=used) if streamed else message(content=wrote, used=used), streamed=streamed)
    assert brief(result) == ("Think.", "Looking.", [("tides", {"port": "Brest"})], "tool_use")
    counts = message_in(result)["usage"]
    assert counts["input_tokens"] == 30
    assert counts["cache_read_input_tokens"] == 20
    assert counts["output_tokens"] == 7
    assert result.upstream.paths == ["chat/completions"]
    assert result.reports[0].api == "messages"


@BOTH_FORMS
def test_tap_and_resume_apply(streamed):
    result = ask(tapped(THINK, FAIL), completion(f"{FINAL}Hi.<|return|>"), streamed=streamed, owner="vllm")
    assert brief(result) == ("Think.", "Hi.", [], "end_turn")


@BOTH_FORMS
@pytest.mark.parametrize(
    ("ending", "reason", "sequence"),
    [
        (chunk({}, "length"), "max_tokens", None),
        (chunk({}, "content_filter"), "refusal", None),
        (chunk({}, "stop", stop_reason="<|end|>"), "stop_sequence", "<|end|>"),
        (chunk({}, "stop", matched_stop="<|end|>"), "stop_sequence", "<|end|>"),
        (chunk({}, "stop", matched_stop=200002), "end_turn", None),
    ],
)
def test_stop_reasons(ending, reason, sequence, streamed):
    script = [*stream("Hi", finish=None), ending, DONE]
    got = message_in(ask(script, streamed=streamed, request={"stop_sequences": ["<|end|>"]}))
    assert got["stop_reason"] == reason
    assert got["stop_sequence"] == sequence


@BOTH_FORMS
@pytest.mark.parametrize("arguments", ['{"a":{"b":1}', "[1]", '"a"', '{"a":NaN}', "to Brest"])
@pytest.mark.parametrize("is_parsed", [True, False])
def test_arguments_that_are_no_object_fail_the_turn(arguments, is_parsed, streamed):
    bad = (
        stream(call_delta(arguments, "tides"), finish="tool_calls")
        if is_parsed
        else stream(f"{CALL}{arguments}<|call|>")
    )
    assert brief(ask(bad, stream(CALL + "{}"), streamed=streamed)) == (arguments, "", [("tides", {})], "tool_use")
    failed = ask(bad, bad, streamed=streamed)
    assert brief(failed)[2:] == ([], "error")
    assert 'call to "tides" are no JSON object' in message_in(failed)["error"]["message"]


def test_bad_arguments_of_a_second_call_or_of_one_that_is_none_fail_the_turn():
    assert brief(ask(stream(f"{CALL}{{}}<|call|>{CALL}[<|call|>")))[2:] == ([("tides", {})], "error")
    assert brief(ask(stream(call_delta("print(1)", "python"), finish="tool_calls")))[2:] == ([], "error")


@BOTH_FORMS
@pytest.mark.parametrize(
    "script",
    [stream({"reasoning": "a"}), stream("Hi", finish=None), [*stream("Hi", finish=None), error_event("lost"), DONE]],
)
def test_a_failure_is_never_an_end_turn(script, streamed):
    assert message_in(ask(script, streamed=streamed))["error"]["type"] == "api_error"


@pytest.mark.parametrize(
    ("answer", "kind", "said"),
    [
        (Body({"error": "Unauthorized"}, 401), "authentication_error", "Unauthorized"),
        (Body({"error": {"message": "No such model"}}, 404), "not_found_error", "No such model"),
        (Body({"message": "Slow"}, 429, headers=[(b"retry-after", b"3")]), "rate_limit_error", "Slow"),
        (Body(b"Bad gateway", 502, b"text/plain"), "api_error", "Bad gateway"),
        (Body(b"", 503), "overloaded_error", "the upstream answered 503"),
        (Body({"message": "Context size"}, 400), "invalid_request_error", "prompt is too long: Context size"),
    ],
)
def test_the_upstreams_refusals_take_anthropics_shape(answer, kind, said):
    result = ask(answer)
    assert result.status == answer.status
    assert message_in(result)["error"] == {"type": kind, "message": said}
    assert set(answer.headers) <= set(result.header_list)


def test_a_raised_harmony_error_is_recovered():
    assert brief(ask(HarmonyError("Unknown role: final"), message(content="Hi"), streamed=False))[1] == "Hi"


def test_the_whole_request_is_converted():
    thought = {"type": "thinking", "thinking": "Think.", "signature": ""}
    uses = [{"type": "tool_use", "id": id, "name": "tides", "input": {"port": "Brest"}} for id in "ab"]
    results = [
        text("Go on."),
        {"type": "tool_result", "tool_use_id": "a", "content": "06:10"},
        {"type": "tool_result", "tool_use_id": "b", "content": [text("No"), {"type": "image"}], "is_error": True},
    ]
    turn = [thought, {"type": "redacted_thinking", "data": "x"}, uses[0], text("Looking."), uses[1]]
    calls = [
        {"id": id, "type": "function", "function": {"name": "tides", "arguments": '{"port":"Brest"}'}} for id in "ab"
    ]
    assert sent(
        system="Be brief.",
        messages=[USER, {"role": "assistant", "content": turn}, {"role": "user", "content": results}],
        tool_choice={"type": "tool", "name": "tides", "disable_parallel_tool_use": True},
        output_config={"effort": "max", "format": {"type": "json_schema", "schema": {"type": "object"}}},
        temperature=0.5,
        top_k=3,
    ) == {
        "model": "gpt-oss",
        "messages": [
            {"role": "system", "content": "Be brief."},
            USER,
            {"role": "assistant", "content": "Looking.", "reasoning_content": "Think.", "tool_calls": calls},
            {"role": "tool", "tool_call_id": "a", "content": "06:10"},
            {"role": "tool", "tool_call_id": "b", "content": f"Error: No\n{NO_IMAGE}"},
            {"role": "user", "content": "Go on."},
        ],
        "max_tokens": 1000,
        "tools": [
            {
                "type": "function",
                "function": {"name": "tides", "description": "Tide times.", "parameters": {"type": "object"}},
            }
        ],
        "tool_choice": {"type": "function", "function": {"name": "tides"}},
        "parallel_tool_calls": False,
        "reasoning_effort": "high",
        "response_format": {"type": "json_schema", "json_schema": {"name": "output", "schema": {"type": "object"}}},
        "temperature": 0.5,
        "top_k": 3,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


@pytest.mark.parametrize(("kind", "choice"), [("auto", "auto"), ("any", "required"), ("none", "none")])
def test_each_tool_choice(kind, choice):
    assert sent(tool_choice={"type": kind})["tool_choice"] == choice


def test_a_request_of_the_shape_that_claude_code_sends():
    request = {
        "system": [text("x-anthropic-billing-header: cc_version=1; cch=2;"), text("Be brief.", **CACHED)],
        "messages": [
            {"role": "user", "content": [text("Go.", **CACHED)]},
            {"role": "system", "content": [text("Now.")]},
        ],
        "tools": [{**TIDES, "defer_loading": True}],
        "thinking": {"type": "adaptive", "display": "omitted"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": []},
        "metadata": {"user_id": "u"},
    }
    headers = [(b"x-api-key", b"secret"), (b"anthropic-version", b"2023-06-01")]
    result = ask(tapped(f"{THINK}{FINAL}Hi.<|return|>"), request=request, headers=headers, owner="vllm")
    assert brief(result) == ("Think.", "Hi.", [], "end_turn")
    chat = result.upstream.requests[0]
    assert [(entry["role"], entry["content"]) for entry in chat["messages"]] == [
        ("system", "Be brief."),
        ("user", "Go."),
        ("system", "Now."),
    ]
    assert chat.keys().isdisjoint({"thinking", "context_management", "metadata", "output_config"})
    headers = dict(result.upstream.scopes[0]["headers"])
    assert headers[b"authorization"] == b"Bearer secret"
    assert b"anthropic-version" not in headers


def test_the_clients_own_authorization_stands():
    result = ask(stream("Hi"), headers=[(b"x-api-key", b"a"), (b"authorization", b"Bearer b")])
    assert [value for name, value in result.upstream.scopes[0]["headers"] if name == b"authorization"] == [b"Bearer b"]


def test_with_thinking_disabled_there_is_none_and_little_effort():
    result = ask(stream(THINK, FINAL, "Hi"), request={"thinking": {"type": "disabled"}})
    assert [block["type"] for block in message_in(result)["content"]] == ["text"]
    assert result.upstream.requests[0]["reasoning_effort"] == "low"


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
        ({"messages": [{"role": "user", "content": [{"type": "mcp_tool_result"}]}]}, "messages[0].content[0].type"),
        ({"messages": [USER, {"role": "assistant", "content": "It is"}]}, "messages[1].role"),
        ({"mcp_servers": [{}]}, "mcp_servers"),
    ],
)
def test_what_cannot_be_honoured_goes_to_the_upstreams_route_or_is_named(fields, named):
    served = ask(OWN_STREAM, request=fields, headers=[(b"x-api-key", b"a")])
    assert served.body == b"".join(OWN_STREAM)
    assert served.upstream.paths == ["messages"]
    assert b"authorization" not in dict(served.upstream.scopes[0]["headers"])
    refused = ask(NO_ROUTE, request=fields)
    assert refused.status == 400
    assert message_in(refused)["error"]["message"].partition(":")[0] == named
    own = {"type": "error", "error": {"type": "not_found_error", "message": "No such model"}}
    assert ask(Body(own, 404), request=fields).json == own


def test_an_upstream_with_only_its_own_route_still_serves_it():
    assert ask(NO_ROUTE, OWN_STREAM).body == b"".join(OWN_STREAM)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "king", "content": ""}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages[0].content[0].text"),
        ({"tools": [{"name": "tides"}]}, "tools[0].input_schema"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"tool_choice": {"type": "any"}, "tools": []}, "tool_choice"),
        ({"output_config": {"effort": "some"}}, "output_config.effort"),
        ({"stop_sequences": "END"}, "stop_sequences"),
    ],
)
def test_a_malformed_request_gets_a_400_that_names_the_field(fields, named):
    result = ask(request=fields)
    assert result.status == 400
    assert message_in(result)["error"]["message"].partition(":")[0] == named
    assert not result.upstream.requests


@pytest.mark.parametrize("path", [MESSAGES, f"{MESSAGES}/count_tokens"])
@pytest.mark.parametrize(
    "options", [{"messages": "pass"}, {"mode": "observe"}, {"request": {"model": "claude"}}, {"request": b"to=ada"}]
)
def test_other_traffic_passes(options, path):
    result = run(OWN_STREAM, path=path, **options)
    assert result.body == b"".join(OWN_STREAM)
    assert result.upstream.scopes[0]["path"] == path


def test_held_text_is_covered_by_pings():
    result = ask([b": ping\n\n", *stream(THINK, CALL, "{", "}")], keepalive=1e-9)
    assert result.body.count(b"event: ping") > 1
    assert result.headers[b"content-type"] == SSE
    assert brief(result)[3] == "tool_use"


def test_an_unstreamed_message_has_a_limit():
    assert "max_body_bytes" in ask(stream(*["a" * 100] * 20), streamed=False, max_body_bytes=1000).error


@pytest.mark.parametrize("owner", ["sglang", "llamacpp"])
def test_count_tokens_is_the_size_of_the_rendered_prompt(owner):
    request = {"system": "Be brief.", "output_config": {"effort": "max"}, "max_tokens": None}
    counted = ask(request=request, path=f"{MESSAGES}/count_tokens", owner=owner)
    served = ask(completion(FINAL), request=request | {"max_tokens": 9}, owner=owner, source="completions")
    prompt = served.upstream.requests[0]["prompt"]
    ids = tokens(prompt) if isinstance(prompt, str) else prompt
    assert counted.json == {"input_tokens": len(ids)}
    assert "Be brief." in encoding().decode(ids)
    assert not counted.upstream.requests


def test_count_tokens_without_the_vocabulary_is_left_to_the_upstream(monkeypatch, tmp_path):
    monkeypatch.setenv("TIKTOKEN_ENCODINGS_BASE", str(tmp_path))
    assert ask(Body({"input_tokens": 3}), path=f"{MESSAGES}/count_tokens").json == {"input_tokens": 3}


def test_count_tokens_needs_a_key_that_the_upstream_takes():
    result = ask(path=f"{MESSAGES}/count_tokens", owner=Body({"error": "Unauthorized"}, 401))
    assert result.status == 401
    assert message_in(result)["error"]["type"] == "authentication_error"


@pytest.mark.parametrize("reason", ["repetition", "length", "timeout"])
def test_an_answer_that_the_engine_cut_is_no_end_of_turn(reason):
    assert brief(ask(stream("Hi", finish=reason)))[1:] == ("Hi", [], "max_tokens")


def test_tensorrt_llms_words_for_a_long_prompt_are_known():
    said = "The sum of prompt length (9000), query length (0) should not exceed max_num_tokens (8192)"
    refusal = Body({"object": "error", "message": said, "code": 400}, 400)
    assert ask(refusal).json["error"]["message"] == f"prompt is too long: {said}"
