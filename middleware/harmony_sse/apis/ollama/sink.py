"""Writes turn events as the lines of /api/chat, or as one response, and failures in Ollama's shape.

A line of the upstream's that needs no change keeps its bytes.
"""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

import msgspec

from ...base.codec import Json, as_object, dumps, omit
from ...base.errors import Failure, LimitExceeded
from ...base.ndjson import line_of, on_one_line
from ...harmony.events import Answer, Event, Reasoning, ToolCall
from ...harmony.read.ending import Ending
from ...stream.facts import Durations, NextGeneration, Origin, Output, Unread
from ...stream.protocols import FastSink, Setup, Shortcut
from ...stream.usage import Counts
from ..chat.writing import Unsent
from .source import Line

_ROUTED = ("content", "thinking", "tool_calls")
_OF_THE_LAST_LINE = ("done_reason", "prompt_eval_count", "eval_count")
_EVENT_BYTES = 100  # about what one takes in memory, besides its text
_LOGPROB_BYTES = 400
_MAX_WAITING = 32  # lines
_TEXT = "\0"  # stands for an event's text in a template


class OllamaSink(FastSink):
    def __init__(self, setup: Setup, streaming: bool) -> None:
        self.id = f"ollama-{os.urandom(12).hex()}"  # for reports alone, as the format has none
        self._streaming = streaming
        self._limit = setup.settings.max_body_bytes
        self._head = {"model": setup.options.model, "created_at": _now()}
        self._durations: Counter[str] = Counter()
        self._last: Line | None = None  # the upstream's own last line, which waits for the ending
        # What is still to be written.
        self._waiting: list[Line] = []  # they may still go out as they came, once held text has its place
        self._events: list[Event] = []
        self._logprobs: list[Json] = []
        self._size = 0

    def feed(self, events: list[Event], origin: Origin, is_undecided: Callable[[], bool]) -> bytes:
        if isinstance(origin, Durations):
            self._durations.update(origin.nanoseconds)
            return b""
        if isinstance(origin, Unread):
            return self.keep_alive() if origin.raw.startswith(b":") else b""
        self._keep(events, origin)
        if isinstance(origin, NextGeneration):
            self._last = None
        elif isinstance(origin, Line) and origin.payload.get("done"):
            self._last = origin
        if not self._streaming or self._last:
            return b""
        if isinstance(origin, Line):
            self._waiting.append(origin)
            if len(self._waiting) <= _MAX_WAITING and is_undecided():
                return b""
        return self._write(origin)

    def finish(self, ending: Ending, usage: Counts | None) -> bytes:
        if ending.failure:
            error = error_body(ending.failure)
            return self._write(None) + line_of(error) if self._streaming else dumps(error)
        last = self._last
        reason = "stop" if ending.reason == "tool_calls" else ending.reason
        has_other_counts = usage is not None and usage.is_sum
        is_true = last is not None and last.payload.get("done_reason") == reason and not has_other_counts
        if last and is_true and self._is_all_of(lines := [*self._waiting, last]):
            return b"".join(line.raw for line in lines)
        out = self._write(None) if self._streaming else b""
        counts = {"prompt_eval_count": usage.prompt, "eval_count": usage.generated} if usage else {}
        end = {"done": True, "done_reason": reason, **self._durations}
        payload = self._take(last) | end | {key: count for key, count in counts.items() if count}
        return out + line_of(payload) if self._streaming else dumps(payload)

    def keep_alive(self) -> bytes:
        return line_of(self._payload(None, [], []))

    def shortcut(self, origin: Output, event: Reasoning | Answer | None) -> Shortcut | None:
        if origin.logprobs or self._waiting:
            return None
        if event is None:
            return None if isinstance(origin, Line) else Shortcut()
        if isinstance(origin, Line):
            return Shortcut(keeps_bytes=True) if Unsent([event]).is_all_of(origin.delta) else None
        line = line_of(self._payload(None, [type(event)(_TEXT)], []))
        head, _, tail = line.rpartition(on_one_line(_TEXT))
        return Shortcut(render=lambda text: head + on_one_line(text) + tail)

    def _keep(self, events: list[Event], origin: Origin) -> None:
        logprobs = origin.logprobs if isinstance(origin, Output) else []
        self._events += events
        self._logprobs += logprobs
        if isinstance(origin, Output) and not self._streaming:
            self._size += _EVENT_BYTES * len(events) + len(origin.delta.text) + _LOGPROB_BYTES * len(logprobs)
            if self._size > self._limit:
                raise LimitExceeded("the response", f"max_body_bytes={self._limit}")

    def _write(self, origin: Origin | None) -> bytes:
        lines = self._waiting
        self._waiting = []
        if lines and self._is_all_of(lines):
            self._take(None)
            return b"".join(line.raw for line in lines)
        return line_of(self._take(origin)) if self._events or self._logprobs else b""

    def _is_all_of(self, lines: list[Line]) -> bool:
        """Whether they hold just what is still to be written."""
        unsent = Unsent(self._events)
        ours = [(call.name, call.arguments) for call in unsent.calls if isinstance(call, ToolCall)]
        return (
            all(line.raw for line in lines)
            and unsent.reasoning == "".join(line.delta.reasoning for line in lines)
            and unsent.content == "".join(line.delta.content for line in lines)
            and ours == [(call.name, call.arguments) for line in lines for call in line.delta.calls]
            and self._logprobs == [entry for line in lines for entry in line.logprobs]
        )

    def _take(self, origin: Origin | None) -> Json:
        payload = self._payload(origin, self._events, self._logprobs)
        self._events = []
        self._logprobs = []
        return payload

    def _payload(self, origin: Origin | None, events: Sequence[Event], logprobs: list[Json]) -> Json:
        """With whatever else the upstream's line carries."""
        fields = origin.payload if isinstance(origin, Line) else {}
        unsent = Unsent(events)
        message = {"role": "assistant", "content": unsent.content, **omit(as_object(fields.get("message")), *_ROUTED)}
        if unsent.reasoning:
            message["thinking"] = unsent.reasoning
        if unsent.calls:
            message["tool_calls"] = [_call(call) for call in unsent.calls if isinstance(call, ToolCall)]
        payload = self._head | omit(fields, "logprobs", *_OF_THE_LAST_LINE) | {"message": message, "done": False}
        return payload | {"logprobs": logprobs} if logprobs else payload


def _now() -> str:
    return datetime.fromtimestamp(time.time(), UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def _call(call: ToolCall) -> Json:
    """The arguments keep their numbers as the model wrote them. Only a line break would break a line."""
    arguments = msgspec.Raw(call.arguments.replace("\n", " ").replace("\r", " ").encode())
    return {"id": call.id, "function": {"index": call.index, "name": call.name, "arguments": arguments}}


def error_body(failure: Failure) -> Json:
    """Clients read only `error`."""
    return {"error": failure.message} | ({"cause": failure.cause} if failure.cause else {})
