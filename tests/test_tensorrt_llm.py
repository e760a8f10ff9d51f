"""TensorRT-LLM was read, and not run. These play an imitation of what its source does, in two eras."""

import httpx
import pytest

from tests.support.harness import FINAL, PREAMBLE, THINK, tools
from tests.support.rigs import IMITATION, MOUNTED, Rig, asking, faults, live
from tests.support.servers import proxy

DOUBLED = "<|start|>assistant<|channel|>commentary<|channel|>commentary<|message|>"
RULES = [
    {"when": "[doubled]", "say": f"{THINK}{DOUBLED}It is high tide.<|return|>"},
    {"when": "[preamble]", "say": f"{THINK}{PREAMBLE}Looking.<|end|>{FINAL}High tide.<|return|>"},
    {"when": "[plain]", "say": f"{THINK}{FINAL}High tide.<|return|>"},
]
BOTH_FORMS = pytest.mark.parametrize("stream", [True, False])


@pytest.fixture(scope="module", params=[(), ("--old",)], ids=["new", "old"])
def rig(request, tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("rig"), IMITATION, request.param, rules=RULES) as started:
        yield started


@pytest.fixture(scope="module")
def front(rig):
    with proxy(rig.url) as started:
        yield started


def test_every_live_case(front):
    assert not faults(front.url)


@BOTH_FORMS
def test_a_doubled_commentary_header_with_no_recipient(rig, front, stream):
    assert "<|channel|>" in live.ask(rig.url, asking("[doubled]"))["content"]
    turn = live.ask(front.url, asking("[doubled]", stream=stream))
    assert turn["reasoning"] == "Think."
    assert turn["content"] == "It is high tide."
    assert turn["finish_reason"] == "stop"


@BOTH_FORMS
def test_the_answer_that_it_drops_after_a_preamble(rig, front, stream):
    assert "High tide." not in live.ask(rig.url, asking("[preamble]", tools=tools("tides")))["content"]
    turn = live.ask(front.url, asking("[preamble]", tools=tools("tides"), stream=stream))
    assert turn["content"] == "Looking.\nHigh tide."
    assert turn["finish_reason"] == "stop"


@pytest.mark.parametrize("fields", [{}, {"cache_salt": "tenant-7"}], ids=["completions", "chat"])
def test_a_stream_has_one_id_both_reasoning_fields_the_usage_and_low_effort(rig, front, fields):
    reply = httpx.post(f"{front.url}/v1/chat/completions", json=asking("[plain]", stream=True, **fields))
    assert live.assemble_stream(reply.content)["content"] == "High tide."  # it insists on one id
    assert all(f'"{key}":' in reply.text for key in ("reasoning", "reasoning_content", "completion_tokens"))
    assert "Reasoning: low" in rig.printed("prompt")[-1]["text"]


def test_mounted_on_its_chat_route_raw_harmony_is_routed(tmp_path):
    with Rig(tmp_path, IMITATION, MOUNTED, rules=RULES) as mounted:
        assert live.ask(mounted.url, asking("[doubled]"))["content"] == "It is high tide."
