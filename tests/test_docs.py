"""Runs every snippet in the docs."""

import contextlib
import json
import os
import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from harmony_sse import Repair, Settings
from tests.support.harness import call_delta, error_event, run, stream, tools
from tests.support.servers import ROOT, Process, free_port
from tests.support.tapped import completion, tapped

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCKS = [(page.name, *block) for page in PAGES for block in re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text())]
NAMED = re.findall(r"(?ms)^`(\w+)`: .*?^```text\n(.*?)^```", (ROOT / "docs/repairs.md").read_text())
PRINTS = {
    "client.py": 'call: tide_times {"port":"Brest"}\nanswer: At 06:10.',
    "responses_client.py": "reasoning: Read it out.\nmessage: At 06:10.",
    "grpc_client.py": "reasoning: Read it out.\nanswer: At 06:10.",
    "curl": '"content":" 144"',
    "replay": '"name": "tides"',
    "doctor": "All is well",
    "demo": "with harmony-sse",
    "test": "pytest",
}


def blocks(language):
    return [pytest.param(text, id=page) for page, kind, text in BLOCKS if kind == language]


def test_no_snippet_is_of_a_kind_that_is_not_run():
    assert {kind for _, kind, _ in BLOCKS} == {"python", "sh", "text", "mermaid"}


@pytest.mark.parametrize("code", blocks("python"))
def test_python(code):
    if "sglang" in code:
        pytest.skip("`make test-engines` runs it in SGLang")
    names = {}
    exec(code, names)
    assert "events" in names or names["app"].__call__


@pytest.mark.parametrize("script", blocks("sh"))
def test_shell(script):
    for port in ("8000", "8080", "9000"):
        script = script.replace(port, str(free_port()))
    env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with contextlib.ExitStack() as stack:
        for line in (line.partition("  #")[0].strip().removeprefix(".venv/bin/") for line in script.splitlines()):
            if line.endswith("&"):
                server = Process("sh", "-c", f"exec {line[:-1]}", env=env)
                server.url = "http://127.0.0.1:" + re.search(r" --port (\d+)", line)[1]
                stack.enter_context(server)
                continue
            # This run is `make test` already, and the environment is filled.
            line = line.replace("make test", "make -n test").replace(
                "make demo", "$(make -n demo | tail -1 | sed s,.venv/bin/,,)"
            )
            done = subprocess.run(
                line, shell=True, cwd=ROOT, env=os.environ | env | {"MAKEFLAGS": "s"}, capture_output=True, text=True
            )
            assert done.returncode == 0, done.stdout + done.stderr
            assert (
                next(text for word, text in reversed(PRINTS.items()) if re.search(rf"[ /]{word}\b|^{word}", line))
                in done.stdout
            )


def play(example):
    """Runs an example in the notation of docs/repairs.md, and checks what follows its arrow."""
    before, after = (dict(line.split(None, 1) for line in part.strip().splitlines()) for part in example.split("→"))
    deltas = [{key: before[key]} for key in ("reasoning", "content") if key in before]
    deltas += [json.loads(before["delta"])] if "delta" in before else []
    deltas += [call_delta(*before["call"].split(" ", 1)[::-1])] if "call" in before else []
    finish = None if "error" in before or before.get("finish") == "none" else before.get("finish", "stop")
    first = tapped(before["ids"]) if "ids" in before else stream(*deltas, finish=finish)
    first += [error_event(before["error"])] if "error" in before else []
    second = completion(before["resumed"], False) if "resumed" in before else stream(before.get("retried", "Hi"))
    request = {} if "tools" in before else {"tools": tools("tides")}
    if "history" in before:
        request["messages"], first = [{"role": "assistant", "content": before["history"]}], second
    if "effort" in before:
        request["reasoning_effort"], first = before["effort"], second
    result = run(first, second, request=request, owner="vllm" if {"ids", "resumed"} & set(before) else None)
    if "history" in before:
        assert result.upstream.requests[0]["messages"][0]["content"] == after["history"]
    elif "effort" in before:
        assert result.upstream.requests[0]["reasoning_effort"] == after["effort"]
    else:
        calls = [tuple(after["call"].split(" ", 1))] if "call" in after else []
        ending = after.get("finish", "tool_calls" if calls else "stop")
        assert result.brief == (after.get("reasoning", ""), after.get("content", ""), calls, ending)
    return result


@pytest.mark.parametrize("example", blocks("text"))
def test_before_and_after(example):
    assert play(example).ended


def test_each_repair_is_shown_by_an_example_that_causes_it():
    assert sorted(name for name, example in NAMED if name in play(example).repairs) == sorted(Repair)


def test_each_setting_is_explained():
    page = (ROOT / "docs/settings.md").read_text()
    assert [option.name for option in fields(Settings) if f"| `{option.name}` |" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]+)(?:#([^)]+))?\)", page.read_text()):
        assert (page.parent / target).exists()
        headings = re.findall(r"(?m)^#+ (.*)", (page.parent / target).read_text()) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
        ]
