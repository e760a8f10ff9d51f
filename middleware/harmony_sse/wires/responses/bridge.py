"""Serves /responses from a chat turn: the same reply and recovery, with another sink."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from ...base.codec import Json, as_count, as_object, as_text, dumps
from ...base.errors import Failure
from ...engines import Served
from ...harmony.ending import Ending
from ...harmony.events import Answer, Event, Reasoning
from ...harmony.reader import TurnReader
from ...pipeline.fast_path import Render
from ...pipeline.keepalive import KeepAlive
from ...request.options import Asked
from ...settings import Settings
from ..chat.pieces import Piece
from ..chat.reply import ChatReply
from ..chat.sink import Sink
from .reply import KEEP_ALIVE
from .writer import ResponseWriter, blank_response

_ECHOED = (
    "instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning", "temperature", "text",
    "tool_choice", "tools", "top_p", "user",
)  # fmt: skip


class BridgedReply(ChatReply):
    api = "responses"
    translates = True

    def __init__(self, asked: Asked, settings: Settings, served: Served, request: Json) -> None:
        super().__init__(asked, replace(settings, tool_calls="whole"), served)
        echoed = {key: request[key] for key in _ECHOED if request.get(key) is not None}
        self._response = blank_response(asked.model) | echoed | {"store": False}

    def _make_sink(self) -> Sink:
        return _BridgeSink(self._response, self.asked, self.settings)


class _BridgeSink:
    def __init__(self, response: Json, asked: Asked, settings: Settings) -> None:
        self._response = response
        self._asked = asked
        self._writer = ResponseWriter(asked.model, settings.max_body_bytes, asked.exclude_reasoning)
        self._keepalive = KeepAlive(settings.keepalive)

    @property
    def id(self) -> str:
        return as_text(self._response["id"])

    def write(self, piece: Piece, events: list[Event], reader: TurnReader | None) -> bytes:
        self._writer.check()
        if refusal := as_text(piece.delta.get("refusal")):
            events = [*events, Answer(refusal)]
        out = self.pause(events)
        return KEEP_ALIVE if self._asked.stream and self._keepalive.due(out) else out

    def aside(self, raw: bytes, chunk: Json | None, intact: bool) -> bytes:
        return raw if chunk is None and self._asked.stream else b""

    def pause(self, events: list[Event]) -> bytes:
        out = self._writer.start(self._response) + self._writer.write(events)
        return out if self._asked.stream else b""

    def end_choice(self, index: int, events: list[Event], ending: Ending) -> bytes:
        return self.pause(events)

    def finish(self, ending: Ending, usage: Json | None, done: bytes | None) -> bytes:
        usage = _usage(usage) if usage else None
        out = self._writer.start(self._response) + self._writer.finish(ending, usage)
        if self._asked.stream:
            return out
        return dumps(ending.failure.body() if ending.failure else self._writer.final(ending, usage))

    def abort(self, failure: Failure) -> bytes:
        return self._writer.abort(failure) if self._asked.stream else dumps(failure.body())

    def fast_path(self, probe: Piece, event: Reasoning | Answer) -> Render | bool:
        silent = not self._asked.stream or (self._asked.exclude_reasoning and isinstance(event, Reasoning))
        return not silent and partial(self._writer.spliced, type(event))


def _usage(usage: Json) -> Json:
    def count(holder: object, key: str) -> int:
        return as_count(as_object(holder).get(key)) or 0

    read, written = count(usage, "prompt_tokens"), count(usage, "completion_tokens")
    cached = count(usage.get("prompt_tokens_details"), "cached_tokens")
    return {
        "input_tokens": read,
        "input_tokens_details": {"cached_tokens": cached},
        "output_tokens": written,
        "output_tokens_details": {
            "reasoning_tokens": count(usage.get("completion_tokens_details"), "reasoning_tokens")
        },
        "total_tokens": read + written,
    }
