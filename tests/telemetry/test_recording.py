import errno
import gzip
import json
import pathlib
import stat
import threading

import pytest

from harmony_sse.telemetry import recording
from tests.support import responses
from tests.support.harness import (
    DONE,
    FINAL,
    HEADER_ERROR,
    RESPONSES,
    THINK,
    Body,
    HarmonyError,
    Server,
    chunk,
    error_event,
    message,
    stream,
    tokens,
    tools,
)
from tests.support.tapped import FAIL, PROMPT, completion, tapped

RAW = stream(THINK, FINAL, "Hi")
SECRET = {
    "messages": [{"role": "user", "content": "secret"}],
    "tools": [{"type": "function", "function": {"name": "tides", "description": "secret"}}],
}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "turns"


def recorded(server, folder):
    server.app._shared.reporter.recorder._thread.submit(int).result()  # all before it are written
    return [json.loads(path.read_bytes()) for path in sorted(folder.glob("turn-*"))]


def record(folder, *scripts, fields=None, owner=None, path="/v1/chat/completions", **settings):
    server = Server(*scripts, owner=owner, record=folder, **settings)
    server.ask(fields, path, [(b"authorization", b"Bearer secret"), (b"x-request-id", b"r1")])
    return recorded(server, folder)


def test_what_the_upstream_sent_and_what_was_done(folder):
    (turn,) = record(folder, tapped(THINK, FAIL), completion("Hi<|return|>"), owner="vllm")
    assert turn["harmony_sse_recording"] == 1
    assert turn["request_id"] == "r1"
    assert turn["engine"] == "vllm"
    assert turn["outcome"] == "repaired"
    assert turn["cause"] == "parse_error"
    assert turn["recoveries"] == [["resume", "recovered"]]
    first, second = turn["responses"]
    assert [event["choices"][0]["token_ids"][0] for event in first["events"][1:-2]] == tokens(THINK)
    assert first["events"][-2]["error"]["message"] == HEADER_ERROR
    assert first["events"][-1] == "[DONE]"
    assert second["route"] == "completions"
    assert second["step"] == "resume"
    assert second["events"][0]["choices"][0]["text"] == "Hi"
    assert str(PROMPT)[1:-1] not in json.dumps(turn)


def test_a_recording_is_private_and_a_healthy_turn_has_none(folder):
    assert record(folder, stream("Hi")) == []
    record(folder, RAW)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())] == [0o700, 0o600]


ECHOES = {"prompt_text": "secret", "prompt_logprobs": ["secret"], "sglext": {"input_ids": ["secret"]}, "new": "secret"}


@pytest.mark.parametrize("mode", ["repair", "observe"])
@pytest.mark.parametrize(
    "script",
    [
        [
            chunk({"role": "assistant"}, None, ECHOES, prompt_token_ids=["secret"]),
            b": secret\n\ndata: secret\n\n",
            *RAW[1:],
        ],
        [*stream("Hi", finish=None), error_event("cannot encode 'secret'"), DONE],
        Body({"error": {"message": "the key secret has expired", "param": "secret"}}, 500),
        Body(b"secret", 502, b"text/plain", [(b"set-cookie", b"secret")]),
        Body(
            gzip.compress(json.dumps(message(content=FINAL + "Hi").content | ECHOES).encode()),
            headers=[(b"content-encoding", b"gzip")],
        ),
        RuntimeError("secret"),
    ],
    ids=range(6),
)
def test_a_recording_holds_no_prompt_and_no_credentials(folder, script, mode):
    (turn,) = record(folder, script, fields=SECRET, mode=mode)
    assert turn["request"]["tools"] == ["tides"]
    assert "secret" not in json.dumps(turn)


def test_a_recording_holds_nothing_that_a_response_repeats_of_its_request(folder):
    packets = responses.response_stream(responses.message_item(FINAL, "Hi"))
    packets = [packet.replace(b'"tools": []', b'"tools": [], "instructions": "secret"') for packet in packets]
    (turn,) = record(folder, packets, fields={"messages": None, "input": "secret"}, path=RESPONSES)
    assert "secret" not in json.dumps(turn)
    assert "<|channel|>" in json.dumps(turn)


def test_a_turn_that_echoes_its_prompt_is_not_recorded(folder):
    assert record(folder, RAW, fields={"echo": True}) == []


def test_a_raised_harmony_error_is_kept(folder):
    (turn,) = record(folder, [*stream(finish=None), HarmonyError(HEADER_ERROR)], fields={"tools": tools("tides")})
    assert turn["responses"][0]["raised"]["message"] == HEADER_ERROR


@pytest.mark.parametrize("limit", [{"max_recorded_files": 3}, {"max_recorded_bytes": 3.5}])
def test_the_oldest_make_room_and_other_files_are_left_alone(folder, limit):
    record(folder, RAW)
    if "max_recorded_bytes" in limit:
        limit = {"max_recorded_bytes": int(3.5 * next(folder.iterdir()).stat().st_size)}
    (folder / "notes.json").write_text("{}")
    server = Server(*[RAW] * 5, owner=None, record=folder, **limit)
    for id in b"abcde":
        server.ask(headers=[(b"x-request-id", bytes([id]))])
    assert [turn["request_id"] for turn in recorded(server, folder)] == ["c", "d", "e"]
    assert (folder / "notes.json").exists()


def test_a_long_response_is_shortened(folder, monkeypatch):
    monkeypatch.setattr(recording, "MAX_BYTES", 1000)
    (turn,) = record(folder, stream(FINAL, *["a"] * 100))
    assert turn["responses"][0]["shortened"] is True
    assert len(turn["responses"][0]["events"]) < 10


def test_a_full_disk_harms_no_response_and_leaves_no_half_file(folder, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(pathlib.Path, "rename", full)
    server = Server(RAW, RAW, owner=None, record=folder)
    assert [server.ask().brief[1], server.ask().brief[1]] == ["Hi", "Hi"]
    assert recorded(server, folder) == []
    assert list(folder.iterdir()) == []
    assert caplog.text.count("a turn was not recorded: No space left on device") == 1


def test_a_disk_that_hangs_harms_no_response(folder, monkeypatch, caplog):
    disk = threading.Event()
    monkeypatch.setattr(recording.Recorder, "_write", lambda *_: disk.wait(30))
    server = Server(*[RAW] * 20, owner=None, record=folder)
    assert [server.ask().brief[1] for _ in range(20)] == ["Hi"] * 20
    disk.set()
    assert "the disk is not keeping up" in caplog.text
