"""`replay`, `doctor`, `demo`, and what a missing extra says."""

import json
import subprocess
import sys

import httpx
import pytest
from click.testing import CliRunner

from harmony_sse.cli.commands import commands
from tests.support import captures
from tests.support.harness import CALL, FINAL, THINK, message, stream
from tests.support.responses import message_item, response_stream
from tests.support.servers import Process

TEXT = f"{THINK}{FINAL}Hé\nllo"
WIRE = b"".join(stream(THINK, FINAL, "Hé\nllo")).decode()
HEADERS = "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n"


def invoke(*arguments, data=None):
    return CliRunner().invoke(commands, arguments, input=data)


@pytest.mark.parametrize(
    "data",
    [
        WIRE.encode(),
        (HEADERS + WIRE).encode(),
        WIRE.replace("\n", "\r").encode("utf-8-sig"),
        WIRE.replace("\n", "\r\n").encode("utf-16"),
        WIRE.encode("utf-16-le"),
        WIRE.replace("\n\n", "  \n    ").encode(),
        f"```\n{WIRE}```\n".encode(),
        json.dumps(message(content=TEXT).content, indent=2).encode(),
        f"{TEXT}\n  \n".replace("\n", "\r\n").encode(),
        f"<|start|>user<|message|>Go.<|end|><|start|>assistant{TEXT}".encode(),
        b"".join(response_stream(message_item(THINK, FINAL, "Hé\nllo"))),
    ],
)
def test_replay_reads_what_people_paste(data):
    shown = json.loads(invoke("replay", "--json", data=data).output)
    assert (shown["after"]["reasoning"], shown["after"]["content"]) == ("Think.", "Hé\nllo")
    assert (shown["before"]["content"][-len(TEXT) :], shown["repairs"]) == (TEXT, ["leaked_harmony"])


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (b"", "line 1: there is nothing"),
        (b'data: {"a":1}\n\ndata: {"a":\n\n', "line 3: invalid or cut-off JSON"),
        (b'data: {"a":1}\nwhat\n', "line 2: not a line of an SSE stream"),
        (b"\n\xff\xff\xffa", "line 2: not valid utf-8"),
        (b'{"a":1}', "line 1: this JSON is no response"),
        (b'// saved\n{"choices":[{"text":"<|end|>"}]}', "line 1: other text stands before"),
        (b"Dear maintainers", "line 1: this is no SSE stream"),
    ],
)
def test_replay_names_the_line_and_the_cause(data, said):
    result = invoke("replay", data=data)
    assert result.exit_code == 1
    assert said in result.output


def test_replay_uses_saved_token_ids_and_the_tools_that_it_is_given(tmp_path):
    saved = tmp_path / "saved.sse"
    saved.write_text(captures.load("/chat/completions")["vllm-0.33.0/chat_ids_dup_to_stream"]["response"])
    assert 'get_weather({"city":"Oslo"})' in invoke("replay", str(saved)).output
    assert json.loads(invoke("replay", "--json", "--no-tools", data=CALL + "{}").output)["after"]["reasoning"] == "{}"


def test_replay_keeps_text_from_steering_the_terminal():
    output = invoke("replay", data=f"{FINAL}\x1b[2J[bold]").output
    assert "\x1b" not in output
    assert "\\x1b[2J[bold]" in output


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ([], "--upstream"),
        (["--upstream", "ftp://a"], "http or https"),
        (["--upstream", "http://127.0.0.1", "--mode", "x"], "repair, observe"),
    ],
)
def test_serve_refuses_wrong_flags(monkeypatch, flags, said):
    monkeypatch.setattr("os.environ", {})
    result = invoke("serve", *flags)
    assert result.exit_code == 2
    assert said in result.output


@pytest.mark.parametrize(
    ("module", "arguments", "extra"),
    [
        ("click", ["demo"], "server"),
        ("rich", ["replay"], "server"),
        ("grpc", ["serve", "--upstream", "http://127.0.0.1", "--grpc-port", "1"], "grpc"),
    ],
)
def test_a_missing_extra_gives_one_line(module, arguments, extra):
    code = f"import sys; sys.modules[{module!r}] = None; from harmony_sse.cli import main; main()"
    result = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, input="")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert f"harmony-sse[{extra}]" in result.stderr


def test_the_demo_needs_no_harmony_library_and_ends_by_itself():
    code = "import sys; sys.modules['openai_harmony'] = None; from harmony_sse.cli import main; main()"
    shown = subprocess.run([sys.executable, "-c", code, "demo"], capture_output=True, text=True, check=True, timeout=60)
    repairs = [line.strip() for line in shown.stdout.splitlines() if "repairs" in line]
    assert [line.split()[-1] for line in repairs] == ["run_on", "retried", "retried", "tapped", "loop", "repairs"]
    assert not shown.stderr


def test_the_demo_can_stay_up():
    with Process(
        sys.executable, "-m", "harmony_sse", "demo", "--serve", "--port", "{port}", ready="/v1/models"
    ) as demo:
        request = {"model": "gpt-oss-20b", "messages": [{"role": "user", "content": "empty"}]}
        bare, repaired = (
            httpx.post(f"{demo.url}{p}/chat/completions", json=request).json() for p in ("/bare/v1", "/v1")
        )
    assert [reply["choices"][0]["message"]["content"] for reply in (bare, repaired)] == [None, "It is 144."]
