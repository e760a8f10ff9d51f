"""`replay`: what it reads, what it refuses, and what it shows."""

import json
import time
from pprint import pformat

import pytest
from click.testing import CliRunner

from harmony_sse.cli.commands import commands
from harmony_sse.cli.pasted import read_pasted
from harmony_sse.upstream import vocabulary
from harmony_sse.upstream.vocabulary import local_library
from tests.support import captures, ollama
from tests.support.harness import CALL, FINAL, THINK, encoding, message, stream, tokens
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
        WIRE.encode("utf-32"),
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
    assert shown["after"]["reasoning"] == "Think."
    assert shown["after"]["content"] == "Hé\nllo"
    assert shown["before"]["content"][-len(TEXT) :] == TEXT
    assert shown["repairs"] == ["leaked_harmony"]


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


def events_of(wire):
    return [json.loads(line[6:]) for line in wire.splitlines() if line.startswith("data: {")]


def sse(events):
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)


def lines(values, spell=json.dumps):
    return "".join(spell(value) + "\n" for value in values)


def behind(prefix, text=WIRE):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


def pretty(value):
    return json.dumps(value, indent=2, ensure_ascii=False)


def messages_stream(block, *deltas, reason="end_turn"):
    return [
        {"type": "message_start", "message": {"role": "assistant", "content": []}},
        {"type": "ping"},
        {"type": "content_block_start", "index": 0, "content_block": block},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": reason}},
        {"type": "message_stop"},
    ]


def completion(text, finish=None):
    return {"id": "cmpl-1", "object": "text_completion", "choices": [{"text": text, "finish_reason": finish}]}


def shown_for(data, *flags):
    result = invoke("replay", "--json", *flags, data=data)
    assert result.exit_code == 0, result.output
    return [json.loads(line) for line in result.stdout.splitlines()]


def as_saved(text):
    for codec in ("utf-8", "utf-8-sig", "utf-16"):
        for line_end in ("\n", "\r\n", "\r"):
            yield text.replace("\n", line_end).encode(codec)


CHUNKS = events_of(WIRE)
OTHER_CHUNKS = [{**event, "id": "other"} for event in CHUNKS]
BODY = message(content=TEXT).content
JSON = json.dumps(BODY)
MESSAGE = {"role": "assistant", "content": TEXT}
RESPONSES = b"".join(response_stream(message_item(THINK, FINAL, "Hé\nllo"))).decode()
MESSAGES = messages_stream({"type": "text", "text": ""}, {"type": "text_delta", "text": TEXT})
MESSAGES_BODY = {**MESSAGE, "type": "message", "content": [{"type": "text", "text": TEXT}], "stop_reason": "end_turn"}
COMPLETIONS = [completion(THINK), completion(f"{FINAL}Hé\nllo", "stop")]
PACKETS = [WIRE.encode()[at : at + 7] for at in range(0, len(WIRE.encode()), 7)]
IDS = tokens(TEXT)
COMMAND = """me@box:~$ curl -v http://127.0.0.1:8000/v1/chat/completions \\\n  -d '{\n  "model": "gpt-oss"\n}'\n"""
VERBOSE = """*   Trying 127.0.0.1:8000...
> POST /v1/chat/completions HTTP/1.1
>
} [24 bytes data]
< HTTP/1.1 200 OK
< server: uvicorn
<
{ [5 bytes data]
"""
CLOSED = "* Connection #0 to host 127.0.0.1 left intact\n"
METER = """  % Total    % Received % Xferd  Average Speed   Time    Time     Time  Current
                                 Dload  Upload   Total   Spent    Left  Speed
100   512  100   400  100   112   3921   1098 --:--:-- --:--:-- --:--:--  5019
"""

