import re

import httpx
import pytest

from tests.support import histories
from tests.support.harness import FINAL, THINK
from tests.support.rigs import ANY_PROMPT, Rig, asking, check_the_bridge, doctor, live, rigs, score
from tests.support.servers import ROOT, proxy, wait_for

SGLANG = ["sglang-1.0.1"]
PARSERS = ("--reasoning-parser", "gpt-oss", "--tool-call-parser", "gpt-oss")
RULES = [
    *ANY_PROMPT,
    {"when": "[slow]", "say": FINAL + "word " * 500, "delay": 0.05},
    {"when": "[spelled]", "say": f"{THINK}{FINAL}Stop at the capital of Norway.<|return|>"},
]
TEMPLATE = (
    "<|start|>system<|message|>House rules. Reasoning: {{ reasoning_effort }}<|end|>"
    "{% for m in messages %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endfor %}<|start|>assistant"
)


def check_every_case_and_the_doctor(label, rig):
    assert score(f"sglang-1.0.1 {label}, alone", rig.url)
    with proxy(rig.url) as front:
        assert not score(f"sglang-1.0.1 {label}, proxied", front.url)
        log = front.log
    result = doctor(rig.url)
    assert result.returncode == 0, result.stdout
    return log


@rigs(SGLANG, flags=PARSERS, rules=RULES)
class TestWithParsers:
    def test_every_live_case(self, rig):
        check_every_case_and_the_doctor("with parsers", rig)

    def test_every_live_case_over_the_bridge(self, rig):
        with proxy(rig.url, "--responses", "bridge") as front:
            check_the_bridge(front.url)

    @pytest.mark.parametrize("stream", [True, False])
    def test_a_stop_string_is_not_delivered(self, rig, stream):
        with proxy(rig.url) as front:
            turn = live.ask(front.url, asking("[spelled]", stop=["capital"], stream=stream))
        assert turn["content"] == "Stop at the "
        assert turn["finish_reason"] == "stop"

    def test_a_client_that_leaves_aborts_the_generation(self, rig):
        with proxy(rig.url) as front:
            with httpx.stream("POST", f"{front.url}/v1/chat/completions", json=asking("[slow]", stream=True)) as reply:
                next(line for line in reply.iter_lines() if "word" in line)
            assert wait_for(lambda: rig.printed("abort"), 10)


@rigs(SGLANG, flags=("--max-total-tokens", "4096"), rules=RULES)
class TestWithNoParsersAndASmallCache:
    def test_every_live_case(self, rig):
        assert "takes at most 4096 tokens" in check_every_case_and_the_doctor("with no parsers", rig)


@rigs(SGLANG, flags=(*PARSERS, "--speculative-algorithm", "EAGLE3"), rules=RULES, step=4)
class TestWithEagle:
    def test_every_live_case(self, rig):
        assert "takes at most 131068 tokens" in check_every_case_and_the_doctor("with EAGLE3", rig)


def test_the_template_the_default_effort_and_replayed_reasoning_reach_the_model(tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text(TEMPLATE)
    flags = ("--chat-template", template, "--default-chat-template-kwargs", '{"reasoning_effort":"high"}')
    with Rig(tmp_path, SGLANG[0], (*PARSERS, *flags), rules=RULES) as rig, proxy(rig.url) as front:
        assert live.ask(front.url, {"model": "gpt-oss", **histories.REQUESTS["after a call"]})["content"] == "Hello."
        (prompt,) = rig.printed("prompt")
    assert prompt["text"].startswith("<|start|>system<|message|>House rules. Reasoning: high<|end|>")
    assert re.search(r"Use the tool\..*Looking\..*Brest.*06:10", prompt["text"])


def test_every_live_case_mounted_by_the_documented_launcher(tmp_path):
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / "docs/engines.md").read_text(), re.DOTALL)
    launcher = tmp_path / "launch.py"
    launcher.write_text(next(code for code in snippets if "sglang" in code))
    with Rig(tmp_path, SGLANG[0], (*PARSERS, "--launcher", launcher)) as rig:
        assert not score("sglang-1.0.1 mounted", rig.url)
        assert "guardrail" not in rig.log
