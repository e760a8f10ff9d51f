"""`replay`: what it reads, what it refuses, and what it shows."""

import json

import pytest
from click.testing import CliRunner

from harmony_sse.cli.commands import commands
from tests.support import captures
from tests.support.harness import CALL, FINAL, THINK, message, stream
from tests.support.responses import message_item, response_stream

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
