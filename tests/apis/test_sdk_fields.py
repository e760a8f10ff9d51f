"""What the SDKs' own types allow. A field or a kind that a later SDK adds fails here, until it is given its place."""

import base64
import typing

import pytest
from anthropic.types import beta
from anthropic.types.beta.message_create_params import MessageCreateParamsStreaming
from openai.types import responses as openai
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from prometheus_client import REGISTRY
from typing_extensions import get_type_hints

from harmony_sse.apis.attachments import NO_IMAGE
from tests.support import messages, responses
from tests.support.harness import Body, Server, message, stream, usage

CHAT_FIELDS = {"model", "messages", "stream", "stream_options", "max_tokens", "tools", "tool_choice", "stop", "user"}
CHAT_FIELDS |= {"reasoning_effort", "response_format", "parallel_tool_calls", "temperature", "top_p"}
GO = {"role": "user", "content": "Go."}
MOON = {"type": "function", "name": "moon", "parameters": {}}
NO_FILE = "[An attachment was left out here, as this model can read only text.]"
NOT_FOUND = Body({"detail": "Not Found"}, 404)

MESSAGES_SERVED = {
    "model": "gpt-oss", "max_tokens": 99, "messages": [GO], "stream": True, "system": "Be brief.", "metadata": {},
    "stop_sequences": ["END"], "tools": [messages.TIDES], "tool_choice": {"type": "auto"}, "betas": ["a"],
    "output_config": {"effort": "low", "task_budget": {"total": 9}}, "thinking": {"type": "between_tools"},
    "billing_policy": {"bill_to": "user_profile"}, "cache_control": {"type": "ephemeral"}, "diagnostics": {"a": 1},
    "context_management": {"edits": []}, "fallback_credit_token": "a", "fallbacks": [{"model": "a"}], "speed": "fast",
    "inference_geo": "us", "resumption": {"type": "enabled"}, "server_timeout_minutes": 15, "service_tier": "auto",
    "thread": {"type": "create"}, "user_profile_id": "a", "workspace_id": "a",
}  # fmt: skip
# To ignore one of these would give the client something else than it asked for.
MESSAGES_REFUSED = {
    "container": "a", "mcp_servers": [{"name": "a"}], "compaction": {"type": "summarize"},
    "thread": {"type": "continue", "previous_message_id": "a"}, "resumption": {"type": "enabled", "token": "a"},
}  # fmt: skip
RESPONSES_SERVED = {
    "model": "gpt-oss", "input": "Go.", "instructions": "Be brief.", "stream": True, "store": False, "user": "a",
    "access_programs": {"a": "b"}, "background_options": {"a": "b"}, "image": {"context_compression": "auto"},
    "include": ["reasoning.encrypted_content"], "max_output_tokens": 99, "metadata": {}, "parallel_tool_calls": False,
    "prompt_cache_key": "a", "prompt_cache_options": {"ttl": "30m"}, "prompt_cache_retention": "24h", "top_p": 1,
    "reasoning": {"effort": "low", "context": "auto", "mode": "standard", "summary": "auto"}, "safety_identifier": "a",
    "service_tier": "auto", "storage_routing": {"a": "b"}, "stream_options": {"include_obfuscation": False},
    "temperature": 1, "text": {"format": {"type": "text"}}, "tool_choice": "auto", "tools": [responses.TIDES],
}  # fmt: skip
RESPONSES_REFUSED = {
    "background": True, "context_management": [{"type": "compaction"}], "conversation": "a", "max_tool_calls": 1,
    "moderation": {"model": "a"}, "previous_response_id": "a", "prompt": {"id": "a"}, "top_logprobs": 1,
    "truncation": "auto",
}  # fmt: skip


def strict(request):
    """As Dynamo, which refuses a field that it does not know."""
    unknown = set(request) - CHAT_FIELDS
    return Body({"error": {"message": f"Unsupported: {unknown}"}}, 400) if unknown else stream("Hi.")


def kinds_in(union):
    hints = [get_type_hints(member)["type"] for member in typing.get_args(union) if isinstance(member, type)]
    return {kind for hint in hints for kind in typing.get_args(hint)}


def sent_for_messages(**fields):
    result = messages.ask(strict, request=fields)
    assert messages.brief(result)[1] == "Hi."
    return result.upstream.requests[0]


