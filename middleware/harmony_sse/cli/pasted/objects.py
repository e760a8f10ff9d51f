"""JSON objects with no `data:` before them: responses, the events of streams, and messages alone."""

from __future__ import annotations

from ...base.codec import Json, as_object, as_objects, as_text
from ...base.upstream_errors import failure_in
from . import to_chat
from .found import Pasted, Unreadable
from .raw import has_whole_header
from .stream import Turns, dialect_of
from .values import Value

_MESSAGE_KEYS = frozenset(("content", "reasoning", "reasoning_content", "tool_calls"))
# These say something of the turn that a chat message has no place for.
_FOREIGN_KEYS = ("thinking", "channel", "recipient", "function_call", "type", "additional_kwargs")


def read_objects(objects: list[Value]) -> list[Pasted]:
    if len(objects) == 1:
        return [_read_alone(*objects[0])]
    turns: list[Pasted] = []
    streams = Turns()
    is_streaming = False
    for payload, line in objects:
        if _is_event(payload, is_streaming):
            streams.add_event(payload, line)
            is_streaming = not _is_last_completion(payload)
            continue
        _refuse_a_possible_delta(payload, line)
        turns += streams.finish()
        turns.append(_read_whole(payload, line))
        streams = Turns()
        is_streaming = False
    return turns + streams.finish()


def _read_alone(payload: Json, line: int) -> Pasted:
    if payload.get("type") in ("response.completed", "response.incomplete"):
        return _read_whole(as_object(payload.get("response")), line)
    return _read_whole(payload, line)


def _is_event(payload: Json, is_streaming: bool) -> bool:
    choices = as_objects(payload.get("choices"))
    if not choices:
        is_aside = payload.get("choices") == [] or payload.get("type") == "ping"
        ends_the_stream = is_streaming and failure_in(payload) is not None
        return is_aside or ends_the_stream or dialect_of(payload) is not None
    if to_chat.is_completion(choices[0]):
        return is_streaming or not choices[0].get("finish_reason")
    return not choices[0].get("message")


def _is_last_completion(payload: Json) -> bool:
    """After it, a completion with a finish reason is a whole response."""
    choices = as_objects(payload.get("choices"))
    return any(to_chat.is_completion(choice) and choice.get("finish_reason") for choice in choices)


def _refuse_a_possible_delta(payload: Json, line: int) -> None:
    """A delta looks just like a message, so among several each must be plainly whole."""
    if not _is_message(payload):
        return
    has_reasoning = payload.get("reasoning") or payload.get("reasoning_content")
    has_answer = payload.get("content") or payload.get("tool_calls")
    if not (has_reasoning and has_answer) and not has_whole_header(as_text(payload.get("content"))):
        raise Unreadable(f"line {line}: this may be a message or one delta of a stream; keep the whole chunks")


def _read_whole(payload: Json, line: int) -> Pasted:
    return Pasted("json", line, [_as_response(payload, line)])


def _as_response(payload: Json, line: int) -> Json:
    if as_objects(payload.get("choices")):
        return to_chat.from_completion(payload, "message")
    if isinstance(payload.get("output"), list) or failure_in(payload):
        return payload
    if _is_messages_body(payload):
        return to_chat.from_messages_body(payload, line)
    if _is_message(payload):
        return {"choices": [{"index": 0, "message": {"role": "assistant", **payload}}]}
    if "finish_reason" in payload and _is_message(as_object(payload.get("message"))):
        return {"choices": [{**payload, "index": 0}]}
    raise Unreadable(f"line {line}: this JSON is no response: {_what_it_is(payload)}")


def _is_messages_body(payload: Json) -> bool:
    if payload.get("role") != "assistant" or not isinstance(payload.get("content"), list):
        return False
    kinds = [block.get("type") for block in as_objects(payload["content"])]
    return "stop_reason" in payload or "tool_use" in kinds or "thinking" in kinds


def _is_message(payload: Json) -> bool:
    if not _MESSAGE_KEYS & payload.keys() or any(map(payload.get, _FOREIGN_KEYS)):
        return False
    if not all("function" in call for call in as_objects(payload.get("tool_calls"))):
        return False
    return payload.get("role") == "assistant" or payload.keys() <= _MESSAGE_KEYS


def _what_it_is(payload: Json) -> str:
    if "messages" in payload or "prompt" in payload or "input" in payload:
        return "it is a request"
    if payload.get("role") in ("system", "developer", "user", "tool"):
        return "it is a message to the model; keep only the assistant's"
    if "done" in payload:
        return "it is from Ollama's own API; save what its /v1 routes send"
    if "log" in payload or "msg" in payload or isinstance(payload.get("message"), str):
        return "it is a log record; keep only the output that it quotes"
    return "it has no choices, output or error, and is no chat message"
