import httpx
import pytest

from tests.support.harness import tokens
from tests.support.rigs import LIVE_FINISHING, asking, faults, live, rigs
from tests.support.servers import proxy

ANALYSIS = "<|channel|>analysis<|message|>"
PASSAGE = " Wait, check the rota once more."
LOOP = PASSAGE * (20_000 // len(tokens(PASSAGE)))
RULES = [
    *({"when": mark, "ends_with": "final<|message|>", "say": "Nobody.<|return|>"} for mark in ("[loop]", "[endless]")),
    {"when": "[loop]", "say": f"{ANALYSIS}Who?{LOOP}", "delay": 0.002},
    {"when": "[endless]", "say": ANALYSIS + "".join(f" Step {n}." for n in range(500)), "delay": 0.002},
]


@rigs(["vllm-0.33.0", "dynamo-1.6.1"], rules=RULES)
class TestFinishing:
    def test_every_live_case(self, rig):
        with proxy(rig.url) as front:
            assert not faults(front.url, LIVE_FINISHING)

    def test_a_loop_is_cancelled_in_the_engine_and_ends_in_the_answer(self, rig):
        with proxy(rig.url) as front:
            turn = live.ask(front.url, asking("[loop]", stream=True))
            assert "loop,resumed" in front.log or "resumed,loop" in front.log
        assert turn["content"] == "Nobody."
        assert turn["finish_reason"] == "stop"
        generated = rig.printed("abort")[-1]["tokens"]
        threshold = len(tokens(f"{ANALYSIS}Who?{LOOP[:32_768]}"))
        print(f"\nSCORE {rig.engine}: a loop was cancelled {generated - threshold} tokens past its threshold")
        assert generated - threshold < 1000

    @pytest.mark.parametrize("stream", [True, False])
    def test_endless_reasoning_ends_in_the_answer_within_the_budget(self, rig, stream):
        with proxy(rig.url, "--answer-reserve", "40") as front:
            turn = live.ask(front.url, asking("[endless]", max_tokens=300, stream=stream))
            counts = httpx.post(f"{front.url}/v1/chat/completions", json=asking("[endless]", max_tokens=300)).json()
        assert turn["content"] == "Nobody."
        assert turn["finish_reason"] == "stop"
        assert 260 <= counts["usage"]["completion_tokens"] <= 300