ONE_TURN = {
    "chat stream": WIRE,
    "stream without blank lines": WIRE.replace("\n\n", "\n"),
    "stream with comments": f": ping\n\n{WIRE}",
    "stream with events of several lines": "".join(behind("data: ", pretty(event)) + "\n" for event in CHUNKS),
    "stream with an id for each chunk": lines({**event, "id": str(at)} for at, event in enumerate(CHUNKS)),
    "completions stream": behind("data: ", lines(COMPLETIONS)),
    "Responses stream": RESPONSES,
    "Messages stream": sse(MESSAGES),
    "chat body": JSON,
    "indented body": pretty(BODY),
    "completions body": json.dumps(completion(TEXT, "stop")),
    "Responses body": json.dumps(events_of(RESPONSES)[-1]["response"]),
    "last Responses event": json.dumps(events_of(RESPONSES)[-1]),
    "Messages body": pretty(MESSAGES_BODY),
    "JSON lines": lines(CHUNKS),
    "JSON lines of completions": lines(COMPLETIONS),
    "JSON lines of Responses": lines(events_of(RESPONSES)),
    "JSON lines of Messages": lines(MESSAGES),
    "array": json.dumps(CHUNKS),
    "array with a chunk a line": "[\n" + ",\n".join(map(json.dumps, CHUNKS)) + "\n]",
    "jq": lines(CHUNKS, pretty),
    "jq -s": pretty(CHUNKS),
    "message": pretty(MESSAGE),
    "content alone": json.dumps({"content": TEXT}),
    "choice": pretty(BODY["choices"][0]),
    "choices": pretty(BODY["choices"]),
    "JSON string": json.dumps(TEXT),
    "JSON string of a body": json.dumps(JSON),
    "JSON string of a stream": json.dumps(WIRE),
    "Python string": repr(TEXT),
    "Python string in triple quotes": f'"""{TEXT}"""',
    "Python bytes": repr(TEXT.encode()),
    "Python dict": repr(BODY),
    "Python message": repr(MESSAGE),
    "Python dicts": lines(CHUNKS, repr),
    "Python list": repr(CHUNKS),
    "pprint": pformat(BODY, width=40),
    "iter_lines": lines(WIRE.encode().splitlines(), repr),
    "iter_content": lines(PACKETS, repr),
    "list of lines": repr(WIRE.splitlines()),
    "timestamps": behind("2025-08-05T10:00:00.123Z "),
    "compose": behind("\x1b[36mvllm-1  |\x1b[0m "),
    "kubectl": behind("[pod/vllm-0/engine] ", sse(MESSAGES)),
    "grep -n": behind("saved.txt:12:"),
    "quotation": behind("> "),
    "log with other lines": 'INFO: "POST /v1/chat/completions" 200 OK\n' + behind("DEBUG:app:") + "INFO: bye\n",
    "logged bytes": behind("10:00:00 DEBUG got ", lines(WIRE.encode().splitlines(), repr)),
    "logged chunks": behind("INFO chunk: ", lines(CHUNKS)),
    "logged dict": f"INFO response: {BODY!r}",
    "curl -i": HEADERS.replace("\r", "") + WIRE,
    "curl -v": VERBOSE + WIRE + CLOSED,
    "curl -v with its prompt": f"{COMMAND}{VERBOSE}{WIRE}{CLOSED}me@box:~$ ",
    "curl -v with padded lines": (VERBOSE + WIRE + CLOSED).replace("\n", "  \n"),
    "curl -v of a body": f"{COMMAND}{VERBOSE}{JSON}{CLOSED}me@box:~$ ",
    "curl with the prompt behind the body": f"{COMMAND}{JSON}me@box:~$ ",
    "curl with its meter": f"$ curl http://127.0.0.1 | jq\n{METER}{pretty(BODY)}\n$\n",
    "curl in PowerShell": f"PS C:\\> curl.exe -N `\n  http://127.0.0.1\n{WIRE}PS C:\\> ",
    "curl with jq -r": f"$ curl -s http://127.0.0.1 | jq -r .content\n{TEXT}\n$ ",
    "fence": f"```text\n{TEXT}\n```\n",
    "fence in prose": f"I see `<|channel|>` here:\n\n```\n{WIRE}```\n\nAny idea?\n",
    "raw fence in prose": f"It wrote:\n~~~\n{TEXT}\n~~~\nThanks.",
    "fences of request and response": f'Sent:\n```json\n{{"messages": []}}\n```\nGot:\n```json\n{JSON}\n```\n',
    "token ids": json.dumps(IDS),
    "token ids, one a line": lines(IDS),
    "token ids with commas": ", ".join(map(str, IDS)),
    "raw": TEXT,
    "raw after its prompt": f"<|start|>user<|message|>Go.<|end|><|start|>assistant{TEXT}",
}
TWO_TURNS = {
    "streams": WIRE + WIRE,
    "streams without [DONE]": lines(CHUNKS + OTHER_CHUNKS),
    "streams with one id": lines(CHUNKS + CHUNKS),
    "streams of two kinds": RESPONSES + WIRE,
    "Responses streams": RESPONSES + RESPONSES,
    "Messages streams": sse(MESSAGES + MESSAGES),
    "bodies": lines([BODY, BODY]),
    "array of bodies": pretty([BODY, BODY]),
    "completions": lines([completion(TEXT, "stop")] * 2),
    "chunks and a body": lines([*CHUNKS, BODY]),
    "messages": lines([MESSAGE, MESSAGE]),
    "strings": lines([TEXT, TEXT]),
    "lists of ids": json.dumps([IDS, IDS]),
    "raw": f"{TEXT}<|return|>\n\n{TEXT}<|return|>\n",
    "commands": f"{COMMAND}{VERBOSE}{JSON}{CLOSED}{COMMAND}{WIRE}",
    "fences": f"One:\n```\n{WIRE}```\nTwo:\n```\n{JSON}\n```\n",
}
QUOTES = "line 1: this looks like a log line"
PRINTED = "line 1: this is an SDK's printed object"
REFUSED = {
    "printed chunk": (f"ChatCompletionChunk(id='1', choices=[Choice(delta=ChoiceDelta(content={TEXT!r}))])", PRINTED),
    "printed list": (f"[Message(role='assistant', content={TEXT!r})]", PRINTED),
    "object in a dict": (f"{{'message': Message(content={TEXT!r})}}", PRINTED),
    "LangChain": (f"content={TEXT!r} additional_kwargs={{}}", PRINTED),
    "tensor": (f"tensor({IDS})", PRINTED),
    "log line": (f"INFO 08-05 10:00:00 Generated {TEXT!r}, finish_reason: stop", QUOTES),
    "log line without quotes": (f"2025-08-05 10:00:00 {TEXT}", QUOTES),
    "log line inside a message": (f"vllm-1 | Think.<|end|>{FINAL}Hi.", QUOTES),
    "label": (f"Output:\n{TEXT}", QUOTES),
    "prose": (f"It printed `{TEXT}` and stopped.", QUOTES),
    "another command": (f"me@box:~$ python ask.py\nThink.<|end|>{FINAL}Hi.", QUOTES),
    "raw fence before another": (f"```\n{TEXT}\n```\nExpected:\n```\nHi\n```", "line 4: this fence may be"),
    "assignment": (f"text = {TEXT!r}", QUOTES),
    "member": (f'"content": {json.dumps(TEXT)},', "line 1: other text stands after"),
    "string and remark": (f"{json.dumps(TEXT)}\nis what I got", "line 2: other text stands after"),
    "cut string": (json.dumps(TEXT)[:-1], "line 1: invalid or cut-off JSON"),
    "body cut at a marker": (JSON[: JSON.index("Think.")], "or it is cut off"),
    "code": ("{'content': __import__('os').getcwd()}", "no Python value"),
    "log record": (json.dumps({"level": "info", "message": TEXT}), "it is a log record"),
    "log with other data": (behind("pod | ") + "pod | said <|end|>", "line 13: this log line holds data"),
    "request": (json.dumps({"messages": [MESSAGE]}), "it is a request"),
    "conversation": (json.dumps([{"role": "user", "content": "Go."}, MESSAGE]), "a message to the model"),
    "prompt": ("<|start|>user<|message|>Go.<|end|><|start|>assistant", "line 1: this is a prompt"),
    "another API's stream": ('data: {"candidates": []}\n\n', "line 1: this is no chat"),
    "deltas": (lines(event["choices"][0]["delta"] for event in CHUNKS[1:]), "one delta of a stream"),
    "pieces": (json.dumps(["<|channel|>", "final", "<|message|>", "Hi."]), "only a piece"),
    "mixed streams": (lines(sum(zip(CHUNKS, OTHER_CHUNKS, strict=True), ())), "line 2: another response begins"),
    "turns with no end": (f"{TEXT}\n{TEXT}", "line 3: this may be another turn"),
    "fence in a fence in prose": (f"See:\n```\n{TEXT}\n```\nls\n```\n```", "line 5: this fence may be"),
    "other numbers": ("[1, 2, 3]", "no token ids"),
    "ids of a prompt": (str(tokens("<|start|>user<|message|>Go.<|end|>")), "begin with a prompt"),
    "HTTP error": ("HTTP/1.1 500 Oops\n\n<|end|> was unexpected", "line 3: this is the text of an HTTP error"),
    "server tool": (sse(messages_stream({"type": "server_tool_use"})), "no text, thinking or tool_use"),
}


