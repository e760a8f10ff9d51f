"""`replay` for a recorded turn."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.test_commands import invoke
from tests.support.contracts import BREACHES, BREST
from tests.support.harness import (
    CALL,
    DONE,
    FINAL,
    HEADER_ERROR,
    NDJSON,
    THINK,
    Body,
    error_event,
    message,
    stream,
    tools,
)
from tests.support.ollama import API_CHAT, CARDS, chat_lines, completed, generates
from tests.support.tapped import FAIL, completion, tapped
from tests.telemetry.test_recording import record

TESTS = Path(__file__).parents[1]
SAMPLE = TESTS / "data/recording-version-1.json"
TURNS = {
    "raw": ([stream(THINK, FINAL, "Hi")], {}),
    "unstreamed": ([message(content=f"{THINK}{FINAL}Hi")], {"fields": {"stream": False}}),
    "tapped": ([tapped(f"{THINK}<|channel|>final<|message|>Hi<|return|>")], {"owner": "vllm"}),
    "resumed": ([tapped(THINK, FAIL), completion("Hi<|return|>")], {"owner": "vllm"}),
    "from Ollama's raw route": ([generates(THINK), generates("Hi")], {"owner": CARDS}),
    "from llama.cpp's": ([completed(f"{THINK}<|channel|>final<|message|>Hi<|return|>")], {"owner": "llamacpp"}),
    "on Ollama's own API": (
        [Body(chat_lines(THINK, FINAL, "Hi"), kind=NDJSON)],
        {"owner": CARDS, "path": API_CHAT, "source": "chat"},
    ),
    "retried": ([[*stream({"reasoning": "Think."}, finish=None), error_event(HEADER_ERROR), DONE], stream("Hi")], {}),
    "refused, then retried": (
        [Body({"error": {"message": HEADER_ERROR}}, 500), message(content="Hi")],
        {"fields": {"stream": False}},
    ),
}


def file_of(folder, name):
    scripts, options = TURNS[name]
    record(folder, *scripts, **options)
    return str(next(folder.glob("turn-*")))


@pytest.mark.parametrize("name", TURNS)
def test_replay_shows_a_recorded_turn_as_the_client_got_it(tmp_path, name):
    shown = json.loads(invoke("replay", "--json", file_of(tmp_path, name)).stdout)
    assert shown["input"] == "recording"
    assert shown["after"]["content"] == "Hi"
    assert shown["recorded"]["outcome"] == "repaired"
    assert shown["before"]["content"] != "Hi"


@pytest.mark.parametrize(
    "name", ["prose under a forced call", "another tool", "no JSON for any tool", "prose under a format"]
)
def test_a_broken_contract_is_replayed_with_its_resume(tmp_path, name):
    request, wrote, _, _ = BREACHES[name]
    record(tmp_path, tapped(wrote), completion(f"{BREST}<|return|>"), fields=request, owner="vllm")
    after = json.loads(invoke("replay", "--json", str(next(tmp_path.glob("turn-*")))).stdout)["after"]
    assert (after["content"] or after["tool_calls"][0]["arguments"]) == BREST


def test_a_recorded_turns_case_passes_the_conformance_checker(tmp_path):
    cases = [json.loads(invoke("replay", "--case", file_of(tmp_path / name, name)).stdout) for name in TURNS]
    assert {case["expect"]["content"] for case in cases} == {"Hi"}
    file = tmp_path / "cases.jsonl"
    file.write_text("".join(json.dumps(case | {"id": str(at)}) + "\n" for at, case in enumerate(cases)))
    checked = subprocess.run([sys.executable, TESTS / "conformance/check.py", file], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout


def test_a_case_has_the_tools(tmp_path):
    record(tmp_path, stream(THINK, CALL, "{}"), fields={"tools": tools("tides")})
    case = json.loads(invoke("replay", "--case", str(next(tmp_path.glob("turn-*")))).stdout)
    assert case["request"] == {"tools": ["tides"]}
    assert case["expect"]["tool_calls"][0]["name"] == "tides"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_version_1_opens(encoding):
    data = SAMPLE.read_text().replace("\n", "\r\n").encode(encoding)
    assert json.loads(invoke("replay", "--json", data=data).stdout)["after"]["content"] == "Hi"
    assert "At the time: repaired, with the cause parse_error." in invoke("replay", data=data).stdout


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"harmony_sse_recording": 2}, "not of version 1"),
        ({"request": 1}, "damaged"),
        ({"responses": []}, "no response"),
    ],
)
def test_one_that_cannot_be_read_is_refused_by_name(change, said):
    result = invoke("replay", data=json.dumps(json.loads(SAMPLE.read_text()) | change))
    assert result.exit_code == 1
    assert said in result.output


def test_only_a_recording_makes_a_case():
    assert "--case needs a file that `record` has written" in invoke("replay", "--case", data=FINAL + "Hi").output
