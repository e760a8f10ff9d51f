"""A response as a plain client assembles it, with no repairs."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..base.codec import Json, as_object, as_objects, as_text, load_object
from ..base.sse import Framer, data_of
from ..base.upstream_errors import failure_in
from ..wires.chat.chunk import read_choice
from ..wires.responses.items import text_of


@dataclass
class Seen:
    reasoning: str = ""
    content: str = ""
    tool_calls: list[dict[str, str]] = field(default_factory=list)
    finish_reason: str | None = None
    error: str | None = None


def assemble(body: bytes) -> Seen:
    """From a chat or Responses body, streamed or not. Of several choices, the first."""
    seen, calls = Seen(), dict[object, dict[str, str]]()
    if whole := load_object(body):
        payloads = [whole]
    else:
        payloads = [load_object(data_of(event) or b"") or {} for event in Framer(len(body)).feed(body + b"\n\n")]
    for payload in payloads:
        if failure := failure_in(as_object(payload.get("response")) or payload):
            seen.error = failure.message
        _add_response(seen, calls, payload)
        for choice in as_objects(payload.get("choices")):
            chunk = read_choice(b"", payload, choice, whole="message" in choice)
            if chunk.choice == 0:
                seen.reasoning += chunk.delta.reasoning
                seen.content += chunk.delta.content
                seen.finish_reason = chunk.finish or seen.finish_reason
                for call in chunk.delta.calls:
                    _add_call(calls, call.index, call.name, call.arguments)
    seen.tool_calls = list(calls.values())
    return seen


def _add_response(seen: Seen, calls: dict[object, dict[str, str]], payload: Json) -> None:
    kind, delta, item = as_text(payload.get("type")), as_text(payload.get("delta")), as_object(payload.get("item"))
    if kind == "response.reasoning_text.delta":
        seen.reasoning += delta
    elif kind == "response.output_text.delta":
        seen.content += delta
    elif kind == "response.function_call_arguments.delta" or (kind.endswith("added") and "call_id" in item):
        _add_call(calls, str(payload.get("output_index")), as_text(item.get("name")), delta)
    elif kind in ("response.completed", "response.incomplete"):
        seen.finish_reason = kind.removeprefix("response.")
    elif "output" in payload:
        seen.finish_reason = as_text(payload.get("status")) or None
        for at, item in enumerate(as_objects(payload["output"])):
            seen.reasoning += text_of(item) if item.get("type") == "reasoning" else ""
            seen.content += text_of(item) if item.get("type") == "message" else ""
            if item.get("type") == "function_call":
                _add_call(calls, at, as_text(item.get("name")), text_of(item))


def _add_call(calls: dict[object, dict[str, str]], index: object, name: str, arguments: str) -> None:
    call = calls.setdefault(index, {"name": "", "arguments": ""})
    call["name"] += name
    call["arguments"] += arguments
