"""What is sent when the upstream refuses, and what is learnt from it. No client may spoil anything for another."""

import json

import anyio
import pytest

from harmony_sse import HarmonyMiddleware
from harmony_sse.upstream.host import Forwarder
from tests.support.harness import CHAT, FINAL, RESPONSES, THINK, Body, Upstream, post, request_with, run, stream
from tests.support.responses import message_item, response_stream
from tests.support.tapped import FAIL, completion, tapped

HI = stream("Hi")
GO = {"role": "user", "content": "Go."}
LEAKED = {"role": "assistant", "content": f"{THINK}{FINAL}Hi"}
UNSUPPORTED = "messages.1: property 'reasoning_content' is unsupported"


def refusal(text, status=400, **more):
    return Body({"error": {"message": text, **more}}, status)


def replayed_call(arguments, **more):
    call = {"id": "c", "type": "function", "function": {"name": "python", "arguments": arguments}}
    return {"messages": [GO, {"role": "assistant", "tool_calls": [call], **more}]}


class Server(Forwarder):
    """One middleware, and clients that come one after another."""

    def __init__(self, owner="vllm", **settings):
        self.upstream = Upstream([], owner)
        self.app = HarmonyMiddleware(self, **settings)

    async def __call__(self, scope, receive, send):
        if scope["path"].startswith("/v1/"):
            await self.upstream(scope, receive, send)
        else:
            await self.upstream.play(Body({"detail": "Not Found"}, 404), send)

    def ask(self, *scripts, fields=None, path=CHAT):
        """The requests that the upstream got for it."""
        self.upstream.scripts, self.upstream.requests = list(scripts), []
        self.result = anyio.run(post, self.app, request_with(fields), path)
        return self.upstream.requests

    def taps(self, fields=None):
        return "return_token_ids" in self.ask(HI, fields=fields)[0]

    def resumes(self):
        return "prompt" in self.ask(tapped(THINK, FAIL), completion("Hi<|return|>"))[1]


def test_a_wrong_prefix_teaches_nothing_about_the_right_one():
    server = Server()
    server.ask(path="/chat/completions")
    assert server.taps()
    for number in range(300):
        server.ask(path=f"/{number}/chat/completions")
    server.upstream.owner = None
    assert server.taps()


def test_a_failed_look_up_never_replaces_a_good_one(monkeypatch):
    monkeypatch.setattr("harmony_sse.upstream.discovery._REFRESH_SECONDS", 0)
    server = Server()
    assert server.taps()
    server.upstream.owner = None
    assert [server.taps() for _ in range(3)] == [True] * 3


def test_a_refusal_that_names_no_field_is_not_remembered():
    server = Server()
    assert server.ask(refusal("Invalid request"), HI)[1] == request_with()
    assert server.taps()


def test_one_that_names_the_tap_is_for_that_model_and_for_a_while(caplog, monkeypatch):
    server = Server()
    server.ask(refusal("Unsupported: return_token_ids"), HI)
    assert [server.taps(), server.taps(), server.taps({"model": "gpt-oss-2"})] == [False, False, True]
    assert caplog.text.count("gpt-oss at /v1/ refuses the field that asks for token ids") == 1
    monkeypatch.setattr("harmony_sse.upstream.limits.monotonic", lambda: 1e12)
    assert [server.taps(), server.taps()] == [True, True]
    assert caplog.text.count("no longer") == 1


@pytest.mark.parametrize(
    "own",
    [
        refusal("Input length (140068) exceeds model's maximum context length (131072)."),
        refusal("the request exceeds the available context size"),
        refusal("must be non-negative", param="temperature"),
        Body({"message": "Validation: Max tokens must not exceed 1048576"}, 400),
        refusal("Invalid role: function"),
        refusal("out of memory", 500),
        refusal("return_token_ids", 429),
    ],
)
def test_a_refusal_that_is_plainly_the_requests_own_is_not_sent_twice(own):
    result = run(own, HI, request={"temperature": -1, "max_tokens": 10**7}, owner="vllm")
    assert result.status == own.status
    assert len(result.upstream.requests) == 1


