"""Installs and starts the rigs. They are kept in ENGINES_DIR, by default `.engines`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import httpx
import openai
import pytest

from tests.conformance import check
from tests.support import histories
from tests.support.harness import FINAL, THINK, tools
from tests.support.servers import ROOT, Process, wait_for

sys.path.insert(0, str(ROOT / "tests/conformance"))
import live

RIGS = ROOT / "tests/engines/rigs"
HOME = Path(os.environ.get("ENGINES_DIR", ROOT / ".engines"))
CASES = [json.loads(line) for line in (ROOT / "tests/conformance/cases.jsonl").read_bytes().splitlines()]
LIVE = [case for case in CASES if case.get("live")]
FINISHING = [json.loads(line) for line in (ROOT / "tests/conformance/finishing.jsonl").read_bytes().splitlines()]
LIVE_FINISHING = [case for case in FINISHING if case.get("live")]
PARSERS = ("--enable-auto-tool-choice", "--tool-call-parser", "openai")
ANY_PROMPT = [{"when": "Say hello.", "say": f"{THINK}{FINAL}Hello.<|return|>"}]
ANY_PROMPT += [{"when": "What time", "say": "<|channel|>commentary to=functions.get_time<|message|>{}<|call|>"}]
ANY_PROMPT += [{"when": histories.MARK, "say": f"{THINK}{FINAL}Hello.<|return|>"}]
QUOTED_CALL = "⟦<|end|>⟧⟦<|start|>⟧assistant⟦<|channel|>⟧commentary to=functions.tides⟦<|message|>⟧{}⟦<|call|>⟧"
SPELLED = [
    {"when": "[spelled]", "say": f"{THINK}{FINAL}Use `⟦<|end|>⟧` to close 🦀 it.<|return|>"},
    {"when": "[quoted]", "say": f"<|channel|>analysis<|message|>Not {QUOTED_CALL}<|end|>{FINAL}No.<|return|>"},
]
IMITATION = "trtllm-imitation"
MOUNTED = ("--middleware", "harmony_sse.HarmonyMiddleware")


def installed(engine):
    """The Python of the environment for `engine`, such as "vllm-0.33.0"."""
    if engine == IMITATION:
        return sys.executable
    kind, version = engine.split("-")
    folder = HOME / engine
    if not (folder / ".ready").exists():
        subprocess.run(["bash", RIGS / kind / "setup.sh", folder, version], check=True)
        (folder / ".ready").touch()
    return folder / "bin/python"


class Rig(Process):
    def __init__(self, folder, engine, flags=(), step=1, rules=()):
        self.engine, kind = engine, engine if engine == IMITATION else engine.split("-")[0]
        script = Path(folder, "rules.json")
        script.write_text(
            json.dumps([*rules, *(rule for case in LIVE + LIVE_FINISHING for rule in live.rules_for(case, step))])
        )
        command = [installed(engine), RIGS / kind / "serve.py", "--port", "{port}", "--script", script]
        # The rig has the middleware's dependencies already, so the source is all that it needs.
        env = {"PYTHONPATH": str(ROOT / "middleware")}
        super().__init__(
            *command, *(PARSERS if kind == "vllm" else ()), *flags, ready="/v1/models", env=env, seconds=240
        )

    def __enter__(self):
        super().__enter__()
        wait_for(lambda: (got := httpx.get(f"{self.url}/v1/models")).status_code == 401 or got.json().get("data"), 60)
        return self

    def printed(self, event):
        """What the scripted model has logged: each "prompt", "finish" or "abort"."""
        lines = [line.partition("SCRIPTED ")[2] for line in self.log.splitlines() if "SCRIPTED {" in line]
        return [entry for entry in map(json.loads, lines) if entry["event"] == event]


def faults(url, cases=LIVE):
    """{case id: what went wrong}, streamed or not."""
    found = {}
    for case in cases:
        for stream in (True, False):
            try:
                live.judge(url, "gpt-oss", case, stream)
            except Exception as error:
                found.setdefault(case["id"], str(error))
    return found


def score(label, url):
    found = faults(url)
    print(f"\nSCORE {label}: {len(LIVE) - len(found)} of {len(LIVE)}")
    return found


def expected(case):
    return case["expect"].get("content", ""), live.comparable(case["expect"].get("tool_calls", []))


def rigs(engines, **options):
    return pytest.mark.parametrize("rig", [{"engine": e, **options} for e in engines], indirect=True, ids=engines)


def asking(text, **fields):
    return {"model": "gpt-oss", "messages": [{"role": "user", "content": text}], **fields}


def doctor(url):
    return subprocess.run([sys.executable, "-m", "harmony_sse", "doctor", url], capture_output=True, text=True)


def check_the_bridge(url):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
    for case in LIVE:
        offered = [{"type": "function", **tool["function"]} for tool in check.request_for(case, False).get("tools", [])]
        with client.responses.stream(model="gpt-oss", input=live.prompt_of(case), tools=offered) as events:
            response = events.get_final_response()
        calls = [{"name": i.name, "arguments": i.arguments} for i in response.output if i.type == "function_call"]
        assert (response.output_text, live.comparable(calls)) == expected(case), case["id"]


def check_spelled_markers(url):
    """For a rig that has the rules `SPELLED`."""
    for stream in (True, False):
        assert live.ask(url, asking("[spelled]", stream=stream))["content"] == "Use `<|end|>` to close 🦀 it."
        turn = live.ask(url, asking("[quoted]", tools=tools("tides"), stream=stream))
        assert (turn["content"], turn["tool_calls"]) == ("No.", [])
