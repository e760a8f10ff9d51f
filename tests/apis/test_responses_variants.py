"""Responses streams as other servers spell them: with events missing, added, unreadable or out of order."""

import json

import pytest

from tests.support.harness import DONE, FINAL, RESPONSES, THINK, Body, event, run, stream, usage
from tests.support.responses import (
    assemble_response,
    call_item,
    message_item,
    reasoning_item,
    response_body,
    response_stream,
)

TIDES = {"type": "function", "name": "tides", "parameters": {"type": "object"}}
THOUGHT, GOOD = reasoning_item("Think", "."), message_item("Hi", " there")
CALLED = call_item("tides", '{"a"', ":1}")
WITH_SEARCH = {"tools": [{"type": "web_search"}]}
SEARCH = {"type": "web_search_call", "action": {"type": "search", "query": "x"}}, None, ()
REFUSAL = {"type": "message", "role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}


def ask(*scripts, request=None, **options):
    request = {"messages": None, "input": "Go.", "tools": [TIDES], **(request or {})}
    return run(*scripts, path=RESPONSES, request=request, **options)


def events_of(*items, **options):
    return [json.loads(packet.partition(b"data: ")[2]) for packet in response_stream(*items, **options)]


def without(events, *endings):
    return [one for one in events if not one["type"].endswith(endings)]


def packets(events):
    return [event({**one, "sequence_number": number}) for number, one in enumerate(events)]


def final_of(result):
    return result.events[-1]["response"]


@pytest.mark.parametrize(
    "missing",
    [
        ("output_item.added", "content_part.added"),
        ("output_item.done",),
        (".delta",),
        (".added", ".delta", "_text.done", "_part.done", "arguments.done"),
    ],
)
def test_nothing_is_lost_where_a_kind_of_event_is_never_sent(missing):
    result = ask(packets(without(events_of(THOUGHT, GOOD), *missing)))
    assert assemble_response(result) == ("Think.", "Hi there", [], "completed")


def test_items_that_only_the_final_response_holds_are_sent():
    result = ask(packets(without(events_of(GOOD, CALLED), ".added", ".delta", ".done")))
    assert assemble_response(result) == ("", "Hi there", [("tides", '{"a":1}')], "completed")


def test_a_final_response_that_contradicts_the_stream_is_mended():
    events = events_of(THOUGHT, GOOD)
    events[-1]["response"]["output"] = []
    result = ask(packets(events))
    assert assemble_response(result) == ("Think.", "Hi there", [], "completed")
    assert result.repairs == {"response_shape"}


def test_an_item_that_is_ended_twice_counts_once():
    events = events_of(THOUGHT, CALLED)
    result = ask(packets([*events[:-1], *events[-3:]]))
    assert assemble_response(result)[2:] == ([("tides", '{"a":1}')], "completed")


def test_events_of_an_unknown_type_pass():
    events = events_of(GOOD)
    sent = packets([*events[:4], {"type": "response.progress"}, *events[4:]])
    sent[2:2] = [event({"type": "gateway.note"}), b": ping\n\n"]
    result = ask([*sent, DONE])
    assert result.body == result.upstream.sent


def test_a_call_with_an_unreadable_event_is_withheld():
    sent = packets(without(events_of(call_item("tides", '{"a":"x', "y", '"}')), "arguments.done"))
    sent[4] = sent[4][:-9] + b"\n\n"
    body = ask(sent).body
    assert b'"response.failed"' in body
    assert b'"type":"function_call"' not in body


def test_a_call_that_is_never_ended_is_withheld():
    events = without(events_of(THOUGHT, call_item("tides", '{"a"')), "arguments.done")
    del events[-2]
    assert assemble_response(ask(packets(events)))[2:] == ([], "failed")


@pytest.mark.parametrize("missing", [(), ("output_item.done",)])
def test_a_built_in_tools_work_alone_is_no_answer(missing):
    result = ask(packets(without(events_of(SEARCH, THOUGHT), *missing)), request=WITH_SEARCH)
    assert final_of(result)["status"] == "failed"
    assert len(result.upstream.requests) == 1


def test_a_refusal_is_an_answer():
    result = ask(response_body((REFUSAL, None, ())), request={"stream": False})
    assert result.body == result.upstream.sent
    assert len(result.upstream.requests) == 1


def test_the_upstreams_own_budget_makes_an_empty_turn_incomplete():
    events = events_of(THOUGHT)
    events[-1]["response"]["max_output_tokens"] = 7
    result = ask(packets(events))
    assert final_of(result)["status"] == "incomplete"
    assert len(result.upstream.requests) == 1


@pytest.mark.parametrize("reason", ["max_output_tokens", "content_filter"])
def test_a_rewritten_response_says_why_it_is_incomplete(reason):
    events = events_of(message_item(THINK, FINAL, "Hi"), status="incomplete")
    events[-1]["response"]["incomplete_details"] = {"reason": reason}
    assert final_of(ask(packets(events)))["incomplete_details"] == {"reason": reason}


def test_a_failed_response_keeps_its_error():
    events = events_of(message_item(THINK), status="failed")
    events[-1]["response"]["error"] = {"code": "server_error", "message": "out of memory"}
    final = final_of(ask(packets(events)))
    assert final["status"] == "failed"
    assert final["error"]["message"] == "out of memory"


def test_a_completed_response_has_no_details_and_keeps_those_of_its_usage():
    used = usage(5, 7) | {"prompt_tokens_details": {"cached_tokens": 4}}
    bridged = final_of(ask(stream("Hi", used=used), responses="bridge"))
    assert bridged["incomplete_details"] is None
    assert bridged["usage"]["input_tokens_details"]["cached_tokens"] == 4
    in_place = final_of(ask(response_stream(message_item(THINK, FINAL, "Hi"))))
    assert in_place["usage"]["output_tokens_details"] == {"reasoning_tokens": 1}


def test_an_unstreamed_body_gives_a_built_in_tools_item_its_place():
    result = ask(response_body(message_item(THINK), SEARCH, GOOD), request={"stream": False, **WITH_SEARCH})
    assert [item["type"] for item in result.json["output"]] == ["reasoning", "web_search_call", "message"]


@pytest.mark.parametrize("status", ["queued", "in_progress", "cancelled"])
def test_a_background_response_that_has_not_finished_passes(status):
    body = Body({"id": "resp_1", "status": status, "output": []})
    result = ask(body, request={"stream": False, "background": True})
    assert result.body == result.upstream.sent
    assert len(result.upstream.requests) == 1


def test_half_a_character_in_each_of_two_deltas_arrives_whole():
    result = ask(response_stream(message_item("\ud83c", "\udf0a")))
    assert final_of(result)["output"][0]["content"][0]["text"] == "🌊"


@pytest.mark.parametrize("make", [response_stream, response_body])
def test_another_models_response_is_claimed_only_by_its_first_text(make):
    request = {"model": "house", "stream": make is response_stream}
    raw = message_item(THINK, FINAL, "Hi")
    assert assemble_response(ask(make(raw), request=request)) == ("Think.", "Hi", [], "completed")
    for items in ([GOOD, raw], [CALLED, raw], [THOUGHT]):
        result = ask(make(*items), request=request)
        assert result.body == result.upstream.sent


def test_an_answer_that_leaked_into_replayed_reasoning_becomes_an_item():
    leaked = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": f"So.{FINAL}Hi"}]}
    sent = ask(response_stream(GOOD), request={"input": [leaked]}).upstream.requests[0]["input"]
    assert sent[0]["content"][0]["text"] == "So."
    assert sent[1] == {"role": "assistant", "content": "Hi"}