def test_one_clients_history_does_not_switch_off_cleaning():
    server = Server(owner=None)
    assert server.ask(refusal("Bad messages"), HI, fields={"messages": [LEAKED]})[1]["messages"] == [LEAKED]
    assert server.ask(HI, fields={"messages": [LEAKED]})[0]["messages"][0]["content"] == "Hi"


@pytest.mark.parametrize(("status", "left_alone"), [(404, True), (503, True), (400, False), (401, False), (429, False)])
def test_a_route_is_left_alone_only_once_it_has_failed_three_times_running(caplog, status, left_alone):
    server = Server()
    for failures in (2, 2, 3):
        assert server.resumes()
        for _ in range(failures):
            assert len(server.ask(tapped(THINK, FAIL), Body({}, status), HI)) == 3
    assert server.resumes() != left_alone
    assert caplog.text.count("refuses requests to its raw route") == (status == 404)


def test_a_rename_that_the_chat_template_cannot_take_gives_way_to_the_original():
    fields = replayed_call("{}", content="Wait.", reasoning="So.")
    failure = refusal("Cannot pass both content and thinking in an assistant message with tool calls!", 500)
    result = run(failure, HI, request=fields, owner="llamacpp")
    assert result.upstream.requests[1] == request_with(fields)
    assert result.brief[1] == "Hi"
    own = run(failure, HI, request=replayed_call("{}", content="Wait.", reasoning_content="So."), owner="llamacpp")
    assert own.upstream.requests[1] == request_with(replayed_call("{}", content="Wait."))


def test_a_reasoning_field_that_is_not_taken_is_moved_and_remembered():
    server = Server(owner=None)
    fields = {"messages": [GO, {"role": "assistant", "content": "Hi", "reasoning_content": "So."}]}
    cured = {"role": "assistant", "content": "Hi", "reasoning": "So."}
    assert server.ask(refusal(UNSUPPORTED), HI, fields=fields)[1]["messages"][1] == cured
    assert server.ask(HI, fields=fields)[0]["messages"][1] == cured
    assert server.ask(HI, fields={"messages": [LEAKED]})[0]["messages"] == [cured | {"reasoning": "Think."}]


def test_where_neither_field_is_taken_the_reasoning_is_left_out():
    def strict(request):
        keys = [key for key in request["messages"][0] if "reasoning" in key]
        return refusal(f"unknown property '{keys[0]}'") if keys else HI

    server = Server(owner=None)
    sent = server.ask(*[strict] * 4, fields={"messages": [{"role": "assistant", "reasoning_content": "So."}]})
    assert sent[-1]["messages"] == [{"role": "assistant"}]
    assert server.result.brief[1] == "Hi"


def test_a_complaint_about_one_value_of_that_field_is_not_remembered():
    server = Server(owner=None)
    fields = {"messages": [{"role": "assistant", "reasoning_content": "So."}]}
    server.ask(refusal("reasoning_content is longer than 2 characters"), HI, fields=fields)
    assert server.ask(HI, fields=fields)[0] == request_with(fields)


@pytest.mark.parametrize(
    "complaint", ["`messages[1].tool_calls[0].function.arguments` must be a valid JSON object string", "Bad request"]
)
@pytest.mark.parametrize("arguments", ["print(1)", "[1]"])
def test_arguments_that_are_refused_are_wrapped_and_the_tap_is_kept(complaint, arguments):
    result = run(Body({"message": complaint}, 400), HI, request=replayed_call(arguments), owner="nvidia")
    first, second = (request["messages"][1]["tool_calls"][0]["function"] for request in result.upstream.requests)
    assert first["arguments"] == arguments
    assert json.loads(second["arguments"]) == {"input": arguments}
    assert "nvext" in result.upstream.requests[1]
    assert result.brief[1] == "Hi"
    assert result.repairs == {"history"}


