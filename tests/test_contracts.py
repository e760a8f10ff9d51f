"""A turn that breaks its contract is written again from its last header, under the engine's constraint."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import messages, responses
from tests.support.contracts import (
    BREACHES,
    BREST,
    CALL_HEADER,
    FINAL_HEADER,
    LAX,
    NAMED,
    PORT,
    REQUIRED,
    STRICT,
    answering,
    calling,
    json_format,
    tool,
)
from tests.support.harness import (
    CALL,
    DONE,
    FINAL,
    PREAMBLE,
    THINK,
    Body,
    Server,
    call_delta,
    encoding,
    error_event,
    message,
    run,
    stream,
)
from tests.support.schemas import HOSTILE
from tests.support.tapped import FAIL, START, completion, resumed_from, tapped, with_prompt

BOTH_FORMS = pytest.mark.parametrize("streamed", [True, False])
CALLED = [("tides", BREST)]
BODY = completion(BREST + "<|return|>")
ANY_OBJECT = {"response_format": {"type": "json_object"}}


def schema_in(request):
    return request.get("guided_json") or request.get("response_format", {}).get("json_schema", {}).get("schema")


def right_for(request):
    return (BREST, [], "stop") if "response_format" in request else ("", CALLED, "tool_calls")


def as_reasoning(text):
    return f"<|channel|>analysis<|message|>{text}<|end|>{START}" if text else ""


# The constrained resume


@BOTH_FORMS
@pytest.mark.parametrize("name", BREACHES)
def test_only_the_body_is_written_again(name, streamed):
    request, wrote, scrap, cause = BREACHES[name]
    result = run(tapped(wrote), BODY, request=request | {"stream": streamed}, owner="vllm")
    header = FINAL_HEADER if "response_format" in request else CALL_HEADER
    assert result.brief == (f"Think.\n{scrap}".strip(), *right_for(request))
    assert resumed_from(result) == THINK + START + as_reasoning(scrap) + header
    assert schema_in(result.upstream.requests[1]) == PORT
    assert result.reports[0].outcome == "repaired"
    assert result.reports[0].cause == cause


@pytest.mark.parametrize("name", BREACHES)
@pytest.mark.parametrize(
    ("owner", "field"), [("nvidia", "guided_json"), ("sglang", "response_format"), ("tensorrt_llm", "response_format")]
)
def test_each_engine_gets_the_schema_in_its_own_field_also_with_no_ids(owner, field, name):
    request, wrote, scrap, _ = BREACHES[name]
    result = run(stream(wrote), completion(BREST, with_ids=False), request=request, owner=owner)
    first, resume = result.upstream.requests
    assert result.brief == (f"Think.\n{scrap}".strip(), *right_for(request))
    assert schema_in({field: resume[field]}) == PORT
    assert resume.keys().isdisjoint({"guided_json", "response_format", "tools", "tool_choice"} - {field})
    assert f"Think.\n{scrap}".strip() + "<|end|>" in encoding().decode(resume["prompt"])
    assert first.get("response_format") == request.get("response_format")
    assert "guided_json" not in first


@pytest.mark.parametrize("request_", [NAMED, ANY_OBJECT, STRICT])
def test_a_first_generation_stays_on_the_route_that_has_the_engines_grammar(request_):
    result = run(stream(calling(BREST)), request=request_, owner="sglang", source="auto")
    assert result.upstream.paths == ["chat/completions"]


@pytest.mark.parametrize("with_ids", [True, False])
def test_with_several_tools_the_model_writes_the_name(with_ids):
    rest = completion(f"moon <|constrain|>json<|message|>{BREST}<|call|>", with_ids)
    result = run(tapped(answering("Hm.")), rest, request=REQUIRED, owner="vllm")
    assert resumed_from(result).endswith(f"{START}<|channel|>commentary to=functions.")
    assert schema_in(result.upstream.requests[1]) is None
    assert result.brief[1:] == ("", [("moon", BREST)], "tool_calls")


@pytest.mark.parametrize(
    ("request_", "wrote", "header"),
    [
        (NAMED, THINK[:-7], CALL_HEADER),
        (REQUIRED, f"{THINK}{START}<|channel|>commentary to=functions.tides to=", CALL_HEADER),
        (STRICT, f"{THINK}{START}<|channel|>commentary to=functions.tides to=", CALL_HEADER),
        (STRICT, f'{THINK}{CALL}{{"po', CALL_HEADER),
        (json_format(), THINK, FINAL_HEADER),
        (json_format() | LAX, f"{THINK}{START}<|channel|>final ", FINAL_HEADER),
    ],
)
def test_a_parse_error_under_a_contract_is_resumed_under_its_schema(request_, wrote, header):
    result = run(tapped(wrote, FAIL), BODY, request=request_, owner="vllm")
    assert resumed_from(result) == THINK + START + header
    assert schema_in(result.upstream.requests[1]) == PORT
    assert result.brief == ("Think.", *right_for(request_))


def test_no_answer_is_forced_where_a_call_may_have_been_lost():
    result = run(
        tapped(THINK, FAIL), completion(CALL_HEADER + BREST + "<|call|>"), request=json_format() | LAX, owner="vllm"
    )
    assert resumed_from(result) == THINK + START
    assert result.brief[2] == CALLED


def test_an_answer_that_has_begun_to_flow_goes_on_from_its_last_token():
    result = run(
        tapped(f'{THINK}{FINAL}{{"port":', FAIL), completion('"Brest"}<|return|>'), request=json_format(), owner="vllm"
    )
    assert schema_in(result.upstream.requests[1]) is None
    assert result.brief == ("Think.", BREST, [], "stop")


def test_a_cap_on_reasoning_ends_in_the_forced_call():
    result = run(tapped(THINK[:-7] + " So." * 9), BODY, request=NAMED, owner="vllm", max_reasoning_tokens=8)
    assert resumed_from(result).endswith(f"<|end|>{START}{CALL_HEADER}")
    assert result.brief[2] == CALLED


def test_the_result_is_checked_again():
    ignoring = completion('{"port":43}<|call|>')
    result = run(tapped(calling('{"port":42}')), ignoring, BODY, request=STRICT, owner="vllm", retries=2)
    assert (
        resumed_from(result) == THINK + START + as_reasoning('{"port":42}') + as_reasoning('{"port":43}') + CALL_HEADER
    )
    assert result.brief == ('Think.\n{"port":42}\n{"port":43}', "", CALLED, "tool_calls")


@pytest.mark.parametrize("name", BREACHES)
@pytest.mark.parametrize(
    "refusal",
    [
        Body({"error": {"message": "the schema has a feature that is not supported"}}, 400),
        Body({"error": {"message": "no grammar backend"}}, 500),
        [error_event("the grammar cannot be compiled"), DONE],
    ],
)
@pytest.mark.parametrize("with_ids", [True, False])
def test_a_constraint_that_is_refused_is_left_out_of_the_same_resume(refusal, name, with_ids):
    request, wrote, scrap, _ = BREACHES[name]
    first = tapped(wrote) if with_ids else with_prompt(stream(wrote))
    request = request | {"stream_options": {"include_usage": True}}
    result = run(first, refusal, BODY, request=request, owner="vllm")
    unrefused = run(first, BODY, request=request, owner="vllm")
    _, constrained, plain = result.upstream.requests
    assert plain == {key: value for key, value in constrained.items() if key != "response_format"}
    assert result.brief == (f"Think.\n{scrap}".strip(), *right_for(request))
    assert result.events[-1]["usage"] == unrefused.events[-1]["usage"]
    assert result.reports == unrefused.reports


def test_one_clients_refused_schemas_cost_no_other_its_resume():
    def engine(request):
        if "messages" in request:
            return tapped(answering("Hm."))
        return Body({"error": {"message": "bad schema"}}, 400) if "response_format" in request else BODY(request)

    server = Server(*[engine] * 18, owner="vllm")
    assert [server.ask(NAMED).brief[2] for _ in range(6)] == [CALLED] * 6


@pytest.mark.parametrize("wrote", ["", "<|call|>", " "])
@pytest.mark.parametrize("with_ids", [True, False])
def test_a_header_of_ours_alone_is_no_call(wrote, with_ids):
    result = run(tapped(answering("Hm.")), completion(wrote, with_ids), request=NAMED, owner="vllm")
    assert result.brief[1:] == ("Hm.", [], "stop")


@pytest.mark.parametrize("name", ["a<|end|>b", "t" * 300])
def test_a_name_that_no_header_can_hold_is_retried(name):
    request = {"tools": [tool(name)], "tool_choice": "required"}
    result = run(tapped(answering("Hm.")), stream(call_delta(BREST, name)), request=request, owner="vllm")
    assert result.upstream.paths == ["chat/completions"] * 2


# Where there is no resume


@pytest.mark.parametrize("name", sorted(set(BREACHES) - {"no JSON for any tool"}))
def test_without_a_resume_the_turn_is_retried(name):
    request, wrote, _, _ = BREACHES[name]
    again = answering(BREST) if "response_format" in request else calling(BREST)
    assert run(stream(wrote), stream(again), request=request).brief[1:] == right_for(request)


def test_invalid_json_alone_is_not_worth_a_retry():
    for scripts, owner in [([stream(calling("{a}"))], None), ([tapped(calling("{a}")), Body({}, 404)], "vllm")]:
        result = run(*scripts, stream(calling(BREST)), request=LAX, owner=owner)
        assert result.brief == ("Think.", "", [("tides", "{a}")], "tool_calls")
        assert len(result.upstream.requests) == len(scripts)
        assert result.reports[0].cause == "bad_call"


@BOTH_FORMS
@pytest.mark.parametrize("name", sorted(set(BREACHES) - {"no answer under a format"}))
def test_a_breach_that_nothing_recovers_goes_out_as_written_and_is_counted(name, streamed):
    request, wrote, scrap, cause = BREACHES[name]
    result = run(stream(wrote), request=request | {"stream": streamed})
    reasoning, content, calls, _ = result.brief
    assert reasoning == "Think."
    assert (content or calls[0][1]) == scrap
    assert result.reports[0].outcome == "empty"
    assert result.reports[0].cause == cause


@pytest.mark.parametrize("name", BREACHES)
def test_observe_mode_counts_each_breach(name):
    request, wrote, _, cause = BREACHES[name]
    reports = []
    result = run(stream(wrote), request=request, mode="observe", on_report=reports.append)
    assert result.body == b"".join(stream(wrote))
    assert reports[0].cause == cause


@pytest.mark.parametrize(
    ("request_", "script"),
    [
        (STRICT, stream(call_delta('{"port":42}', "tides"), finish="length")),
        (json_format(), stream("In Bre", finish="length")),
    ],
)
def test_a_turn_that_ran_out_of_budget_is_not_judged(request_, script):
    result = run(script, request=request_)
    assert result.brief[3] == "length"
    assert result.brief[1] or result.brief[2]
    assert len(result.upstream.requests) == 1


def test_a_second_choice_is_mended_and_never_generated_again():
    choices = [
        {"index": at, "message": {"content": text}, "finish_reason": "stop"}
        for at, text in enumerate(["No.", f"```\n{BREST}\n```"])
    ]
    result = run(Body({"choices": choices}), request=json_format() | {"n": 2, "stream": False})
    assert [choice["message"]["content"] for choice in result.json["choices"]] == ["No.", BREST]


# Calls


@pytest.mark.parametrize("settings", [{"on_bad_call": "pass"}, {"tool_calls": "stream"}])
def test_invalid_json_can_be_let_pass_but_a_strict_tool_is_still_checked(settings):
    passed = run(tapped(calling("{a}")), BODY, request=LAX, owner="vllm", **settings)
    assert passed.brief[2] == [("tides", "{a}")]
    for name in ("a number for a string", "another tool"):
        request, wrote, _, _ = BREACHES[name]
        assert run(tapped(wrote), BODY, request=request, owner="vllm", **settings).brief[2] == CALLED


def test_a_lax_tools_schema_counts_only_where_bad_calls_are_recovered():
    scripts = tapped(calling('{"port":42}')), BODY
    assert run(*scripts, request=LAX, owner="vllm").brief[2] == [("tides", '{"port":42}')]
    assert run(*scripts, request=LAX, owner="vllm", on_bad_call="recover").brief[2] == CALLED


def parsed_calls(*arguments):
    deltas = [
        {"index": at, "id": f"c{at}", "function": {"name": "tides", "arguments": text}}
        for at, text in enumerate(arguments)
    ]
    return stream(*({"tool_calls": [delta]} for delta in deltas), finish="tool_calls")


def test_no_call_is_lost_beside_a_bad_one():
    both = [("tides", "{a}"), *CALLED]
    assert run(with_prompt(parsed_calls("{a}", BREST)), BODY, request=LAX, owner="vllm").brief[2] == both
    assert run(parsed_calls(BREST, "{a}"), request=LAX).brief[2] == both[::-1]
    retried = run(with_prompt(parsed_calls("{}", BREST)), parsed_calls(BREST, BREST), request=STRICT, owner="vllm")
    assert retried.upstream.paths == ["chat/completions"] * 2
    assert retried.brief[2] == CALLED * 2


def test_text_after_a_held_call_does_not_take_its_place():
    script = stream(call_delta('{"port":42}', "tides"), "The tide is high.", finish="tool_calls")
    assert run(script, request=STRICT).brief[1:] == ("", [("tides", '{"port":42}')], "tool_calls")


def test_a_preamble_that_has_gone_out_does_not_block_the_resume():
    wrote = f'{THINK}{PREAMBLE}Looking.<|end|>{CALL}{{"port":42}}<|call|>'
    assert run(tapped(wrote), BODY, request=STRICT, owner="vllm").brief[1:] == ("Looking.", CALLED, "tool_calls")


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ('{"name":"tides", "port": "Brest"}', BREST),
        ('[{"port":"Brest","name":"functions.tides"}]', BREST),
        (' {"port": "Brest"}\n', '{"port": "Brest"}'),
    ],
)
def test_a_flat_envelope_or_bare_arguments_are_the_forced_call(text, arguments):
    result = run(stream(*text), request=NAMED)
    assert result.brief == ("", "", [("tides", arguments)], "tool_calls")
    assert result.repairs == {"forced_call"}


@pytest.mark.parametrize(
    ("text", "request_"),
    [
        (BREST, REQUIRED),
        ('{"port":42}', NAMED),
        ('{"port":"Brest","height":4}', NAMED),
        ('{"name":"moon","port":"Brest"}', NAMED),
        ('{"name":"tides","error":"No port was given."}', NAMED),
        ('{"type":"function","name":"tides","port":"Brest"}', NAMED),
        ('{"name":"tides","arguments":{"port":42}}', NAMED | STRICT),
        (BREST, NAMED | {"tools": [tool(parameters=PORT | {"$ref": "#/missing"})]}),
    ],
)
def test_json_that_may_be_anything_else_is_no_call(text, request_):
    assert run(stream(text), request=request_).brief[1:] == (text, [], "stop")


def test_a_parameter_called_name_is_no_envelope():
    request = {"tools": [tool(parameters={"properties": {"name": {}, "port": {}}})], "tool_choice": "required"}
    text = '{"name":"tides","port":"Brest"}'
    assert run(stream(text), request=request).brief[2] == [("tides", text)]


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_schema_is_not_enforced(name):
    schema, arguments = HOSTILE[name]
    result = run(stream(CALL, arguments), request={"tools": [tool(parameters=schema, strict=True)]})
    assert result.brief[2] == [("tides", arguments)]
    assert len(result.upstream.requests) == 1


def test_an_engine_is_never_sent_a_schema_that_refers_elsewhere():
    request = {"tools": [tool(parameters=HOSTILE["a reference to a file"][0])]}
    result = run(tapped(calling("{a}")), BODY, request=request, owner="vllm")
    assert schema_in(result.upstream.requests[1]) == {"type": "object"}


@pytest.mark.parametrize("parallel", [True, False])
@pytest.mark.parametrize(
    "cut", [completion('{"port":"Br', finish="length"), lambda r: [*BODY(r)[:2], error_event("boom")]]
)
def test_a_resume_that_is_cut_leaves_the_first_call(cut, parallel):
    result = run(tapped(calling('{"port":42}')), cut, request=STRICT | {"parallel_tool_calls": parallel}, owner="vllm")
    assert result.brief[2:] == ([("tides", '{"port":42}')], "tool_calls")


@pytest.mark.parametrize("cut", [completion('{"po', finish="length"), lambda r: [*BODY(r)[:1], error_event("boom")]])
def test_a_resume_that_is_cut_leaves_the_first_answer(cut):
    result = run(tapped(answering("In Brest.")), cut, request=json_format() | {"stream": False}, owner="vllm")
    assert result.brief[1:] == ("In Brest.", [], "stop")
    assert result.reports[0].outcome != "repaired"


@pytest.mark.parametrize(
    ("script", "finish"),
    [
        (tapped(calling("{}") + CALL + '{"po'), "error"),
        (tapped(calling("{}"), FAIL), "tool_calls"),
        (tapped(calling("{}"), [error_event("boom"), DONE]), "error"),
        ([*stream(call_delta("{}", "tides"), finish=None), error_event("boom")], "error"),
    ],
    ids=["a cut call", "a parse error", "another error", "an error after a parsed call"],
)
def test_a_held_call_is_not_lost_and_hides_no_later_failure(script, finish):
    assert run(script, request=STRICT, owner="vllm", retries=0).brief[2:] == ([("tides", "{}")], finish)


@pytest.mark.parametrize(("request_", "wrote"), [(STRICT, "{}<|call|>"), (json_format(), "Hm.<|return|>")])
def test_a_breach_in_a_resume_does_not_bring_back_the_error_before_it(request_, wrote):
    first = tapped(THINK + (CALL if "tools" in request_ else ""), FAIL)
    assert run(first, completion(wrote), request=request_, owner="vllm").brief[3] in ("stop", "tool_calls")


def test_a_forbidden_tool_gets_no_header():
    first = tapped(f"{THINK}{START}<|channel|>commentary to=functions.tides to=", FAIL)
    result = run(first, completion("Hi."), request=STRICT | {"tool_choice": "none"}, owner="vllm")
    assert resumed_from(result).endswith(FINAL_HEADER)
    assert result.brief[1] == "Hi."


def test_reasoning_on_another_channel_stays_in_the_prompt():
    thought = "<|channel|>commentary<|message|>Think hard.<|end|>"
    result = run(tapped(f"{thought}{FINAL}Hm.<|return|>"), BODY, request=json_format(), owner="vllm")
    assert resumed_from(result) == thought + START + as_reasoning("Hm.") + FINAL_HEADER


@pytest.mark.parametrize("text", ["print(1)", '"it\\\'s"', '{"a":"x\ny"}'])
def test_a_custom_tools_text_is_neither_judged_nor_mended(text):
    custom = {"tools": [{"type": "custom", "custom": {"name": "tides"}}]}
    assert run(tapped(calling(text)), BODY, request=custom, owner="vllm").brief[2] == [("tides", text)]


def test_bare_arguments_may_have_a_name_of_their_own():
    request = {"tools": [tool(parameters={"properties": {"name": {}, "port": {}}})], "tool_choice": "required"}
    text = '{"name":"Paris","port":"Seine"}'
    assert run(stream(text), request=request).brief[2] == [("tides", text)]


def test_a_null_that_the_client_allows_stays():
    request = {"tools": [tool(parameters={"properties": {"port": {"type": "string", "nullable": True}}}, strict=True)]}
    assert run(stream(call_delta('{"port":null}', "tides"), finish="tool_calls"), request=request).reports == []


def test_responses_in_place_keeps_its_order_beside_other_tools():
    searched = {"type": "web_search_call", "status": "completed"}, None, ()
    fields = {"tools": [{"type": "web_search"}], "text": {"format": {"type": "json_object"}}}
    script = responses.response_stream(responses.message_item("Searching."), searched, responses.message_item(BREST))
    assert responses.ask(script, request=fields).body == b"".join(script)


# Answers


@pytest.mark.parametrize("fence", ["```json\n%s\n```", "\n```\r\n%s\r\n```\n", "````JSON %s````", "~~~json\n%s\n~~~"])
def test_one_fenced_value_is_unwrapped(fence):
    for script, streamed in [(stream(*fence % BREST), True), (message(content=fence % BREST), False)]:
        result = run(script, request=json_format() | {"stream": streamed})
        assert result.brief == ("", BREST, [], "stop")
        assert result.repairs == {"fenced_json"}


@pytest.mark.parametrize(
    "text",
    [f"Here:\n```\n{BREST}\n```", f"```\n{BREST}\n```\n```\n{BREST}\n```", '```\n{"port":42}\n```', f"```\n{BREST}"],
)
def test_any_other_fence_has_failed(text):
    assert run(stream(text), stream(BREST), request=json_format()).brief == (text, BREST, [], "stop")


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({}, "true", "the tide"),
        ({}, " -4.5", "4 ports"),
        ({"type": "array"}, "[1]", "{}"),
        ({"type": ["string", "null"]}, "null", "nothing"),
        ({"anyOf": [{"type": "string"}]}, '"a"', "1"),
    ],
)
def test_an_answer_opens_as_its_type_does(schema, right, wrong):
    assert run(stream(*right), request=json_format(schema)).reports == []
    assert run(stream(*wrong), stream(right), request=json_format(schema)).brief[:2] == (wrong, right)


@pytest.mark.parametrize("text", ['{"port":42}', '{"port":', f"{BREST} That is all."])
def test_an_answer_that_has_not_gone_out_must_also_meet_the_schema(text):
    request = json_format() | {"stream": False}
    assert run(message(content=text), message(content=BREST), request=request).brief[:2] == (text, BREST)
    assert run(stream(*text), request=json_format()).brief[1] == text


@pytest.mark.parametrize(
    ("wrote", "answer", "requests"),
    [(BREST, BREST, 1), (f"```json\n{BREST}\n```", BREST, 1), ('{"port":', '{"port":', 1), (None, BREST, 2)],
)
def test_an_answer_is_judged_up_to_the_clients_stop_string(wrote, answer, requests):
    first = stream(wrote, "END and so on.") if wrote else stream('{"port":42}')
    result = run(first, stream(BREST), request=json_format() | {"stream": False, "stop": "END"})
    assert result.brief[1] == answer
    assert len(result.upstream.requests) == requests


@pytest.mark.parametrize(
    "fields", [{"continue_final_message": True}, {"messages": [{"role": "assistant", "content": '{"port":'}]}]
)
def test_an_answer_that_the_client_began_is_not_judged(fields):
    assert run(stream('"Brest"}'), request=json_format() | fields).reports == []


def test_a_refusal_keeps_the_contract():
    script = stream("Sorry.", {"refusal": "No."})
    result = run(script, request=json_format())
    assert result.brief[1] == "Sorry."
    assert len(result.upstream.requests) == 1


def test_a_right_answer_keeps_its_logprobs_where_reasoning_is_excluded():
    scores = {"content": [{"token": BREST, "logprob": -1.0}]}
    body = Body({"choices": [{"message": {"content": BREST}, "logprobs": scores, "finish_reason": "stop"}]})
    request = json_format() | {"stream": False, "include_reasoning": False, "logprobs": True}
    assert run(body, request=request).json["choices"][0]["logprobs"] == scores


def test_excluded_reasoning_does_not_come_back_as_a_scrap():
    result = run(
        tapped(answering("In Brest.")), BODY, request=json_format() | {"include_reasoning": False}, owner="vllm"
    )
    assert result.brief == ("", BREST, [], "stop")


# The other APIs


@BOTH_FORMS
def test_messages(streamed):
    strict = {"tools": [{"name": "tides", "input_schema": PORT, "strict": True}]}
    result = messages.ask(tapped(calling('{"port":42}')), BODY, request=strict, owner="vllm", streamed=streamed)
    assert messages.brief(result)[1:] == ("", [("tides", {"port": "Brest"})], "tool_use")
    formatted = {"tools": None, "output_config": {"format": {"type": "json_schema", "schema": PORT}}}
    result = messages.ask(tapped(answering("In Brest.")), BODY, request=formatted, owner="vllm", streamed=streamed)
    assert messages.brief(result)[1:] == (BREST, [], "end_turn")


@pytest.mark.parametrize(
    ("fields", "wrote", "expected"),
    [
        ({"tools": [responses.TIDES | {"parameters": PORT, "strict": True}]}, calling('{"port":42}'), ("", CALLED)),
        ({"text": {"format": {"type": "json_schema", "name": "out", "schema": PORT}}}, answering("Hm."), (BREST, [])),
    ],
)
def test_responses_bridged_and_in_place(fields, wrote, expected):
    bridged = responses.ask(tapped(wrote), BODY, request=fields | {"store": False}, owner="vllm")
    assert responses.assemble_response(bridged)[1:] == (*expected, "completed")
    right = responses.call_item("tides", BREST) if "tools" in fields else responses.message_item(BREST)
    wrong = responses.call_item("tides", '{"port":42}') if "tools" in fields else responses.message_item("Hm.")
    in_place = responses.ask(responses.response_stream(wrong), responses.response_stream(right), request=fields)
    assert responses.assemble_response(in_place)[1:] == (*expected, "completed")
    healthy = responses.response_stream(right)
    assert responses.ask(healthy, request=fields).body == b"".join(healthy)


# Turns that keep their contract

VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text("a`'\"\\\né🌊<{ "),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["name", "arguments", "a"]), inner),
    max_leaves=8,
)


def schema_of(value):
    if isinstance(value, dict):
        properties = {key: schema_of(inner) for key, inner in value.items()}
        return {"type": "object", "properties": properties, "required": [*value], "additionalProperties": False}
    if isinstance(value, list):
        return {"type": "array", "items": {"anyOf": list(map(schema_of, value))} if value else {}}
    return {"const": value}


@given(
    VALUES,
    st.sampled_from(["answer", "strict", "named", "required", "recover"]),
    st.sampled_from(["parsed", "whole", "tapped"]),
    st.sampled_from([None, 2]),
    st.booleans(),
)
def test_a_turn_that_keeps_its_contract_is_never_changed_or_generated_twice(value, kind, form, indent, is_ascii):
    value = value if kind == "answer" else {"a": value}
    text = json.dumps(value, indent=indent, ensure_ascii=is_ascii)
    offered = {"tools": [tool(parameters=schema_of(value), strict=kind != "recover")]}
    request = {"answer": json_format(schema_of(value)), "named": NAMED | offered, "required": REQUIRED | offered}
    is_call = kind != "answer"
    if form == "tapped":
        script = tapped(calling(text) if is_call else answering(text))
    elif form == "whole":
        call = {"id": "c", "type": "function", "function": {"name": "tides", "arguments": text}}
        script = message(finish="tool_calls", tool_calls=[call], content=None) if is_call else message(content=text)
    else:
        script = stream(call_delta(text, "tides"), finish="tool_calls") if is_call else stream(*text)
    result = run(
        script,
        request=request.get(kind, offered) | {"stream": form != "whole"},
        owner="vllm" if form == "tapped" else None,
        on_bad_call="recover" if kind == "recover" else "auto",
    )
    assert result.brief[1:] == (("", [("tides", text)], "tool_calls") if is_call else (text, [], "stop"))
    assert len(result.upstream.requests) == 1
    assert result.repairs <= {"tapped"}


@pytest.mark.parametrize("arguments", ['{"a":"\\ud83c"}', '{"a":1e999}', '{"a":%s}' % ("9" * 5000)])
def test_json_that_some_parsers_refuse_is_still_json(arguments):
    assert run(stream(call_delta(arguments, "tides"), finish="tool_calls"), request=LAX).reports == []
