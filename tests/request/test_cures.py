"""Refusals by hosted providers that can be cured. `conformance/refusals.jsonl` has one of each kind."""

import pytest

from tests.support.harness import Body, Server, call_delta, stream, tools

CALLED = {"role": "assistant", "content": None, "tool_calls": [{"id": "a", "function": {"name": "tides"}}]}
PARTS = {"role": "user", "content": [{"type": "text", "text": "Go."}, {"type": "text", "text": "Now."}]}
A_CALL = stream(call_delta("{}", "tides"), finish="tool_calls")


def refusal(text):
    return Body({"error": {"message": text}}, 400)


def provider(*scripts):
    """It names one fault at a time, and plays the scripts for requests that have none."""
    scripts = list(scripts)

    def play(request):
        if "reasoning" in request:
            return refusal("property 'reasoning' is unsupported")
        if not all(isinstance(entry.get("content"), str) for entry in request["messages"]):
            return refusal("messages.0.content: Input should be a valid string")
        if request.get("tool_choice", "auto") != "auto":
            return refusal("Tool choice must be auto")
        return scripts.pop(0)

    return Server(*[play] * 9, owner="Cerebras")


def test_a_request_with_every_fault_is_cured_of_each():
    server = provider(A_CALL)
    forced = {"tools": tools("moon", "tides"), "tool_choice": {"type": "function", "function": {"name": "tides"}}}
    result = server.ask({"messages": [PARTS, CALLED], "reasoning": {"effort": "max", "exclude": True}, **forced})
    assert result.brief == ("", "", [("tides", "{}")], "tool_calls")
    sent = server.upstream.requests[-1]
    assert [entry["content"] for entry in sent["messages"]] == ["Go.\nNow.", ""]
    assert (sent["reasoning_effort"], sent["tools"]) == ("high", tools("tides"))


def test_a_choice_that_is_no_longer_sent_is_still_enforced():
    server = provider(stream("It is high."), A_CALL)
    assert server.ask({"tools": tools("tides"), "tool_choice": "required"}).brief[1:3] == ("", [("tides", "{}")])
    assert [sent["tool_choice"] for sent in server.upstream.requests] == ["required", "auto", "auto"]


def test_only_a_field_that_is_unknown_is_remembered():
    server = provider(A_CALL, A_CALL, A_CALL)
    effort, forced = {"reasoning": {"effort": "low"}}, {"tools": tools("tides"), "tool_choice": "required"}
    server.ask(effort | {"tools": tools("tides")})
    server.ask(forced)
    del server.upstream.requests[:]
    server.ask(effort | forced)
    assert ("reasoning" in server.upstream.requests[0], server.upstream.requests[0]["tool_choice"]) == (
        False,
        "required",
    )


@pytest.mark.parametrize(
    ("said", "fields"),
    [
        ("This breaks our content policy", {"messages": [PARTS]}),
        ("content: unknown part", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}),
        ("tool_choice names no tool", {"tools": tools("tides"), "tool_choice": {"type": "function", "name": "moon"}}),
    ],
)
def test_what_no_cure_fits_reaches_the_client(said, fields):
    server = Server(refusal(said), owner="Cerebras")
    assert server.ask(fields).error == said
    assert len(server.upstream.requests) == 1
