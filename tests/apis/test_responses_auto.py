"""Which route serves a Responses request, and what Open Responses asks of the result."""

import pytest

from tests.support.harness import Body, message, stream
from tests.support.responses import TIDES, ask, assemble_response, message_item, reasoning_item, response_stream

NO_ROUTE = Body({"detail": "Not Found"}, 404)
OWN, CHAT = "responses", "chat/completions"
REQUIRED = """id object created_at completed_at status incomplete_details model previous_response_id instructions output
error tools tool_choice truncation parallel_tool_calls text top_p presence_penalty frequency_penalty top_logprobs
temperature reasoning usage max_output_tokens max_tool_calls store background service_tier metadata safety_identifier
prompt_cache_key"""


def either(request):
    return response_stream(message_item("Hi")) if "input" in request else stream("Hi")


def refusal(text, status=400):
    return Body({"error": {"message": text}}, status)


@pytest.mark.parametrize(
    ("fields", "settings", "route"),
    [
        ({"store": False}, {}, CHAT),
        ({}, {}, OWN),
        ({"store": True}, {}, OWN),
        ({"store": False, "model": "other"}, {}, OWN),
        ({"store": False, "background": True}, {}, OWN),
        ({"store": False, "reasoning": {"effort": "new"}}, {}, OWN),
        ({"store": False}, {"responses": "repair"}, OWN),
        ({"store": False}, {"mode": "observe"}, OWN),
        ({"store": True}, {"responses": "bridge"}, CHAT),
    ],
)
def test_what_needs_nothing_stored_is_bridged(fields, settings, route):
    result = ask(either, request=fields, **settings)
    assert assemble_response(result)[1] == "Hi"
    assert result.upstream.paths == [route]


@pytest.mark.parametrize("missing", [NO_ROUTE, Body(b"Method Not Allowed", 405, b"text/plain")])
def test_an_upstream_with_no_such_route_gains_one(missing):
    result = ask(missing, either)
    assert assemble_response(result)[1] == "Hi"
    assert result.upstream.paths == [OWN, CHAT]
    assert ask(missing, either, responses="repair").status == missing.status
    assert ask(missing, either, request={"model": "other"}).status == missing.status


@pytest.mark.parametrize(("fields", "named"), [({"background": True}, "background"), ({"input": 5}, "input")])
def test_what_cannot_be_bridged_is_named_where_the_upstream_has_no_route(fields, named):
    result = ask(NO_ROUTE, request=fields)
    assert result.status == 400
    assert result.json["error"]["param"] == named


@pytest.mark.parametrize("answer", [refusal("No such model", 404), refusal("bad input"), refusal("down", 500)])
def test_a_refusal_stands_where_the_upstream_has_the_route(answer):
    result = ask(answer, either)
    assert result.status == answer.status
    assert result.upstream.paths == [OWN]


@pytest.mark.parametrize("answer", [NO_ROUTE, refusal("unknown field `seed`"), refusal("not for this key", 403)])
def test_the_bridge_never_costs_a_request_that_the_own_route_would_serve(answer):
    result = ask(answer, either, request={"store": False, "seed": 1})
    assert assemble_response(result)[1] == "Hi"
    assert result.upstream.paths == [CHAT, OWN]
    assert ask(answer, either, responses="bridge").status == answer.status


def test_where_both_refuse_the_client_hears_what_chat_said():
    assert ask(refusal("bad seed"), refusal("no namespaces"), request={"store": False}).error == "bad seed"
    assert ask(NO_ROUTE, refusal("no namespaces"), request={"store": False}).error == "no namespaces"


def test_a_context_that_is_too_long_is_not_sent_twice():
    assert ask(refusal("the context length is 8"), either, request={"store": False}).upstream.paths == [CHAT]


@pytest.mark.parametrize("streamed", [True, False])
def test_a_bridged_response_has_every_key_of_open_responses(streamed):
    schema = {"type": "json_schema", "name": "n", "schema": {}}
    request = {"store": False, "text": {"format": schema}, "reasoning": {"effort": "low"}, "temperature": 0}
    result = ask(stream("{}") if streamed else message(content="{}"), request=request, streamed=streamed)
    responses = [event["response"] for event in result.events if "response" in event] if streamed else [result.json]
    for response in responses:
        assert set(REQUIRED.split()) <= response.keys()
        assert response["tools"] == [{**TIDES, "description": None, "strict": None}]
        assert response["text"] == {"format": {**schema, "description": None, "strict": False}}
        assert response["reasoning"] == {"effort": "low", "summary": None}
        assert response["temperature"] == 0
    assert [bool(response["completed_at"]) for response in responses] == [False, False, True][-len(responses) :]


@pytest.mark.parametrize("deltas", [["Think", "."], ["a "] * 40])
def test_open_responses_name_for_a_reasoning_delta_is_reasoning(deltas):
    packets = response_stream(reasoning_item(*deltas), message_item("Hi"))
    packets = [packet.replace(b"response.reasoning_text.", b"response.reasoning.") for packet in packets]
    result = ask(packets)
    assert result.body == b"".join(packets)
    assert result.reports == []