@pytest.mark.parametrize(
    ("text", "turns"),
    [pytest.param(text, 1, id=name) for name, text in ONE_TURN.items()]
    + [pytest.param(text, 2, id=f"two: {name}") for name, text in TWO_TURNS.items()],
)
def test_each_form_is_read_in_any_encoding_and_line_end(text, turns):
    shown = shown_for(text.encode())
    assert [(turn["after"]["reasoning"], turn["after"]["content"]) for turn in shown] == [("Think.", "Hé\nllo")] * turns
    assert all(TEXT in turn["before"]["content"] for turn in shown)
    for data in as_saved(text):
        assert read_pasted(data) == read_pasted(text.encode())


@pytest.mark.parametrize(("text", "said"), REFUSED.values(), ids=REFUSED)
def test_what_is_left_is_refused_by_name(text, said):
    for data in as_saved(text):
        result = invoke("replay", data=data)
        assert result.exit_code == 1
        assert result.stdout == ""
        assert said in result.stderr


@pytest.mark.parametrize(
    "text",
    [
        f"Think.<|end|>{FINAL}Hi.",
        f"Think.{FINAL}Hi.",
        "Hi.<|return|>",
        '{"city": "Oslo"}<|call|>',
        " to=functions.tides<|channel|>commentary<|message|>{}",
        "analysisThink.assistantfinalHi.",
        "<think>Think.</think>Hi.",
        f"{THINK}\n{FINAL}Hi.",
        f"{CALL}{{}}<|call|>{FINAL}Run on.",
        f"{FINAL}Run:\n```sh\n$ curl x\n* Trying\ndata: {{}}\n```\nDone.",
    ],
)
def test_raw_output_is_taken_as_it_stands(text):
    for data in (text, f"```\n{text}\n```"):
        assert [turn["before"]["content"] for turn in shown_for(data)] == [text]


