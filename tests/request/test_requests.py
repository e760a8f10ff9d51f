"""What the upstream is sent."""

import anyio
import pytest

from harmony_sse import HarmonyMiddleware
from tests.support.harness import CALL, FINAL, THINK, Body, Upstream, post, request_with, run, stream, tools

LEAKED = f"{THINK}{FINAL}Hi<|return|>"


def sent(*messages, **options):
    result = run(stream("Hi"), request={"messages": list(messages), "tools": tools("tides")}, **options)
    return result.upstream.requests[0]["messages"]


@pytest.mark.parametrize(
    "body",
    [
        b'{ "model":"gpt-oss", "messages":[], "seed": 1.50 }',
        b"{nope",
        b"[]",
        b"",
        b"\xff",
        b'{"model":"gpt-oss","messages":5,"tools":[7],"n":"x"}',
    ],
)
def test_a_request_that_needs_no_change_keeps_its_bytes(body):
    result = run(Body({"detail": "no"}, 400), request=body)
    assert result.upstream.bodies == [body]
    assert result.status == 400
    assert result.json == {"detail": "no"}


@pytest.mark.parametrize("content", [LEAKED, [{"type": "text", "text": LEAKED}], "analysisThink.assistantfinalHi"])
def test_leaked_history_is_split_into_its_fields(content):
    assert sent({"role": "assistant", "content": content}) == [
        {"role": "assistant", "content": "Hi", "reasoning_content": "Think."}
    ]


def test_a_leaked_call_takes_the_id_of_its_result():
    call = sent({"role": "assistant", "content": CALL + "{}"}, {"role": "tool", "tool_call_id": "c7"})[0]["tool_calls"]
    assert call == [{"id": "c7", "type": "function", "function": {"name": "tides", "arguments": "{}"}}]


def test_tool_names_are_cleaned():
    history = sent({"role": "assistant", "tool_calls": [{"function": {"name": "tides<|channel|>commentary"}}]})
    assert history[0]["tool_calls"][0]["function"]["name"] == "tides"


def test_other_text_is_never_rewritten():
    history = [{"role": role, "content": LEAKED} for role in ("system", "user", "tool")]
    history.append({"role": "assistant", "content": "Write `<|channel|>` first."})
    assert sent(*history) == history


@pytest.mark.parametrize(
    ("owner", "key"), [("llamacpp", "reasoning_content"), ("vllm", "reasoning"), (None, "reasoning")]
)
def test_replayed_reasoning_goes_where_the_engine_reads_it(owner, key):
    assert sent({"role": "assistant", "reasoning": "a"}, owner=owner) == [{"role": "assistant", key: "a"}]


@pytest.mark.parametrize(("second", "tapped_again"), [(stream("Hi"), False), (Body({}, 400), True)])
def test_a_refused_field_is_remembered_only_if_the_original_succeeds(second, tapped_again):
    upstream = Upstream([Body({"message": "Unsupported: return_token_ids"}, 400), second, stream("Hi")], "vllm")
    app = HarmonyMiddleware(upstream)
    statuses = [anyio.run(post, app, request_with()).status for _ in range(2)]
    assert ["return_token_ids" in request for request in upstream.requests] == [True, False, tapped_again]
    assert statuses == [400 if tapped_again else 200, 200]


def test_every_field_of_an_assistant_message_is_cleaned():
    call = {"function": {"name": "tides", "arguments": "{}<|call|>"}}
    [message] = sent({"role": "assistant", "reasoning": LEAKED, "content": None, "tool_calls": [call]})
    assert message["reasoning"] == "Think."
    assert message["content"] == "Hi"
    assert message["tool_calls"][0]["function"]["arguments"] == "{}"


def test_a_message_that_the_model_is_to_continue_stays_as_it_is():
    request = {"messages": [{"role": "assistant", "content": THINK + FINAL}], "continue_final_message": True}
    assert run(stream("Hi"), request=request).upstream.requests == [request_with(request)]