def sent_for_responses(**fields):
    result = responses.ask(strict, request={"store": False, **fields}, owner="nvidia", tap=False)
    assert responses.assemble_response(result)[1] == "Hi."
    return result.upstream.requests[0]


def names_in(sent):
    return [tool["function"]["name"] for tool in sent.get("tools", ())]


def encoded(data):
    return base64.b64encode(data).decode()


def test_every_field_has_its_place():
    assert set(get_type_hints(MessageCreateParamsStreaming)) == {*MESSAGES_SERVED, *MESSAGES_REFUSED}
    assert set(get_type_hints(ResponseCreateParamsStreaming)) == {*RESPONSES_SERVED, *RESPONSES_REFUSED}
    assert sent_for_messages(**MESSAGES_SERVED)
    assert sent_for_responses(**RESPONSES_SERVED)


@pytest.mark.parametrize("field", MESSAGES_REFUSED)
def test_what_only_anthropic_can_do_is_refused_by_name(field):
    assert messages.ask(NOT_FOUND, request={field: MESSAGES_REFUSED[field]}).error.startswith(field)


@pytest.mark.parametrize("field", RESPONSES_REFUSED)
def test_so_is_what_only_openai_can(field):
    result = responses.ask(NOT_FOUND, request={"store": False, field: RESPONSES_REFUSED[field]})
    assert result.json["error"]["param"] == field


class TestMessages:
    BLOCKS = (
        ({"type": "image", "source": {"type": "url", "url": "a"}}, NO_IMAGE),
        ({"type": "document", "title": "T", "source": {"type": "text", "data": "Tides"}}, "T\nTides"),
        ({"type": "document", "source": {"type": "content", "content": [{"type": "image"}]}}, NO_IMAGE),
        ({"type": "document", "source": {"type": "base64", "data": encoded(b"%PDF-1.4")}}, NO_FILE),
        ({"type": "document", "source": {"type": "file", "file_id": "a"}}, NO_FILE),
        ({"type": "search_result", "title": "T", "source": "S", "content": [{"type": "text", "text": "a"}]}, "T\nS\na"),
        ({"type": "container_upload", "file_id": "a"}, NO_FILE),
        ({"type": "compaction", "content": "So far"}, "So far"),
    )

    def test_every_kind_of_block_has_its_place(self):
        served = {block["type"] for block, _ in self.BLOCKS} | {"text", "thinking", "redacted_thinking", "fallback"}
        served |= {"tool_use", "tool_result", "tool_addition", "tool_removal"}
        others = kinds_in(beta.BetaContentBlockParam) - served
        assert [kind for kind in others if not kind.endswith(("_tool_use", "_tool_result", "_tool_listing"))] == []

    @pytest.mark.parametrize("kind", sorted(kinds_in(beta.BetaThinkingConfigParam)))
    def test_every_kind_of_thinking(self, kind):
        assert sent_for_messages(thinking={"type": kind})

    @pytest.mark.parametrize(("block", "text"), BLOCKS)
    def test_an_attachment_is_its_text_or_a_line(self, block, text):
        content = [{"type": "tool_result", "tool_use_id": "a", "content": [block]}, block]
        sent = sent_for_messages(messages=[{"role": "user", "content": content}])
        assert [entry["content"] for entry in sent["messages"]] == [text, text]

    def test_system_messages_that_pass_or_only_set_the_effort(self):
        def passing(text):
            return {"role": "system", "content": text, "clear_at": "next_user_message"}

        history = [GO, passing("Old."), GO, passing("New."), {"role": "system", "output_config": {"effort": "high"}}]
        sent = sent_for_messages(messages=history, output_config={"effort": "low"})
        assert [entry["content"] for entry in sent["messages"]] == ["Go.", "Go.", "New."]
        assert sent["reasoning_effort"] == "high"

    @pytest.mark.parametrize("is_compacted", [False, True])
    def test_tools_that_a_system_message_adds_and_withdraws(self, is_compacted):
        moon = {"name": "moon", "input_schema": {}, "input_examples": [{"day": 1}]}
        changes = [
            {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": moon}},
            {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "tides"}},
        ]
        compacted = {"role": "assistant", "content": [{"type": "compaction", "content": "a", "tool_changes": changes}]}
        entry = compacted if is_compacted else {"role": "system", "content": changes}
        (tool,) = sent_for_messages(messages=[GO, entry, GO])["tools"]
        assert (tool["function"]["name"], tool["function"]["description"]) == ("moon", 'Example: {"day":1}')

    @pytest.mark.parametrize("streamed", [True, False])
    def test_a_budget_of_0_only_warms_the_cache(self, streamed):
        script = stream({"reasoning": "So"}, finish="length") if streamed else message("length", reasoning="So")
        result = messages.ask(script, streamed=streamed, request={"max_tokens": 0})
        assert messages.brief(result) == ("", "", [], "max_tokens")
        assert result.upstream.requests[0]["max_tokens"] == 1

    def test_usage_has_the_tokens_of_thinking(self):
        used = usage(5, 7) | {"completion_tokens_details": {"reasoning_tokens": 3}}
        got = messages.message_in(messages.ask(stream("Hi.", used=used)))["usage"]
        assert got["output_tokens_details"] == {"thinking_tokens": 3}


