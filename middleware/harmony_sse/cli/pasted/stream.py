"""SSE lines, or JSON objects with no `data:` before them, and where one turn ends and the next begins."""

from __future__ import annotations

import re
from collections import Counter
from typing import Literal, NamedTuple

from ...base.codec import Json, as_object, as_objects, as_text
from ...base.upstream_errors import failure_in
from ...engines import LATE_TEXT_ID
from ...harmony.markers import MARKER
from . import to_chat
from .found import Block, Pasted, Unreadable
from .ollama import is_line
from .raw import has_whole_header
from .values import Value, depth_of, parse

_SSE_LINE = re.compile(r"\s*+(data|event|id|retry|):\s?(.*)", re.DOTALL)
_HAS_DATA = re.compile(r"^[ \t]*+data:\s*+(\{|\[DONE\])", re.MULTILINE)
Dialect = Literal["chat", "responses", "messages"]

_OPENING_EVENTS = ("response.created", "message_start")
_CLOSING_EVENTS = ("response.completed", "response.incomplete", "response.failed", "message_stop")
_MESSAGE_KEYS = frozenset(("content", "reasoning", "reasoning_content", "tool_calls"))
# These say something of the turn that a chat message has no place for.
_FOREIGN_KEYS = ("thinking", "channel", "recipient", "function_call", "type", "additional_kwargs")


def is_stream(text: str) -> bool:
    first_line = text.lstrip().partition("\n")[0]
    if _SSE_LINE.match(first_line):
        return True
    return bool(_HAS_DATA.search(text)) and not MARKER.search(first_line)


def read_stream(block: Block) -> list[Pasted]:
    reader = _StreamReader()
    for number, line in block.numbered():
        reader.feed(line, number)
    turns = reader.finish()
    if not turns:
        raise Unreadable(f"line {block.first_line}: the stream holds no event")
    return turns


class _StreamReader:
    """Blank lines get lost in pasting, so an event ends where its JSON does."""

    def __init__(self) -> None:
        self._turns = Turns()
        self._data: list[str] = []  # of the unfinished event
        self._depth = 0
        self._first_line = 0

    def feed(self, line: str, number: int) -> None:
        if not line.strip():
            self._end_event()
        elif field := _SSE_LINE.match(line):
            if field[1] == "data":
                self._add_data(field[2].strip(), number)
        elif not self._is_curl_error(line):
            raise Unreadable(f"line {number}: not a line of an SSE stream, which begins with data:, event: or a colon")

    def finish(self) -> list[Pasted]:
        self._end_event()
        return self._turns.finish()

    def _is_curl_error(self, line: str) -> bool:
        """curl reports a cut connection after the last event."""
        return line.startswith("curl: (") and not self._data

    def _add_data(self, data: str, number: int) -> None:
        if not data:
            return
        if not self._data:
            if data == "[DONE]":
                self._turns.add_done()
                return
            self._first_line = number
        self._data.append(data)
        self._depth += depth_of(data)
        if self._depth <= 0:
            self._end_event()

    def _end_event(self) -> None:
        if not self._data:
            return
        payload = parse(Block("\n".join(self._data), self._first_line))
        if not isinstance(payload, dict):
            raise Unreadable(f"line {self._first_line}: the data is not a JSON object")
        self._turns.add_event(payload, self._first_line)
        self._data = []
        self._depth = 0


class _Event(NamedTuple):
    payload: Json
    line: int


def dialect_of(event: Json) -> Dialect | None:
    """None for what any stream may hold, such as an error or the usage."""
    kind = as_text(event.get("type"))
    if kind.startswith("response."):
        return "responses"
    if kind.startswith(("message_", "content_block_")):
        return "messages"
    return "chat" if as_objects(event.get("choices")) else None


class Turns:
    """Takes the events of any number of streams."""

    def __init__(self) -> None:
        self._events: list[_Event | None] = []  # None is [DONE]

    def add_event(self, payload: Json, line: int) -> None:
        self._events.append(_Event(payload, line))

    def add_done(self) -> None:
        self._events.append(None)

    def finish(self) -> list[Pasted]:
        # Some gateways give each chunk an id of its own, so only one that recurs stands for a response.
        uses = Counter(_id_of(event.payload) for event in self._events if event)
        streams: list[_Stream] = []
        for event in self._events:
            if event is None:
                if streams:
                    streams[-1].add_done()
                continue
            own_id = _id_of(event.payload)
            response_id = own_id if uses[own_id] > 1 else ""
            if not streams or streams[-1].is_followed_by(event, response_id):
                streams.append(_Stream(event.line))
            streams[-1].add(event.payload, response_id)
        return [stream.turn() for stream in streams]


