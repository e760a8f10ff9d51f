"""Writes a Responses stream or body from turn events alone, for an upstream that speaks chat."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from ...base.codec import Json, as_text, dumps
from ...base.errors import Failure
from ...harmony.ending import Ending
from ...harmony.events import Answer, Event, Reasoning
from ...pipeline.facts import Output, SideEvent, Unread
from ...pipeline.keepalive import KeepAlive
from ...pipeline.parts import MakeSink, Render, Setup, Sink
from ...pipeline.usage import Counts
from ..openai_usage import RESPONSES_USAGE
from .writer import KEEP_ALIVE, ResponseWriter, blank_response

_ECHOED = (
    "instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning", "temperature", "text",
    "tool_choice", "tools", "top_p", "user",
)  # fmt: skip


def sink_for(request: Json) -> MakeSink:
    echoed = {key: request[key] for key in _ECHOED if request.get(key) is not None}
    return partial(BridgeSink, blank_response(as_text(request.get("model"))) | echoed | {"store": False})


class BridgeSink(Sink):
    def __init__(self, response: Json, setup: Setup, streaming: bool) -> None:
        self._response = response
        self._streaming = streaming
        self._writer = ResponseWriter(setup.options.model, setup.settings.max_body_bytes)
        self._keepalive = KeepAlive(setup.settings.keepalive)

    @property
    def id(self) -> str:
        return as_text(self._response["id"])

    def feed(self, events: list[Event], origin: Output, *, is_undecided: Callable[[], bool]) -> bytes:
        self._writer.check()
        out = self._write([*events, Answer(origin.refusal)] if origin.refusal else events)
        return KEEP_ALIVE if self._streaming and self._keepalive.is_due(out) else out

    def side_event(self, event: SideEvent) -> bytes:
        return event.raw if isinstance(event, Unread) and self._streaming else b""

    def pause(self, events: list[Event]) -> bytes:
        return self._write(events)

    def end_choice(self, index: int, events: list[Event], ending: Ending) -> bytes:
        return self._write(events)

    def finish(self, ending: Ending, usage: Counts | None) -> bytes:
        fields = RESPONSES_USAGE.translate(usage) if usage else None
        out = self._writer.start(self._response) + self._writer.finish(ending, fields)
        if self._streaming:
            return out
        return dumps(ending.failure.body() if ending.failure else self._writer.final(ending, fields))

    def abort(self, failure: Failure) -> bytes:
        return self._writer.abort(failure) if self._streaming else dumps(failure.body())

    def fast_path(self, probe: Output, event: Reasoning | Answer) -> Render | None:
        return partial(self._writer.spliced, type(event)) if self._streaming else None

    def _write(self, events: list[Event]) -> bytes:
        out = self._writer.start(self._response) + self._writer.write(events)
        return out if self._streaming else b""
