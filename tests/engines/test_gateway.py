"""Mounted in a gateway before a real engine, we undo none of the gateway's decisions."""

import httpx
import pytest

from tests.conformance import check
from tests.support.gateway import ADDED_TOOL, BANNED, CARD, FORBIDDEN_TOOL, INSTRUCTION, KEY, SECRET, gateway
from tests.support.harness import CHAT, FINAL, THINK, tools
from tests.support.rigs import asking
from tests.support.servers import serving

CALL = "<|start|>assistant<|channel|>commentary to=functions.{} <|constrain|>json<|message|>{{}}<|call|>"
THOUGHT = f"<|channel|>analysis<|message|>It is {SECRET}.<|end|>"
RULES = [
    {"when": "[added]", "say": THINK + CALL.format(ADDED_TOOL)},
    {"when": "[forbidden]", "say": THINK + CALL.format(FORBIDDEN_TOOL)},
    {"when": "[lost]", "say": "<|channel|>analysis<|message|>Think.<|return|>"},
    {"say": f"{THOUGHT}{FINAL}The word is {SECRET} today.<|return|>"},
]
MASKED = ("It is ***.", "The word is *** today.", [])
SGLANG_PARSERS = ("--reasoning-parser", "gpt-oss", "--tool-call-parser", "gpt-oss")
ENGINES = {"vllm-0.33.0": (), "dynamo-1.6.1": (), "sglang-1.0.1": SGLANG_PARSERS}

# The user's text, the headers, and the status or the turn that the gateway decides on.
DECISIONS = {
    "asks for a key": ("Go.", {}, 401),
    "refuses a prompt": (BANNED, KEY, 403),
    "redacts and instructs": (f"My card is {CARD}.", KEY, MASKED),
    "adds a tool": ("[added]", KEY, ("Think.", "", [ADDED_TOOL])),
    "removes a call": ("[forbidden]", KEY, ("Think.", "", [])),
    "blanks the answer": ("[no content]", KEY, (MASKED[0], "", [])),
    "strips the reasoning": ("[no reasoning]", KEY, ("", MASKED[1], [])),
}
# Where no ids come beside the deltas, these look like a turn that the model left empty.
LEAVE_NOTHING = ("removes a call", "blanks the answer")


def outcome(url, text, headers, stream):
    offered = {"tools": tools(FORBIDDEN_TOOL)} if text == "[forbidden]" else {}
    reply = httpx.post(url + CHAT, json=asking(text, stream=stream, **offered), headers=headers, timeout=30)
    assert SECRET not in reply.text
    if reply.status_code != 200:
        return "error" if reply.status_code == 502 else reply.status_code
    turn = (check.assemble_stream if stream else check.assemble_json)(reply.content)
    if turn["finish_reason"] == "error":
        return "error"
    assert turn["finish_reason"] == ("tool_calls" if turn["tool_calls"] else "stop")
    return turn["reasoning"], turn["content"], [call["name"] for call in turn["tool_calls"]]


def check_every_prompt(rig):
    for prompt in rig.printed("prompt"):
        assert (INSTRUCTION in prompt["text"]) == 1
        assert (ADDED_TOOL in prompt["text"]) == 1
        assert (CARD in prompt["text"]) == 0


@pytest.fixture(scope="class")
def mounted(rig):
    with serving(gateway(rig.url, is_mounted=True)) as url:
        yield url


@pytest.mark.parametrize(
    "rig", [{"engine": e, "flags": flags, "rules": RULES} for e, flags in ENGINES.items()], indirect=True, ids=ENGINES
)
@pytest.mark.parametrize("stream", [True, False])
class TestInAGateway:
    @pytest.mark.parametrize("decision", DECISIONS)
    def test_its_decision_stands(self, rig, mounted, decision, stream):
        text, headers, decided = DECISIONS[decision]
        if rig.engine.startswith("sglang") and decision in LEAVE_NOTHING:
            decided = "error"
        assert outcome(mounted, text, headers, stream) == decided
        check_every_prompt(rig)

    def test_a_recovery_goes_through_it_too(self, rig, mounted, stream):
        before = len(rig.printed("prompt"))
        httpx.post(mounted + CHAT, json=asking(f"[lost] {CARD}", stream=stream), headers=KEY, timeout=30)
        assert len(rig.printed("prompt")) == before + 2
        check_every_prompt(rig)
