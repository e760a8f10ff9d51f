"""Ollama's and llama.cpp's responses, and a strict client for Ollama's own API."""

import codecs
import json
import re

from tests.support.harness import DONE, NDJSON, Body, encoding, event, plain_tokens, tokens, usage

CARDS = [{"id": "ada/tides:7b", "owned_by": "ada"}, {"id": "gpt-oss:latest", "owned_by": "library"}]
API_CHAT = "/api/chat"
STOP_TOKENS = ("<|return|>", "<|call|>")
COUNTS = {"total_duration": 5000, "prompt_eval_count": 9, "eval_duration": 4000}


def pieces(text):
    """One for each token, or for all those of one character. A marker between ⟦ and ⟧ is only spelled."""
    parts = re.split("[⟦⟧]", text)
    ids = [id for at, part in enumerate(parts) for id in (plain_tokens if at % 2 else tokens)(part)]
    spelled = (encoding().decode([id], errors="surrogateescape").encode(errors="surrogateescape") for id in ids)
    return list(codecs.iterdecode(spelled, "utf-8"))


def line(at=0, **fields):
    """As Go writes it."""
    payload = {"model": "gpt-oss", "created_at": f"2026-01-01T00:00:00.{at}Z", **fields}
    text = json.dumps({**payload, "done": payload.pop("done", False)}, ensure_ascii=False, separators=(",", ":"))
    return text.translate({ord(char): f"\\u{ord(char):04x}" for char in "<>&\u2028\u2029"}).encode() + b"\n"


def generated(text, reason="stop"):
    """The lines of a raw /api/generate, which never has the stop token. With no `reason` they just stop."""
    said = [piece for piece in pieces(text) if piece not in STOP_TOKENS]
    lines = [line(at, response=piece) for at, piece in enumerate(said)]
    last = line(response="", done=True, done_reason=reason, **COUNTS, eval_count=len(said) + 1)
    return [*lines, last] if reason else lines


def generates(text, reason="stop"):
    def play(request):
        assert request["raw"] is True
        if not isinstance(request["prompt"], str):
            return Body({"error": "cannot unmarshal array into Go struct field GenerateRequest.prompt"}, 400)
        lines = generated(text, reason)
        if request.get("stream", True):
            return Body(lines, kind=NDJSON)
        return Body(json.loads(lines[-1]) | {"response": "".join(json.loads(each)["response"] for each in lines)})

    return play


def chat_lines(*messages, reason="stop"):
    """The lines of /api/chat. A string is content."""
    fields = [{"content": each} if isinstance(each, str) else each for each in messages]
    lines = [line(at, message={"role": "assistant", "content": "", **each}) for at, each in enumerate(fields)]
    last = line(message={"role": "assistant", "content": ""}, done=True, done_reason=reason, **COUNTS, eval_count=7)
    return [*lines, last] if reason else lines


def completed(text, finish="stop"):
    """The events of llama.cpp's /v1/completions, with the stop token among its `preserved_tokens`."""

    def piece(text, finish=None, **top):
        choice = {"text": text, "index": 0, "logprobs": None, "finish_reason": finish}
        head = {"choices": [choice], "created": 1798178096, "model": "gpt-oss", "system_fingerprint": "b1-3c585b3"}
        return event({**head, "object": "text_completion", "id": "chatcmpl-oxrUvKrsht1qou05CTdjSGwr8IlwdAi8", **top})

    said = pieces(text)
    return [*map(piece, said), piece("", finish, usage=usage(9, len(said))), DONE]


def lines_of(result):
    """Cut as httpx cuts them."""
    assert result.ended
    return [json.loads(each) for each in result.body.decode().splitlines()]


def native_turn(result):
    """(thinking, content, calls, the reason or the error). There is one ending, and it comes last."""
    *earlier, last = lines_of(result)
    assert all(each["done"] is False and each["model"] and each["created_at"] for each in earlier)
    assert last.get("done") is True or isinstance(last["error"], str)
    messages = [each["message"] for each in (*earlier, last) if "error" not in each]
    assert all(message["role"] == "assistant" for message in messages)
    calls = [call["function"] for message in messages for call in message.get("tool_calls", ())]
    return (
        "".join(message.get("thinking", "") for message in messages),
        "".join(message["content"] for message in messages),
        [(call["name"], call["arguments"]) for call in calls],
        last.get("error") or last["done_reason"],
    )
