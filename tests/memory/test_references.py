"""`item_reference` and `previous_response_id`, and the format in which entries are stored."""

import json
from pathlib import Path

import anyio
import pytest

from harmony_sse.memory import memory
from tests.support.harness import FINAL, RESPONSES, THINK, Body, Server, call_delta, message, stream, tools
from tests.support.responses import TIDES, assemble_response, message_item, reasoning_item, response_stream

KEY = [(b"authorization", b"Bearer a")]
RESULT = {"type": "function_call_output", "call_id": "call_0", "output": "06:10"}
CALLING = stream({"reasoning": "Think."}, call_delta("{}", "tides"), finish="tool_calls")
CALLED = [("user", "Go.", None), ("assistant", "", "Think."), ("tool", "06:10", None)]
SAMPLE = json.loads(Path(__file__).parents[1].joinpath("data/memory-version-1.json").read_text())


def ask(server, script=None, headers=KEY, **fields):
    server.upstream.scripts[:] = [script or stream(THINK, FINAL, "Hi")]
    return server.ask({"messages": None, "input": "Go.", "tools": [TIDES], **fields}, RESPONSES, headers)


def response(result):
    return result.events[-1]["response"]


def history(server):
    return [(m["role"], m["content"], m.get("reasoning_content")) for m in server.upstream.requests[-1]["messages"]]


@pytest.fixture
def server():
    return Server(owner=None, memory="local")


@pytest.mark.parametrize("kind", [{"type": "item_reference"}, {}])
def test_items_are_found_by_their_ids(server, kind):
    first = response(ask(server, CALLING))
    references = [{**kind, "id": item["id"]} for item in first["output"]]
    ask(server, input=[{"role": "user", "content": "Go."}, *references, RESULT])
    assert first["store"] is True
    assert history(server) == CALLED


def test_a_conversation_goes_on_from_any_response_without_its_instructions(server):
    first = response(ask(server, CALLING, instructions="Be brief."))
    second = response(ask(server, input=[RESULT], previous_response_id=first["id"]))
    assert second["previous_response_id"] == first["id"]
    assert history(server) == CALLED
    third = ask(server, message(content="So"), input="More.", previous_response_id=second["id"], stream=False).json
    assert history(server) == [*CALLED, ("assistant", "Hi", "Think."), ("user", "More.", None)]
    ask(server, input="Last.", previous_response_id=third["id"])
    assert len(history(server)) == 7
    ask(server, input=[RESULT], previous_response_id=first["id"])
    assert history(server) == CALLED


@pytest.mark.parametrize(
    ("first", "headers"), [({"store": False}, KEY), ({}, [(b"authorization", b"Bearer b")]), ({}, [])]
)
def test_what_is_not_stored_for_this_key_is_a_400_that_names_it(server, first, headers):
    made = response(ask(server, **first))
    item = made["output"][0]["id"]
    for fields, param, id in [
        ({"previous_response_id": made["id"]}, "previous_response_id", made["id"]),
        ({"input": [RESULT, {"type": "item_reference", "id": item}]}, "input[1].id", item),
    ]:
        refused = ask(server, headers=headers, **fields)
        assert refused.status == 400
        assert refused.json["error"]["param"] == param
        assert id in refused.error
    assert len(server.upstream.requests) == 1


def test_a_response_that_failed_is_not_stored(server):
    failed = response(ask(server, stream("Hi", finish=None)))
    assert failed["store"] is False
    assert ask(server, previous_response_id=failed["id"]).status == 400


def test_a_request_that_needs_the_upstreams_route_keeps_its_references(server):
    fields = {"previous_response_id": "resp_theirs", "tools": [{"type": "code_interpreter"}]}
    assert assemble_response(ask(server, response_stream(message_item("Hi")), **fields))[1] == "Hi"
    assert server.upstream.requests[0]["previous_response_id"] == "resp_theirs"


def test_without_memory_references_are_the_upstreams():
    server = Server(owner=None)
    assert ask(server, Body({"error": {"message": "gone"}}, 404), previous_response_id="r", store=False).error == "gone"


def test_a_small_request_cannot_refer_to_a_huge_one(server, monkeypatch):
    monkeypatch.setattr(memory, "MAX_RECALLED_BYTES", 10_000)
    item = response(ask(server))["output"][0]
    assert ask(server, input=[{"id": item["id"]}] * 500).status == 413


def holding(server, entries):
    store = server.app._shared.memory._store
    anyio.run(store.write, {key: json.dumps(value).encode() for key, value in entries.items()})
    return server