class TestResponses:
    PARTS = (
        ({"type": "input_text", "text": "a"}, "a"),
        ({"type": "input_image", "image_url": "a"}, NO_IMAGE),
        ({"type": "input_file", "file_id": "a"}, NO_FILE),
        (
            {"type": "input_file", "filename": "a.pdf", "file_data": "data:application/pdf;base64,AA=="},
            f"a.pdf\n{NO_FILE}",
        ),
        ({"type": "input_file", "file_data": f"data:text/csv;base64,{encoded('潮,1'.encode('utf-8-sig'))}"}, "潮,1"),
        ({"type": "input_file", "file_data": encoded(b"\x89PNG")}, NO_FILE),
        ({"type": "input_file", "file_data": "no base64!"}, NO_FILE),
        ({"type": "input_file", "file_data": "data:text/plain,high%20tide"}, "high tide"),
        ({"type": "input_file", "file_data": f"data:text/csv;base64,{encoded('é,1'.encode('cp1252'))}"}, "\ufffd,1"),
        (
            {"type": "input_file", "file_data": f"data:;charset=UTF-16;base64,{encoded('潮,1'.encode('utf-16'))}"},
            "潮,1",
        ),
        ({"type": "input_audio", "audio_url": "a"}, NO_FILE),
    )

    def test_every_kind_of_part_has_its_place(self):
        assert kinds_in(openai.ResponseInputContentParam) <= {part["type"] for part, _ in self.PARTS}

    @pytest.mark.parametrize(("part", "text"), PARTS)
    def test_an_attachment_is_its_text_or_a_line(self, part, text):
        items = [
            {"role": "user", "content": [part]},
            {"type": "function_call_output", "call_id": "a", "output": [part]},
        ]
        assert [entry["content"] for entry in sent_for_responses(input=items)["messages"]] == [text, text]

    def test_one_that_the_upstreams_own_route_refuses_takes_the_bridge(self):
        items = [{"role": "user", "content": [{"type": "input_image"}]}]
        result = responses.ask(Body({"error": {"message": "no images"}}, 400), stream("Hi."), request={"input": items})
        assert responses.assemble_response(result)[1] == "Hi."

    @pytest.mark.parametrize("kind", ["web_search_preview", "web_search_preview_2025_03_11", "web_search_2025_08_26"])
    def test_web_search_is_left_out_under_any_name(self, kind):
        assert names_in(sent_for_responses(tools=[{"type": kind}, MOON])) == ["moon"]

    def test_allowed_tools(self):
        choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "moon"}]}
        sent = sent_for_responses(tools=[responses.TIDES, MOON], tool_choice=choice)
        assert (names_in(sent), sent["tool_choice"]) == (["moon"], "auto")

    @pytest.mark.parametrize(
        ("change", "names"),
        [
            ({"add": [{"definition": MOON}]}, ["tides", "sky__sun", "moon"]),
            ({"remove": [{"type": "function", "name": "tides"}]}, ["sky__sun"]),
            ({"remove": [{"type": "function", "name": "sun", "namespace": "sky"}]}, ["tides"]),
            ({"replace": [{"reference": {"type": "function", "name": "tides"}}]}, ["tides"]),
            ({"replace": []}, []),
            ({"replace": [{"reference": {"type": "function", "name": "sun", "namespace": "sky"}}]}, ["sky__sun"]),
            ({"remove": [{"type": "namespace", "name": "sky"}]}, ["tides"]),
            ([{"type": "namespace", "name": "sky", "tools": [MOON]}], ["tides", "sky__sun", "sky__moon"]),
        ],
    )
    def test_items_that_change_the_tools_and_the_effort(self, change, names):
        sky = {"type": "namespace", "name": "sky", "description": "", "tools": [{**MOON, "name": "sun"}]}
        update = {"type": "configuration_update", "tools": change, "reasoning": {"effort": "high"}}
        sent = sent_for_responses(input=[{"type": "additional_tools", "role": "developer", "tools": [sky]}, GO, update])
        assert (names_in(sent), sent["reasoning_effort"], sent["messages"]) == (names, "high", [GO])

    def test_a_result_may_name_its_tool_in_place_of_its_call(self):
        call = {"type": "function_call", "name": "moon", "arguments": "{}"}
        result = {"type": "function_call_output", "name": "moon", "output": "Full."}
        items = [GO, call | {"call_id": "a"}, call | {"call_id": "b"}, result | {"call_id": "a"}, result, result]
        *_, answered, spare = sent_for_responses(input=items)["messages"]
        assert (answered["tool_call_id"], spare["content"]) == ("b", "Output of moon:\nFull.")

    def test_in_place_a_tool_that_an_item_adds_is_offered(self):
        items = [{"type": "additional_tools", "role": "developer", "tools": [MOON]}, GO]
        script = responses.response_stream(responses.call_item("moon", "{}"))
        assert responses.ask(script, request={"input": items, "tools": None}).body == b"".join(script)