def test_a_retry_keeps_the_cure():
    result = run(refusal("invalid tool call arguments"), stream(), HI, request=replayed_call("x"))
    assert result.upstream.requests[2] == result.upstream.requests[1]


@pytest.mark.parametrize(("asked", "sent"), [("none", "low"), ("minimal", "low"), ("xhigh", "high"), ("max", "high")])
def test_an_effort_becomes_the_nearest_that_harmony_has(asked, sent):
    def places(effort):
        template = {"chat_template_kwargs": {"reasoning_effort": effort}}
        return {"reasoning_effort": effort, "reasoning": {"effort": effort}, **template}

    assert run(HI, request=places(asked)).upstream.requests == [request_with(places(sent))]
    assert run(HI, request=places(asked) | {"model": "o3"}).upstream.requests[0]["reasoning_effort"] == asked
    for script, way in ((response_stream(message_item("Hi")), "repair"), (HI, "bridge")):
        request = {"input": "Go.", "reasoning": {"effort": asked}}
        assert f'"{sent}"'.encode() in run(script, request=request, path=RESPONSES, responses=way).upstream.bodies[0]


def test_a_field_that_is_refused_together_with_another_is_not_remembered():
    server = Server()
    server.ask(refusal("return_token_ids is not supported with best_of > 1"), HI, fields={"best_of": 2})
    assert server.taps()
    server.ask(refusal("unknown field `return_token_ids`, expected one of `best_of`"), HI, fields={"best_of": 2})
    assert not server.taps()


def test_responses_remembers_a_refusal_too():
    server = Server(owner=None)
    hi = response_stream(message_item("Hi"))
    thought = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "So."}]}
    fields = {"messages": None, "input": [GO, thought]}
    sent = server.ask(refusal("input.1: type 'reasoning' is unsupported"), hi, fields=fields, path=RESPONSES)
    assert [request["input"] for request in sent] == [[GO, thought], [GO]]
    assert [request["input"] for request in server.ask(hi, fields=fields, path=RESPONSES)] == [[GO]]
    replayed = {"role": "assistant", "reasoning": "So.", "content": "Hi"}
    assert "reasoning" in server.ask(HI, fields={"messages": [replayed]})[0]["messages"][0]


def test_an_effort_that_was_changed_and_refused_goes_again_as_it_came():
    complaint = refusal("reasoning_effort: this model does not think")
    changed = Server(owner=None).ask(complaint, HI, fields={"reasoning_effort": "minimal"})
    assert [request["reasoning_effort"] for request in changed] == ["low", "minimal"]
    assert len(Server().ask(complaint, HI, fields={"reasoning_effort": "low"})) == 1


def test_replayed_arguments_that_are_empty_become_an_empty_object():
    sent = Server(owner=None).ask(refusal("Expecting value: line 1"), HI, fields=replayed_call(" "))
    assert sent[-1]["messages"][1]["tool_calls"][0]["function"]["arguments"] == "{}"


def test_moving_reasoning_does_not_overwrite_what_the_other_field_holds():
    fields = {"messages": [{"role": "assistant", "reasoning_content": "Old.", "reasoning": "New."}]}
    sent = Server(owner=None).ask(refusal(UNSUPPORTED), HI, fields=fields)
    assert sent[-1]["messages"] == [{"role": "assistant", "reasoning": "New."}]


def test_a_tool_gets_an_empty_description_where_the_engine_needs_one():
    said = "1 validation error for ToolDescription\ndescription\n  Input should be a valid string"
    request = {"tools": [{"type": "function", "function": {"name": "tides"}}]}
    result = run(Body({"error": {"message": said}}, 400), stream("Hi"), request=request, owner="vllm")
    second = result.upstream.requests[1]
    assert result.brief[1] == "Hi"
    assert second["tools"][0]["function"]["description"] == ""
    assert second["return_token_ids"] is True
