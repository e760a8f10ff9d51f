"""The Responses API, repaired in place and bridged."""

import pytest

from tests.support import captures
from tests.support.harness import (
    CALL,
    FINAL,
    HEADER_ERROR,
    THINK,
    Body,
    HarmonyError,
    call_delta,
    error_event,
    message,
    stream,
    usage,
)  # fmt: skip
from tests.support.responses import (
    ask,
    assemble_response,
    call_item,
    message_item,
    reasoning_item,
    response_body,
    response_stream,
)  # fmt: skip

RECORDED = captures.load("/responses")
THOUGHT, GOOD = reasoning_item("Think", "."), message_item("Hi", " a <", " b")
SEARCH = {"type": "web_search_call", "action": {"type": "search", "query": "x"}}, None, ()


def bridge(*scripts, **options):
    return ask(*scripts, responses="bridge", **options)


@pytest.fixture(params=[True, False], ids=["streamed", "whole"])
def play(request):
    """Asks in place, with each script given as a list of items."""
    make = response_stream if request.param else response_body

    def play(*turns, status="completed", **options):
        scripts = [make(*turn, status=status, id=f"resp_{n}") for n, turn in enumerate(turns, 1)]
        if any(SEARCH in turn for turn in turns):
            options["request"] = {"tools": [{"type": "web_search"}]}
        return ask(*scripts, streamed=request.param, **options)

    return play


@pytest.mark.parametrize(
    "items", [[THOUGHT, GOOD], [THOUGHT, GOOD, call_item("tides", "{", "}")], [SEARCH, GOOD, GOOD]]
)
def test_a_healthy_response_keeps_its_bytes(play, items):
    result = play(items)
    assert result.body == result.upstream.sent
    assert not result.repairs


@pytest.mark.parametrize(
    ("items", "expected"),
    [
        ([message_item(THINK, FINAL, "Hi", "<|return|>junk")], ("Think.", "Hi", [])),
        ([message_item(THINK, CALL, "{}")], ("Think.", "", [("tides", "{}")])),
        ([message_item(THINK, "Hi")], ("Think.", "Hi", [])),
        ([reasoning_item("Think.", FINAL, "Hi")], ("Think.", "Hi", [])),
        ([THOUGHT, message_item("Hi", "<|return|>")], ("Think.", "Hi", [])),
        ([message_item(THINK), SEARCH, GOOD], ("Think.", "Hi a < b", [])),
        ([THOUGHT, call_item("tides<|channel|>commentary", "{}]")], ("Think.", "", [("tides", "{}")])),
        ([call_item("tides", "{}"), GOOD], ("", "", [("tides", "{}")])),
    ],
)
def test_leaks_become_the_right_items(play, items, expected):
    result = play(items)
    assert assemble_response(result) == (*expected, "completed")
    assert result.repairs


def test_rewritten_items_keep_their_other_fields(play):
    result = play([message_item("Hi<|return|>", phase="commentary"), call_item("tidesjson", "{}", namespace="sea")])
    assert b'"phase":"commentary"' in result.body
    assert b'"namespace":"sea"' in result.body


def test_a_cut_call_never_completes(play):
    result = play([THOUGHT, call_item("tides", '{"a":')], status="incomplete")
    assert assemble_response(result) == ("Think.", "", [], "incomplete")
    assert b'{\\"a' not in result.body


def test_a_cut_call_that_another_follows_never_completes(play):
    result = play([call_item("tides", '{"a":', status="incomplete"), call_item("sun", "{}")])
    assert assemble_response(result)[3] == "failed"
    assert b'{\\"a' not in result.body


def test_a_built_in_tools_work_is_no_answer_and_is_not_done_twice(play):
    result = play([THOUGHT, SEARCH], [GOOD])
    assert assemble_response(result)[3] == "failed"
    assert len(result.upstream.requests) == 1


@pytest.mark.parametrize("item", [message_item("Hello", " world"), call_item("tides", '{"a":', "1}")])
def test_what_only_the_done_event_holds_is_not_lost(item):
    packets = response_stream(item)
    last = max(at for at, packet in enumerate(packets) if b".delta" in packet)
    assert assemble_response(ask(packets[:last] + packets[last + 1 :])) == assemble_response(ask(packets))