@pytest.mark.parametrize("deltas", [[], ['{"city":', '"Oslo"}']])
def test_a_call_in_a_messages_stream(deltas):
    block = {"type": "tool_use", "id": "1", "name": "tides<|channel|>commentary", "input": {}}
    events = messages_stream(block, *({"partial_json": delta} for delta in deltas), reason="tool_use")
    [shown] = shown_for(sse(events), "--tools", "tides")
    assert shown["after"]["tool_calls"] == [{"name": "tides", "arguments": "".join(deltas) or "{}"}]


def test_text_after_the_finish_reason_stays_in_its_turn():
    saved = captures.load("/chat/completions")["dynamo-0.9.1/parsed.tool-preamble.stream"]
    assert len(shown_for(saved["response"] * 2)) == 2


def test_several_turns_are_numbered():
    assert "Turn 2 of 2, replayed as sse" in invoke("replay", data=WIRE + WIRE).output
    assert "Replayed as sse" in invoke("replay", data=WIRE).output


def test_only_a_control_token_is_a_marker_in_a_list_of_ids():
    spelled = encoding().encode("Write <|end|> last.", disallowed_special=())
    [shown] = shown_for(str(tokens(THINK + FINAL) + spelled))
    assert shown["input"] == "ids"
    assert shown["after"]["content"] == "Write <|end|> last."


def test_a_slow_vocabulary_is_waited_for(monkeypatch):
    loaded = vocabulary.load_library()
    delays = [0.2]

    def load_slowly():
        if delays:
            time.sleep(delays.pop())
        return loaded

    monkeypatch.setattr(vocabulary, "load_library", load_slowly)
    assert local_library() is loaded


def test_ids_without_a_vocabulary(monkeypatch):
    monkeypatch.setattr("harmony_sse.upstream.vocabulary.is_local", lambda: False)
    saved = json.dumps({"choices": [{"message": MESSAGE, "token_ids": IDS}]})
    result = invoke("replay", "--json", data=f"{saved}\n{saved}")
    assert result.exit_code == 0
    assert result.stderr.count("token ids are ignored") == 1
    result = invoke("replay", data=str(IDS))
    assert result.exit_code == 1
    assert "TIKTOKEN_ENCODINGS_BASE" in result.stderr


@pytest.mark.parametrize("flags", [[], ["--tools", "get_weather"]])
def test_ollamas_saved_logprobs_are_tapped(flags):
    saved = captures.load("/chat/completions")["ollama-0.24.0/parsed-logprobs.tool-missing-start.stream"]
    [shown] = shown_for(saved["response"], *flags)
    assert shown["before"]["tool_calls"] == []
    assert shown["after"]["tool_calls"] == [{"name": "get_weather", "arguments": '{"city":"Oslo"}'}]


@pytest.mark.parametrize(
    "lines",
    [
        ollama.chat_lines(THINK, FINAL, "Hi"),
        ollama.generated(f"{THINK}<|channel|>final<|message|>Hi"),
        [ollama.line(message={"content": f"{THINK}{FINAL}Hi"}, done=True, done_reason="stop")],
    ],
    ids=["/api/chat", "raw /api/generate", "unstreamed"],
)
@pytest.mark.parametrize("end", ["\n", "\r\n\r\n"])
def test_ollamas_own_streams(lines, end):
    [shown] = shown_for(b"".join(lines).decode().replace("\n", end))
    assert (shown["input"], shown["after"]["reasoning"], shown["after"]["content"]) == ("ndjson", "Think.", "Hi")
