"""Ollama's saved output, respelled for the commands that show it or play it again."""

from __future__ import annotations

from ...apis.chat.generate import as_completion
from ...apis.ollama.source import delta_in, is_a_turn
from ...base.codec import Json, as_object, as_objects, as_text
from ...engines import OLLAMA_FINGERPRINT
from ...harmony.markers import HEADER_MARKERS

_BROKEN = "\ufffd"  # logprobs have it for each part of a split character


def is_line(payload: Json) -> bool:
    """Of /api/chat or /api/generate."""
    return is_a_turn(payload) or (isinstance(payload.get("done"), bool) and isinstance(payload.get("response"), str))


def is_raw(lines: list[Json]) -> bool:
    return any(line.get("response") in HEADER_MARKERS for line in lines)


def as_chat_line(line: Json) -> Json:
    """For a line of /api/generate that Ollama's parser has had."""
    if "response" not in line:
        return line
    return {**line, "message": {"role": "assistant", "content": line["response"], "thinking": line.get("thinking")}}


def as_chunk(payload: Json) -> Json:
    """A line as a chat chunk. Anything else stays as it is."""
    if not is_line(payload):
        return payload
    chunk = as_completion(payload)
    delta = delta_in(as_chat_line(payload))
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in delta.calls
    ]
    chunk["choices"][0]["message"] = {"reasoning": delta.reasoning, "content": delta.content, "tool_calls": calls}
    return chunk


def raw_lines_in(chunks: list[Json]) -> list[Json]:
    """The raw output that a /v1 stream's logprobs spell. None where they do not spell all of it."""
    if not chunks or chunks[0].get("system_fingerprint", OLLAMA_FINGERPRINT) != OLLAMA_FINGERPRINT:
        return []
    lines: list[Json] = []
    for choice in (choice for chunk in chunks for choice in as_objects(chunk.get("choices"))):
        lines += ({"response": token, "done": False} for token in _tokens_in(choice))
        if reason := choice.get("finish_reason"):
            lines.append({"response": "", "done": True, "done_reason": "stop" if reason == "tool_calls" else reason})
    is_whole = not any(_BROKEN in line["response"] for line in lines)
    return lines if is_whole and is_raw(lines) else []


def _tokens_in(choice: Json) -> list[str]:
    tokens = [as_text(entry.get("token")) for entry in as_objects(as_object(choice.get("logprobs")).get("content"))]
    delta = as_object(choice.get("delta"))
    sent = as_text(delta.get("reasoning")) + as_text(delta.get("content"))
    return [sent] if sent and _BROKEN in "".join(tokens) else tokens
