"""What Codex sends and needs: namespaced and custom tools, phases, and tools that no engine has."""

import json

import pytest

from harmony_sse.apis.attachments import NO_IMAGE
from tests.support.harness import FINAL, PREAMBLE, THINK, Body, message, stream
from tests.support.responses import (
    TIDES,
    ask,
    assemble_response,
    call_item,
    message_item,
    output_of,
    response_body,
    response_stream,
)
from tests.support.tapped import tapped

PATCH = "*** Begin Patch\n+é\n*** End Patch"
APPLY = {"type": "custom", "name": "apply_patch", "format": {"type": "grammar", "syntax": "lark", "definition": "a: b"}}
HARBOUR = {
    "type": "namespace",
    "name": "mcp__harbour",
    "description": "Knows the harbour.",
    "tools": [{**TIDES, "name": "depth"}, {"type": "custom", "name": "note"}],
}
CODEX = {"store": False, "tools": [TIDES, APPLY, HARBOUR], "include": ["reasoning.encrypted_content"]}
SEARCH = {"type": "web_search", "external_web_access": False}
BOTH_FORMS = pytest.mark.parametrize("streamed", [True, False])
CALLS = [
    ("functions.tides", "{}", {"type": "function_call", "name": "tides", "arguments": "{}"}),
    *(
        (name, "{}", {"type": "function_call", "name": "depth", "namespace": "mcp__harbour", "arguments": "{}"})
        for name in ("functions.mcp__harbour__depth", "functions.depth", "mcp__harbour.depth")
    ),
    *(
        ("functions.apply_patch", wrote, {"type": "custom_tool_call", "name": "apply_patch", "input": PATCH})
        for wrote in (json.dumps({"input": PATCH}), PATCH, f'{{"input":"{PATCH}"}}')
    ),
    ("functions.apply_patch", '{"a":1}', {"type": "custom_tool_call", "name": "apply_patch", "input": '{"a":1}'}),
    ("functions.apply_patch", "", {"type": "custom_tool_call", "name": "apply_patch", "input": ""}),
    (
        "functions.mcp__harbour__note",
        "High tide",
        {"type": "custom_tool_call", "name": "note", "namespace": "mcp__harbour", "input": "High tide"},
    ),
]  # fmt: skip


def codex(*scripts, request=None, **options):
    return ask(*scripts, request=CODEX | (request or {}), **options)


def calling(recipient, body):
    return f"{THINK}<|start|>assistant<|channel|>commentary to={recipient}<|message|>{body}<|call|>"


def without_ids(item):
    return {key: value for key, value in item.items() if key not in ("id", "call_id", "status")}


def sent(request, owner=None):
    return codex(stream("Hi"), request=request, owner=owner).upstream.requests[0]


def test_the_model_sees_functions():
    functions = {tool["function"]["name"]: tool["function"] for tool in sent({})["tools"]}
    assert list(functions) == ["tides", "apply_patch", "mcp__harbour__depth", "mcp__harbour__note"]
    assert functions["apply_patch"]["parameters"]["properties"] == {"input": {"type": "string"}}
    assert "lark grammar:\na: b" in functions["apply_patch"]["description"]
    assert "Knows the harbour." in functions["mcp__harbour__depth"]["description"]


@BOTH_FORMS
@pytest.mark.parametrize(("recipient", "body", "item"), CALLS)
def test_the_client_gets_each_call_in_its_own_shape(recipient, body, item, streamed):
    result = codex(tapped(calling(recipient, body)), streamed=streamed, owner="vllm")
    assert without_ids(output_of(result)[-1]) == item
    assert result.upstream.paths == ["chat/completions"]


@pytest.mark.parametrize("play", [response_stream, response_body])
@pytest.mark.parametrize(("recipient", "body", "item"), CALLS)
def test_a_call_that_has_leaked_in_place_gets_its_own_shape(recipient, body, item, play):
    script = play(message_item(calling(recipient, body)))
    assert without_ids(output_of(codex(script, streamed=play is response_stream, responses="repair"))[-1]) == item


def test_in_place_a_call_of_the_right_shape_keeps_its_bytes_and_one_of_the_wrong_is_mended():
    right = response_stream(call_item("depth", "{}", namespace="mcp__harbour"))
    assert codex(right, responses="repair").body == b"".join(right)
    wrong = codex(response_stream(call_item("apply_patch", '{"input":"a"}')), responses="repair")
    assert without_ids(output_of(wrong)[0]) == {"type": "custom_tool_call", "name": "apply_patch", "input": "a"}


def test_a_custom_call_has_its_own_events():
    events = codex(stream(calling("functions.apply_patch", PATCH))).events
    assert [(event["type"], event.get("delta") or event.get("input")) for event in events[-4:-2]] == [
        ("response.custom_tool_call_input.delta", PATCH),
        ("response.custom_tool_call_input.done", PATCH),
    ]


def test_a_custom_call_that_was_cut_is_withheld():
    result = codex(tapped(calling("functions.apply_patch", PATCH).removesuffix("<|call|>")), owner="vllm")
    assert assemble_response(result)[3] == "failed"
    assert b"Begin Patch" not in result.body


def test_a_bare_name_that_two_tools_have_is_not_guessed():
    tools = [HARBOUR, {**HARBOUR, "name": "mcp__river"}]
    assert "namespace" not in output_of(codex(stream(calling("functions.depth", "{}")), request={"tools": tools}))[-1]