def test_numbers_stay_gapless_when_an_item_is_taken_over_in_its_middle():
    thought = reasoning_item(*[" w"] * 6, " `", "<|channel|>", *[" x"] * 40, "`", *[" w"] * 6)
    assert assemble_response(ask(response_stream(thought, GOOD)))[0] == "".join(thought[2])


@pytest.mark.parametrize("limit", range(300, 1500, 150))
def test_the_size_limit_leaves_a_valid_stream(limit):
    packets = response_stream(reasoning_item(*["abcd"] * 30), message_item(*["abcd"] * 30), call_item("tides", "{}"))
    assert assemble_response(ask(packets, max_body_bytes=limit))[3] == "failed"


def test_an_empty_turn_is_retried_into_the_same_response(play):
    result = play([THOUGHT], [THOUGHT, GOOD], request={"max_output_tokens": 100})
    assert assemble_response(result) == ("Think.Think.", "Hi a < b", [], "completed")
    assert result.upstream.requests[1]["max_output_tokens"] == 93
    assert b'"input_tokens":5,"output_tokens":14' in result.body


def test_an_empty_turn_never_completes(play):
    assert assemble_response(play([THOUGHT], [THOUGHT]))[3] == "failed"
    assert assemble_response(play([THOUGHT], request={"max_output_tokens": 7}))[3] == "incomplete"


def test_reasoning_can_be_excluded(play):
    result = play([THOUGHT, GOOD], request={"reasoning": {"exclude": True}})
    assert assemble_response(result) == ("", "Hi a < b", [], "completed")
    assert b"Think" not in result.body


@pytest.mark.parametrize("fault", [HarmonyError(HEADER_ERROR), RuntimeError("boom"), error_event("boom"), b""])
def test_a_fault_at_any_event_gives_the_call_or_response_failed(fault):
    packets = response_stream(THOUGHT, call_item("tides", '{"a"', ":1}"))
    for at in range(1, len(packets)):
        _, _, calls, status = assemble_response(ask([*packets[:at], fault], packets))
        assert calls in ([], [("tides", '{"a":1}')])
        assert status == "failed" or calls


def test_history_in_the_input_is_cleaned():
    leaked = [
        {"role": "assistant", "content": f"{THINK}{FINAL}Hi"},
        {"type": "function_call", "name": "tides<|channel|>x"},
    ]
    sent = ask(response_stream(GOOD), request={"input": leaked}).upstream.requests[0]["input"]
    assert [sent[0]["content"][0]["text"], sent[1]["content"], sent[2]["name"]] == ["Think.", "Hi", "tides"]


@pytest.mark.parametrize("name", RECORDED)
def test_recorded_responses(name):
    capture = RECORDED[name]
    result = captures.replay(capture)
    if "llamacpp" in name or "answer" in name or "tool_call" in name:
        assert result.body == capture["response"].encode()
    elif "dup_to" in name or name == "vllm-0.27.1/responses_double_channel_whole":
        assert assemble_response(result)[2:] == ([], "failed")
    else:
        assert assemble_response(result)[2:] == ([("get_weather", '{"city":"Oslo"}')], "completed")


def test_overlapping_calls_are_kept_apart():
    packets = response_stream(call_item("tides", '{"a":', "1}"), call_item("sun", '{"b":', "2}"))
    mixed = [packets[at] for at in (0, 1, 2, 7, 3, 8, 4, 9, 5, 6, 10, 11, 12)]
    assert assemble_response(ask(mixed))[2] == [("tides", '{"a":1}'), ("sun", '{"b":2}')]


def test_the_bridge_writes_a_turn_with_its_usage():
    streamed = bridge(stream(THINK, "<|channel|>commentary<|message|>Wait.<|end|>", CALL, "{}", used=usage(5, 7)))
    whole = bridge(message(content=f"{THINK}<|channel|>commentary<|message|>Wait.<|end|>{CALL}{{}}"), streamed=False)
    assert (
        assemble_response(streamed) == assemble_response(whole) == ("Think.", "Wait.", [("tides", "{}")], "completed")
    )
    assert streamed.events[-1]["response"]["usage"]["total_tokens"] == whole.json["usage"]["total_tokens"] == 12
    assert streamed.upstream.paths == ["chat/completions"]


