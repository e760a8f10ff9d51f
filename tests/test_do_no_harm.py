"""Wherever an engine alone gave what the model wrote, the client gets the same from us, in one generation."""

import json

import pytest

from harmony_sse.cli.display import assemble
from tests.support import captures, corpus
from tests.support.harness import comparable, run, tokens

OWNERS = {"vllm": "vllm", "dynamo": "nvidia", "sglang": "sglang", "ollama": "library", "llamacpp": "llamacpp"}
ID_FIELDS = ("return_token_ids", "nvext")


def turn_in(body):
    seen = assemble(body)
    return seen.reasoning, seen.content, comparable(seen.tool_calls), seen.error


def is_unharmed_by_its_engine(capture):
    """The reference parser says what the model wrote. A call with no tools, or with no JSON, is of no use."""
    wrote = corpus.read_with_openai_harmony(tokens(capture["model_wrote"]), strict=True)
    if wrote is None or capture["request"].get("n"):
        return False
    reasoning, answer, calls = wrote
    calls = comparable([{"name": name, "arguments": arguments} for name, arguments in calls])
    is_usable = bool(answer or calls) and all(isinstance(call["arguments"], dict) for call in calls)
    is_well_formed = capture["model_wrote"].count("<|channel|>") == capture["model_wrote"].count("<|end|><|start|>") + 1
    has_stray_commentary = "commentary<|message|>" in capture["model_wrote"] and not (reasoning and calls)
    if has_stray_commentary or (calls and not capture["request"].get("tools")):
        return False
    return is_usable and is_well_formed and turn_in(capture["response"].encode()) == (reasoning, answer, calls, None)


CHAT = captures.load("/chat/completions")
HEALTHY = [name for name, capture in CHAT.items() if is_unharmed_by_its_engine(capture)]


def without_ids(response):
    """The same engine, where it ignores the request for ids."""
    return response.replace('token_ids"', 'unknown"')


def test_every_engine_has_such_captures():
    assert {name.partition("/")[0] for name in HEALTHY} == {name.partition("/")[0] for name in CHAT}
    assert len(HEALTHY) > 200


@pytest.mark.parametrize("way", ["as recorded", "ids asked for by us", "ids ignored", "engine unknown"])
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_turn_arrives_as_it_would_have(name, way):
    capture = dict(CHAT[name])
    request = capture["request"]
    if way != "as recorded":
        request = {key: value for key, value in request.items() if key not in ID_FIELDS}
    if way == "ids ignored":
        capture["response"] = without_ids(capture["response"])
    owner = None if way == "engine unknown" else OWNERS[name.partition("-")[0]]
    result = run(captures.script_of(capture), request=json.dumps(request).encode(), owner=owner)
    assert turn_in(result.body) == turn_in(capture["response"].encode())
    assert result.turn["finish_reason"] == ("tool_calls" if assemble(result.body).tool_calls else "stop")
    assert len(result.upstream.requests) == 1