def test_tools_that_the_model_could_not_tell_apart_are_left_to_the_upstream():
    tools = [HARBOUR, {**TIDES, "name": "mcp__harbour__depth"}]
    refused = codex(Body({"detail": "Not Found"}, 404), request={"tools": tools})
    assert refused.status == 400
    assert refused.json["error"]["param"] == "tools[1].name"


def test_the_history_has_the_calls_as_the_model_knows_them():
    items = [
        {"type": "function_call", "call_id": "a", "name": "depth", "namespace": "mcp__harbour", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "b", "name": "apply_patch", "input": "é\n"},
        {"type": "function_call_output", "call_id": "a", "output": "4 m"},
        {
            "type": "custom_tool_call_output",
            "call_id": "b",
            "output": [{"type": "input_text", "text": t} for t in "12"],
        },
    ]
    turn, *results = sent({"input": items})["messages"]
    assert [call["function"] for call in turn["tool_calls"]] == [
        {"name": "mcp__harbour__depth", "arguments": "{}"},
        {"name": "apply_patch", "arguments": '{"input":"é\\n"}'},
    ]
    assert [(result["tool_call_id"], result["content"]) for result in results] == [("a", "4 m"), ("b", "1\n2")]


@pytest.mark.parametrize(
    ("choice", "name"),
    [
        ({"type": "custom", "name": "apply_patch"}, "apply_patch"),
        ({"type": "function", "name": "depth", "namespace": "mcp__harbour"}, "mcp__harbour__depth"),
    ],
)
def test_either_kind_can_be_forced(choice, name):
    assert sent({"tool_choice": choice})["tool_choice"]["function"] == {"name": name}


@BOTH_FORMS
def test_a_message_has_its_phase(streamed):
    def phases(text):
        script = stream(text) if streamed else message(content=text)
        return [item.get("phase") for item in output_of(codex(script, streamed=streamed)) if item["type"] == "message"]

    assert phases(f"{THINK}{PREAMBLE}Looking.<|end|><|channel|>commentary to=tides<|message|>{{}}") == ["commentary"]
    assert phases(f"{THINK}{FINAL}Done.") == ["final_answer"]


@pytest.mark.parametrize(("phase", "count"), [("commentary", 1), ("final_answer", 2)])
def test_only_commentary_joins_the_call_that_follows_it(phase, count):
    said = {"role": "assistant", "content": "Looking.", "phase": phase}
    call = {"type": "function_call", "call_id": "a", "name": "tides", "arguments": "{}"}
    assert len(sent({"input": [said, call]})["messages"]) == count


@pytest.mark.parametrize(("owner", "systems"), [("vllm", ["A", "B", "C"]), ("llamacpp", ["A\n\nB\n\nC"])])
def test_no_instruction_is_lost_to_a_template_that_reads_only_the_first(owner, systems):
    items = [{"role": role, "content": text} for role, text in [("developer", "B"), ("user", "Go."), ("system", "C")]]
    messages = sent({"instructions": "A", "input": items}, owner)["messages"]
    assert [entry["content"] for entry in messages if entry["role"] == "system"] == systems


EXTRAS = [
    ({"tools": [TIDES, SEARCH]}, "hosted_tool"),
    ({"tools": [TIDES, {"type": "tool_search", "execution": "client"}]}, "hosted_tool"),
    ({"tools": [TIDES], "input": [{"type": "web_search_call"}, {"role": "user", "content": "Go."}]}, "hosted_tool"),
    ({"tools": [TIDES], "text": {"verbosity": "low"}}, "verbosity"),
]


@pytest.mark.parametrize(("fields", "repair"), EXTRAS)
def test_on_a_known_engine_what_it_lacks_is_left_out(fields, repair):
    result = codex(stream("Hi"), request=fields, owner="llamacpp")
    assert result.upstream.paths == ["chat/completions"]
    assert result.repairs == {repair}
    assert result.upstream.requests == [sent({"tools": [TIDES]}, "llamacpp")]


@pytest.mark.parametrize("way", ["auto", "bridge"])
@pytest.mark.parametrize(("fields", "repair"), EXTRAS)
def test_an_unknown_upstream_is_asked_before_anything_is_left_out(fields, repair, way):
    served = codex(response_stream(message_item("Hi")), request=fields, responses=way)
    assert served.upstream.paths == ["responses"]
    assert served.repairs == set()
    for refusal in (Body({"detail": "Not Found"}, 404), Body({"error": {"message": "unknown tool type"}}, 400)):
        result = codex(refusal, stream("Hi"), request=fields, responses=way)
        assert assemble_response(result)[1] == "Hi"
        assert result.repairs == {repair}
    assert codex(Body({"error": {"message": "slow down"}}, 429), request=fields, responses=way).status == 429


def test_a_call_cannot_be_required_of_tools_that_were_all_left_out():
    request = {"tools": [SEARCH], "tool_choice": "required"}
    assert codex(response_stream(message_item("Hi")), request=request, owner="vllm").upstream.paths == ["responses"]


def test_an_image_in_a_result_becomes_a_line():
    output = [
        {"type": "input_text", "text": "Saved."},
        {"type": "input_image", "image_url": "data:image/png;base64,AA"},
    ]
    result = codex(
        stream("Hi"), request={"input": [{"type": "function_call_output", "call_id": "a", "output": output}]}
    )
    assert result.upstream.requests[0]["messages"][0]["content"].splitlines() == ["Saved.", NO_IMAGE]
    assert result.repairs == {"tool_image"}