class TestABuiltInCallThatWasNeverOffered:
    ITEMS = (
        {"type": "code_interpreter_call", "code": "print(1)", "container_id": "auto"},
        {"type": "mcp_call", "name": "python", "server_label": "python", "arguments": "print(1)"},
        {"type": "web_search_call", "action": {"type": "search", "query": "print(1)"}},
    )

    @pytest.mark.parametrize("streamed", [True, False])
    @pytest.mark.parametrize("item", ITEMS, ids=lambda item: item["type"])
    def test_it_is_reasoning_and_the_turn_has_failed(self, item, streamed):
        form = responses.response_stream if streamed else responses.response_body
        first, second = form((item, None, ())), form(responses.message_item("One."), id="resp_2")
        result = responses.ask(first, second, streamed=streamed)
        reasoning, *rest = responses.assemble_response(result)
        assert ("print(1)" in reasoning, rest) == (True, ["One.", [], "completed"])
        assert item["type"].encode() not in result.body
        assert responses.assemble_response(responses.ask(first, streamed=streamed))[3] == "failed"

    def test_one_to_a_declared_function_is_that_call(self):
        item = {**self.ITEMS[1], "name": "tides", "arguments": "{}"}
        result = responses.ask(responses.response_stream((item, None, ())))
        assert responses.assemble_response(result)[2:] == ([("tides", "{}")], "completed")

    def test_one_that_the_upstream_has_run_stays(self):
        script = responses.response_stream(
            ({**self.ITEMS[0], "outputs": [{"type": "logs", "logs": "1"}]}, None, ()), responses.message_item("One.")
        )
        assert [item["type"] for item in responses.output_of(responses.ask(script))] == [
            "code_interpreter_call",
            "message",
        ]


@pytest.mark.parametrize(
    ("path", "fields", "script"),
    [
        ("/v1/messages", {"max_tokens": 9, "container": "a"}, Body({"type": "message"})),
        ("/v1/responses", {"input": "Go.", "store": False, "prompt": {"id": "a"}}, responses.response_body()),
    ],
)
def test_a_request_that_leaves_the_bridge_is_counted_and_logged_once(path, fields, script, caplog):
    def count():
        return REGISTRY.get_sample_value("harmony_sse_unprotected_total", {"reason": "own_route"})

    server = Server(script, script, owner="vllm", retries=0)
    before = count()
    for _ in range(2):
        server.ask({"stream": False, **fields}, path)
    assert count() == before + 2
    assert caplog.text.count(f"own route, which has no tap and no resume, because of its `{list(fields)[-1]}`") == 1