def test_entries_of_version_1_are_read(server):
    holding(server, SAMPLE["entries"])
    ask(server, input=[RESULT], previous_response_id=SAMPLE["response"])
    assert history(server) == CALLED
    ask(server, input=[{"role": "user", "content": "Go."}, *({"id": id} for id in SAMPLE["items"]), RESULT])
    assert history(server) == CALLED
    call = {"id": "call_0", "type": "function", "function": {"name": "tides", "arguments": "{}"}}
    messages = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    server.upstream.scripts.append(stream("Hi"))
    server.ask({"messages": messages, "tools": tools("tides")}, headers=KEY)
    assert history(server) == CALLED[:2]


def test_entries_of_a_later_version_count_as_missing(server):
    holding(server, {key: value | {"version": 2} for key, value in SAMPLE["entries"].items()})
    assert ask(server, previous_response_id=SAMPLE["response"]).status == 400


def test_a_response_from_the_upstreams_own_route_is_continued_there():
    server = Server(owner="vllm", memory="local")
    id = response(ask(server, response_stream(message_item("A")), truncation="auto"))["id"]
    assert assemble_response(ask(server, response_stream(message_item("B")), previous_response_id=id))[1] == "B"
    assert server.upstream.paths == ["responses", "responses"]


@pytest.mark.parametrize(
    ("name", "arguments"), [("patch", "*** Begin"), ("patch", '{"input":"a\nb"}'), ("f", "{}"), ("ns.f", "{}")]
)
def test_reasoning_is_restored_for_a_call_that_the_bridge_respelled(name, arguments):
    namespace = {"type": "namespace", "name": "ns", "tools": [{"type": "function", "name": "f"}]}
    fields = {"tools": [{"type": "custom", "name": "patch"}, namespace], "store": False}
    server = Server(owner="vllm", memory="local", tap=False)
    calling = stream({"reasoning": "Think."}, call_delta(arguments, name), finish="tool_calls")
    call = response(ask(server, calling, **fields))["output"][-1]
    ask(server, input=[{"role": "user", "content": "Go."}, call, RESULT], **fields)
    assert server.upstream.requests[-1]["messages"][1]["reasoning"] == "Think."


def test_the_key_of_reasoning_has_nothing_between_text_parts(server):
    """So version 1 stored it, for chat and for Responses alike."""
    parts = [{"type": "text", "text": text} for text in ("12", "34")]
    server.upstream.scripts[:] = [CALLING]
    server.ask({"messages": [{"role": "user", "content": parts}], "tools": tools("tides")}, headers=KEY)
    call = {"type": "function_call", "call_id": "call_0", "name": "tides", "arguments": "{}"}
    ask(server, input=[{"role": "user", "content": parts}, call, RESULT])
    assert history(server)[:2] == [("user", "12\n34", None), ("assistant", "", "Think.")]


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("limit", [{"max_entry_bytes": 400}, {"max_memory_bytes": 700}])
def test_a_response_that_was_not_stored_says_so(limit, streamed):
    server = Server(owner=None, memory="local", **limit)
    result = ask(server, None if streamed else message(content="Hi"), input="Go. " * 100, stream=streamed)
    made = response(result) if streamed else result.json
    assert made["status"] == "completed"
    assert made["store"] is False


LOST_IN_PLACE = response_stream(reasoning_item("Think."))
RETRIED_IN_PLACE = response_stream(message_item("Hi"), id="resp_2")


def announcing(store, script):
    return [packet.replace(b'"object":', b'"store": %b, "object":' % store) for packet in script]


@pytest.mark.parametrize(
    ("fields", "first", "status"),
    [
        ({"store": True}, LOST_IN_PLACE, "failed"),
        ({}, announcing(b"true", LOST_IN_PLACE), "failed"),
        ({"store": True}, announcing(b"false", LOST_IN_PLACE), "completed"),
    ],
)
def test_a_stream_whose_id_the_upstream_has_stored_is_not_retried(fields, first, status):
    result = Server(first, RETRIED_IN_PLACE, owner=None).ask({"messages": None, "input": "Go.", **fields}, RESPONSES)
    assert assemble_response(result)[3] == status


@pytest.mark.parametrize(("headers", "sent"), [(KEY, "resp_2"), ([], "resp_1")])
def test_where_the_upstream_does_not_say_the_conversation_goes_on_from_the_retry(headers, sent):
    server = Server(LOST_IN_PLACE, RETRIED_IN_PLACE, owner=None)
    made = response(server.ask({"messages": None, "input": "Go."}, RESPONSES, KEY))
    ask(server, RETRIED_IN_PLACE, headers, previous_response_id=made["id"])
    assert made["id"] == "resp_1"
    assert server.upstream.requests[-1]["previous_response_id"] == sent
