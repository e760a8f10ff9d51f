"""Writes a Responses stream or body from turn events alone, for an upstream that speaks chat."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial

from ...base.codec import Json, as_text, dumps
from ...base.errors import Failure
from ...base.sse import KEEP_ALIVE
from ...harmony.events import Answer, Event, Reasoning
from ...harmony.read.ending import Ending
from ...stream.facts import Output, SideEvent, Unread
from ...stream.protocols import MakeSink, Setup, Shortcut, Sink
from ...stream.reply import KeepAlive
from ...stream.usage import Counts
from ..openai_fields import RESPONSES_USAGE
from .references import Kept
from .tools import Shapes
from .writer import ResponseWriter, blank_response, status_of

# What a response repeats of its request, with the defaults. Open Responses requires every key.
_ECHOED: Json = {
    "instructions": None, "previous_response_id": None, "max_output_tokens": None, "max_tool_calls": None,
    "metadata": {}, "parallel_tool_calls": True, "tool_choice": "auto", "truncation": "disabled", "temperature": 1.0,
    "top_p": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0, "top_logprobs": 0, "background": False,
    "safety_identifier": None, "prompt_cache_key": None, "user": None,
}  # fmt: skip
_NOT_YET = {"completed_at": None, "usage": None}
_OF_A_FUNCTION = {"description": None, "parameters": None, "strict": None}
_OF_A_SCHEMA = {"description": None, "strict": False}


def sink_for(request: Json, kept: Kept | None) -> MakeSink:
    """`request` has been checked, and has no nulls."""
    response = blank_response(as_text(request.get("model"))) | _NOT_YET
    response |= {key: request.get(key, default) for key, default in _ECHOED.items()}
    response |= {
        "tools": [_OF_A_FUNCTION | tool if tool["type"] == "function" else tool for tool in request.get("tools", ())],
        "reasoning": {"effort": None, "summary": None} | request.get("reasoning", {}),
        "text": _echoed_text(request.get("text", {})),
        "service_tier": "default",
        "store": kept is not None,
    }
    return partial(BridgeSink, response, kept)


def _echoed_text(text: Json) -> Json:
    format = text.get("format") or {"type": "text"}
    return {**text, "format": _OF_A_SCHEMA | format if format["type"] == "json_schema" else format}


class BridgeSink(Sink):
    def __init__(self, response: Json, kept: Kept | None, setup: Setup, streaming: bool) -> None:
        self._kept = kept
        self._notes = setup.notes
        self._response = response
        self._streaming = streaming
        self._writer = ResponseWriter(setup, Shapes(response), names_phases=True)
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
        out = self._write(events) + self._writer.close(cut=status_of(ending) != "completed")
        if self._kept and self._notes and not ending.failure:
            self._kept.note(self._notes, self.id, self._writer.output)
        return out if self._streaming else b""

    def finish(self, ending: Ending, usage: Counts | None) -> bytes:
        fields = RESPONSES_USAGE.translate(usage) if usage and not usage.lacks_the_prompt else None
        base = {
            "completed_at": int(time.time()) if status_of(ending) == "completed" else None,
            "store": bool(self._kept and self._notes and self._notes.are_kept),
        }
        out = self._writer.start(self._response) + self._writer.finish(ending, fields, base)
        if self._streaming:
            return out
        return dumps(ending.failure.body() if ending.failure else self._writer.final(ending, fields, base))

    def abort(self, failure: Failure) -> bytes:
        if not self._streaming:
            return dumps(failure.body())
        return self._writer.finish(Ending(failure=failure), None, {"store": False})

    def fast_path(self, origin: Output, events: list[Event]) -> Shortcut | None:
        if not self._streaming:
            return None
        if not events:
            return Shortcut(render=self._while_held)
        return Shortcut(render=partial(self._writer.spliced, Answer if isinstance(events[0], Answer) else Reasoning))

    def _while_held(self, text: str) -> bytes:
        return KEEP_ALIVE if self._keepalive.is_due(b"") else b""

    def _write(self, events: list[Event]) -> bytes:
        out = self._writer.start(self._response) + self._writer.write(events)
        return out if self._streaming else b""