class _Stream:
    def __init__(self, line: int) -> None:
        self._line = line
        self._payloads: list[Json] = []
        self._dialect: Dialect | None = None
        self._id = ""
        self._last_id = ""
        self._roles = 0
        self._has_ended = False
        self._is_done = False

    def add(self, payload: Json, response_id: str) -> None:
        self._payloads.append(payload)
        self._dialect = self._dialect or dialect_of(payload)
        self._id = self._id or response_id
        self._last_id = _id_of(payload) or self._last_id
        self._roles += _has_role(payload)
        self._has_ended |= _ends_a_turn(payload)

    def add_done(self) -> None:
        self._is_done = True

    def is_followed_by(self, event: _Event, response_id: str) -> bool:
        """Whether the event belongs to the next turn."""
        payload = event.payload
        dialect = dialect_of(payload)
        if dialect is None:
            return self._is_done and failure_in(payload) is not None
        if self._is_done:
            return True
        if self._dialect is None:
            return self._has_ended
        has_other_id = bool(self._id and response_id) and response_id != self._id
        is_another = has_other_id or dialect != self._dialect or payload.get("type") in _OPENING_EVENTS
        if self._has_ended:
            return is_another or self._begins_again(payload)
        if is_another:
            raise Unreadable(
                f"line {event.line}: another response begins before that of line {self._line} has ended; "
                "keep the events of one"
            )
        return False

    def turn(self) -> Pasted:
        if self._dialect == "messages":
            chunks = to_chat.from_messages_stream(self._payloads, self._line)
            if not chunks:
                raise Unreadable(f"line {self._line}: this Messages stream holds no output")
            return Pasted("sse", self._line, chunks, done=self._payloads[-1].get("type") == "message_stop")
        if self._dialect is None and not self._has_ended:
            raise Unreadable(f"line {self._line}: this is no chat, completions, Responses or Messages stream")
        payloads = [to_chat.from_completion(payload, "delta") for payload in self._payloads]
        return Pasted("sse", self._line, payloads, done=self._is_done)

    def _begins_again(self, payload: Json) -> bool:
        """Some engines repeat the role in every chunk, and send more text after the finish reason."""
        choice = _first_choice(payload)
        if self._roles == 1 and _has_role(payload) and not payload.get("usage"):
            return not choice.get("finish_reason")
        has_text = choice.get("text") or as_object(choice.get("delta")).get("content") or choice.get("message")
        return bool(has_text) and _id_of(payload) not in ("", self._last_id)


def _id_of(payload: Json) -> str:
    own_id = as_text(payload.get("id"))
    return own_id if dialect_of(payload) == "chat" and own_id != LATE_TEXT_ID else ""


def _first_choice(payload: Json) -> Json:
    return next((choice for choice in as_objects(payload.get("choices")) if not choice.get("index")), {})


def _ends_a_turn(payload: Json) -> bool:
    has_finished = _first_choice(payload).get("finish_reason")
    return bool(has_finished or failure_in(payload)) or payload.get("type") in _CLOSING_EVENTS


def _has_role(payload: Json) -> bool:
    return bool(as_object(_first_choice(payload).get("delta")).get("role"))


def read_objects(objects: list[Value]) -> list[Pasted]:
    if is_line(objects[0].value):
        return _read_lines(objects)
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


def _read_lines(objects: list[Value]) -> list[Pasted]:
    """Of Ollama's own API."""
    turns: list[Pasted] = []
    has_ended = True
    for payload, line in objects:
        if not (is_line(payload) or failure_in(payload)):
            raise Unreadable(f"line {line}: this is no line of Ollama's, as those before it are")
        if has_ended:
            turns.append(Pasted("ndjson", line))
        turns[-1].payloads.append(payload)
        has_ended = payload.get("done") is not False
    return turns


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
    if "log" in payload or "msg" in payload or isinstance(payload.get("message"), str):
        return "it is a log record; keep only the output that it quotes"
    return "it has no choices, output or error, and is no chat message"