def test_the_bridge_recovers_and_reports_as_chat_does():
    assert assemble_response(bridge(stream({"reasoning": "a"}), stream("Hi")))[1:] == ("Hi", [], "completed")
    assert assemble_response(bridge(stream({"reasoning": "a"})))[3] == "failed"
    cut = stream(call_delta('{"a":', "tides"), finish="length")
    assert assemble_response(bridge(cut, tool_calls="stream")) == ("", "", [], "incomplete")


def test_the_bridge_converts_the_whole_request():
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Go."}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Think."}]},
        {"type": "function_call", "call_id": "c1", "name": "tides", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c1", "output": "06:10"},
    ]
    format = {"type": "json_schema", "name": "n", "schema": {"type": "object"}, "strict": True}
    request = {"input": items, "instructions": "Be brief.", "reasoning": {"effort": "low"}, "text": {"format": format}}
    request |= {"tool_choice": {"type": "function", "name": "tides"}, "max_output_tokens": 9, "top_k": 3, "store": True}
    call = {"id": "c1", "type": "function", "function": {"name": "tides", "arguments": "{}"}}
    assert bridge(message(content="Hi"), request=request, streamed=False).upstream.requests[0] == {
        "model": "gpt-oss",
        "stream": False,
        "top_k": 3,
        "max_tokens": 9,
        "reasoning_effort": "low",
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Go."},
            {"role": "assistant", "content": "", "reasoning_content": "Think.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c1", "content": "06:10"},
        ],
        "tools": [{"type": "function", "function": {"name": "tides", "parameters": {"type": "object"}}}],
        "tool_choice": {"type": "function", "function": {"name": "tides"}},
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "n", "schema": {"type": "object"}, "strict": True},
        },
    }


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"previous_response_id": "resp_0"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"input": [{"type": "item_reference", "id": "x"}]}, "input[0].type"),
        ({"tools": [{"type": "file_search"}]}, "tools[0].type"),
        ({"input": [{"role": "user", "content": [{"type": "screenshot"}]}]}, "input[0].content[0].type"),
    ],
)
def test_what_the_bridge_cannot_serve_goes_to_the_upstreams_route(fields, named):
    assert bridge(response_stream(GOOD), request=fields).upstream.paths == ["responses"]
    refused = bridge(Body({"detail": "Not Found"}, 404), request=fields)
    assert refused.status == 400
    assert refused.json["error"]["param"] == named
    assert bridge(Body({"error": {"message": "No response with id resp_0"}}, 404), request=fields).status == 404


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"input": 5}, "input"),
        ({"model": None}, "model"),
        ({"n": 2}, "n"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"input": [{"type": 5}]}, "input[0].type"),
        ({"tool_choice": "sometimes"}, "tool_choice"),
        ({"text": {"format": "json"}}, "text.format"),
        ({"text": {"format": {"type": "yaml"}}}, "text.format.type"),
        ({"input": [{"role": "king", "content": ""}]}, "input[0].role"),
        ({"input": [{"type": "function_call_output", "output": ""}]}, "input[0].call_id"),
        ({"tools": [{"type": "function"}]}, "tools[0].name"),
        ({"max_output_tokens": "many"}, "max_output_tokens"),
        ({"reasoning": {"effort": "bogus"}}, "reasoning.effort"),
        ({"text": {"format": {"type": "json_schema", "name": "n"}}}, "text.format.schema"),
    ],
)
def test_a_malformed_request_gets_a_400_that_names_the_field(fields, named):
    result = bridge(request=fields)
    assert result.status == 400
    assert result.json["error"]["param"] == named
    assert result.upstream.requests == []


def test_the_size_limit_holds_on_the_fast_path():
    result = bridge(stream(*["word "] * 900), max_body_bytes=2000)
    assert assemble_response(result)[3] == "failed"
    assert "max_body_bytes" in result.events[-1]["response"]["error"]["message"]
    assert result.raised is None


