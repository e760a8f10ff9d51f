"""Anthropic's SDK on /v1/messages, with its own requests and with requests of Claude Code's shape."""

import anthropic
import pytest

from tests.clients.recipes.tasks import ANSWER, PORTS, TIDES
from tests.support.rigs import LIVE, expected, live

STREAMED_OR_NOT = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
TOOL = {"name": "tide_times", "input_schema": {"type": "object", "properties": {"port": {"type": "string"}}}}
CACHED = {"cache_control": {"type": "ephemeral"}}
CLAUDE_CODE = {
    "system": [
        {"type": "text", "text": "x-anthropic-billing-header: cc_version=2.1.358;"},
        {"type": "text", "text": "Help with the tides.", **CACHED},
    ],
    "tools": [TOOL, {**TOOL, "name": "moon_phase", "defer_loading": True}],
    "thinking": {"type": "adaptive", "display": "omitted"},
    "output_config": {"effort": "high"},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    "metadata": {"user_id": "someone"},
}


def ask(route, stream, **request):
    request = {"model": "gpt-oss", "max_tokens": 4096, **request}
    if not stream:
        return route.create(**request)
    with route.stream(**request) as events:
        return events.get_final_message()


def text_of(reply):
    return "".join(block.text for block in reply.content if block.type == "text")


def loop(route, stream, messages, **request):
    """The ports that the tool ran with, and the answer."""
    ports = []
    while (reply := ask(route, stream, messages=messages, **request)).stop_reason == "tool_use" and len(ports) < 6:
        (call,) = [block for block in reply.content if block.type == "tool_use"]
        ports.append(call.input["port"])
        result = {"type": "tool_result", "tool_use_id": call.id, "content": f"{ports[-1]}: 06:10"}
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
    return ports, text_of(reply)


def client(stage):
    return anthropic.Anthropic(base_url=stage.proxy.url, api_key="none", max_retries=0)


@STREAMED_OR_NOT
def test_a_tool_loop(stage, stream):
    messages = [{"role": "user", "content": TIDES[0].cue}]
    assert loop(client(stage).messages, stream, messages, tools=[TOOL]) == (PORTS, ANSWER)
    stage.check(TIDES)


def test_a_tool_loop_in_claude_codes_shape(stage):
    (exports,) = stage.recipe("Claude Code")
    env = dict(line.split("=", 1) for line in stage.run("sh", "-ec", exports + "env").splitlines())
    sdk = anthropic.Anthropic(base_url=env["ANTHROPIC_BASE_URL"], api_key=env["ANTHROPIC_API_KEY"], max_retries=0)
    messages = [
        {"role": "user", "content": [{"type": "text", "text": TIDES[0].cue, **CACHED}]},
        {"role": "system", "content": "Be brief."},
    ]
    assert loop(sdk.beta.messages, True, messages, model=env["ANTHROPIC_MODEL"], **CLAUDE_CODE) == (PORTS, ANSWER)
    stage.check(TIDES)


@STREAMED_OR_NOT
def test_every_live_case_whose_arguments_are_an_object(stage, stream):
    route = client(stage).messages
    cases = [case for case in LIVE if all(isinstance(call["arguments"], dict) for call in expected(case)[1])]
    for case in cases:
        tools = [{**TOOL, "name": name} for name in case.get("request", {}).get("tools", [])]
        messages = [{"role": "user", "content": live.prompt_of(case)}]
        reply = ask(route, stream, messages=messages, tools=tools or anthropic.omit)
        calls = [{"name": block.name, "arguments": block.input} for block in reply.content if block.type == "tool_use"]
        thinking = "".join(block.thinking for block in reply.content if block.type == "thinking")
        assert (text_of(reply), calls) == expected(case), case["id"]
        assert reply.stop_reason == ("tool_use" if calls else "end_turn"), case["id"]
        assert case["expect"].get("reasoning", "") in thinking and "<|" not in thinking, case["id"]
    print(f"\n{stage.rig.engine}: {len(cases)} of {len(LIVE)} live cases apply, and all are right")
