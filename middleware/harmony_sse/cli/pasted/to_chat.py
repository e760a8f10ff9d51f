"""Completions and Anthropic's Messages in the chat form, in which they are repaired."""

from __future__ import annotations

import json

from ...base.codec import Json, as_object, as_objects, as_text
from .found import Unreadable

_FINISH_OF = {"tool_use": "tool_calls", "max_tokens": "length", "refusal": "content_filter"}
_BLOCKS = ("text", "thinking", "redacted_thinking", "tool_use")


def from_completion(payload: Json, key: str) -> Json:
    """A response from /v1/completions is raw text in an envelope. Any other is left as it is."""
    for choice in as_objects(payload.get("choices")):
        if is_completion(choice):
            choice[key] = {"content": as_text(choice.pop("text"))}
    return payload


def is_completion(choice: Json) -> bool:
    return "text" in choice and not choice.get("delta") and not choice.get("message")


def from_messages_body(body: Json, line: int) -> Json:
    blocks = [_known(block, line) for block in as_objects(body.get("content"))]
    message: Json = {"role": "assistant", "content": "".join(as_text(block.get("text")) for block in blocks)}
    if reasoning := "".join(as_text(block.get("thinking")) for block in blocks):
        message["reasoning_content"] = reasoning
    if calls := [_call(block, _input_of(block)) for block in blocks if block["type"] == "tool_use"]:
        message["tool_calls"] = calls
    return {"choices": [{"index": 0, "message": message, "finish_reason": _finish_of(body)}]}


def from_messages_stream(events: list[Json], line: int) -> list[Json]:
    stream = _MessagesStream(line)
    return [chunk for event in events if (chunk := stream.chunk_for(event))]


class _MessagesStream:
    def __init__(self, line: int) -> None:
        self._line = line
        self._call_of: dict[str, int] = {}  # by the index of its block
        self._first_input: dict[str, str] = {}  # which stands, unless deltas follow
        self._calls = 0

    def chunk_for(self, event: Json) -> Json | None:
        index = str(event.get("index"))
        delta = as_object(event.get("delta"))
        match event.get("type"):
            case "message_start":
                return _chunk({"role": "assistant"})
            case "content_block_start":
                return self._start_block(index, _known(as_object(event.get("content_block")), self._line))
            case "content_block_delta" if delta.get("partial_json"):
                self._first_input.pop(index, None)
                return self._arguments(index, as_text(delta["partial_json"]))
            case "content_block_delta":
                return _text_chunk(delta)
            case "content_block_stop" if index in self._first_input:
                return self._arguments(index, self._first_input.pop(index))
            case "message_delta":
                return _chunk({}, _finish_of(delta))
            case "error":
                return event
        return None

    def _start_block(self, index: str, block: Json) -> Json | None:
        if block["type"] != "tool_use":
            return _text_chunk(block)
        self._call_of[index] = self._calls
        self._calls += 1
        self._first_input[index] = _input_of(block)
        return _chunk({"tool_calls": [{"index": self._call_of[index], **_call(block, "")}]})

    def _arguments(self, index: str, text: str) -> Json:
        if index not in self._call_of:
            raise Unreadable(f"line {self._line}: this Messages stream lacks the start of a tool_use block")
        return _chunk({"tool_calls": [{"index": self._call_of[index], "function": {"arguments": text}}]})


def _known(block: Json, line: int) -> Json:
    if block.get("type") not in _BLOCKS:
        raise Unreadable(f"line {line}: this Messages turn has a block that is no text, thinking or tool_use")
    return block


def _text_chunk(holder: Json) -> Json | None:
    if thinking := as_text(holder.get("thinking")):
        return _chunk({"reasoning_content": thinking})
    text = as_text(holder.get("text"))
    return _chunk({"content": text}) if text else None


def _chunk(delta: Json, finish: str | None = None) -> Json:
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def _call(block: Json, arguments: str) -> Json:
    return {"id": block.get("id"), "type": "function", "function": {"name": block.get("name"), "arguments": arguments}}


def _input_of(block: Json) -> str:
    return json.dumps(block.get("input", {}), ensure_ascii=False, separators=(",", ":"))


def _finish_of(holder: Json) -> str | None:
    reason = as_text(holder.get("stop_reason"))
    return _FINISH_OF.get(reason, "stop") if reason else None