def test_a_background_response_is_not_retried(play):
    assert len(play([THOUGHT], [GOOD], request={"background": True}).upstream.requests) == 1


def test_a_budget_spent_on_reasoning_is_incomplete_on_the_bridge_too():
    result = bridge(stream({"reasoning": "Think."}, used=usage(5, 7)), request={"max_output_tokens": 7})
    assert assemble_response(result) == ("Think.", "", [], "incomplete")


def test_only_the_first_call_goes_out_where_the_request_allows_one(play):
    result = play([call_item("tides", "{}"), call_item("sun", "{", "}")], request={"parallel_tool_calls": False})
    assert assemble_response(result) == ("", "", [("tides", "{}")], "completed")


@pytest.mark.parametrize("mode", ["whole", "stream"])
def test_a_leaked_call_in_the_history_keeps_its_arguments_and_its_result(mode):
    arguments = '{"text":"<|end|> closes a message"}'
    history = [
        {"role": "assistant", "content": f"{THINK}{CALL}{arguments}<|call|>"},
        {"type": "function_call_output", "call_id": "theirs", "output": "ok"},
    ]
    sent = ask(response_stream(GOOD), request={"input": history}, tool_calls=mode).upstream.requests[0]["input"]
    assert sent[1]["name"] == "tides"
    assert sent[1]["arguments"] == arguments
    assert sent[1]["call_id"] == "theirs"
    assert sent[2] == history[1]


@pytest.mark.parametrize(
    ("fields", "name", "sent"),
    [
        ({"text": {"format": {"type": "text"}}}, "response_format", None),
        ({"text": {"format": {"type": "json_object"}}}, "response_format", {"type": "json_object"}),
        ({"tool_choice": "required"}, "tool_choice", "required"),
        ({"tool_choice": "auto"}, "tool_choice", "auto"),
    ],
)
def test_the_bridge_converts_the_simple_forms(fields, name, sent):
    assert bridge(stream("{}"), request=fields).upstream.requests[0].get(name) == sent


def test_the_bridge_excludes_reasoning():
    result = bridge(stream({"reasoning": "Think."}, "Hi"), request={"reasoning": {"exclude": True}})
    assert assemble_response(result) == ("", "Hi", [], "completed")


def test_the_bridge_does_not_pass_on_a_200_of_the_chat_route_that_is_no_turn():
    assert bridge(Body({"status": "accepted"})).status == 502


def test_a_call_with_more_events_than_may_wait_still_arrives():
    arguments = ['{"a":"', *"x" * 5000, '"}']
    assert assemble_response(ask(response_stream(call_item("tides", *arguments))))[2] == [("tides", "".join(arguments))]


def test_a_stored_prompt_may_hold_the_tools(play):
    result = play([GOOD, call_item("tides", "{}")], request={"tools": None, "prompt": {"id": "pmpt_1"}})
    assert result.body == result.upstream.sent
    assert result.repairs == set()


def test_cleaning_a_name_in_the_history_leaves_its_arguments_as_they_are():
    call = {"type": "function_call", "call_id": "c", "name": "tides<|channel|>commentary", "arguments": {"a": 1}}
    sent = ask(response_stream(GOOD), request={"input": [call]}).upstream.requests[0]["input"]
    assert sent == [call | {"name": "tides"}]


@pytest.mark.parametrize("streamed", [True, False])
def test_the_bridge_answers_in_the_form_that_the_client_wants(streamed):
    result = bridge(message(content="Hi") if streamed else stream("Hi"), streamed=streamed)
    assert result.body.startswith(b"event:" if streamed else b"{")
    assert assemble_response(result) == ("", "Hi", [], "completed")


@pytest.mark.parametrize(
    ("role", "kind"), [("user", "input_text"), ("developer", "input_text"), ("assistant", "output_text")]
)
def test_the_parts_of_a_message_are_not_glued(role, kind):
    item = {"role": role, "content": [{"type": kind, "text": text} for text in ("12", "34")]}
    result = ask(stream("Hi"), request={"input": [item], "store": False})
    assert result.upstream.requests[0]["messages"][0]["content"] == "12\n34"
