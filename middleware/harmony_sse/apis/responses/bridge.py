"""Writes a Responses stream or body from turn events alone, for an upstream that speaks chat."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial

from ...base.codec import Json, as_text
from ...harmony.events import Answer, Event, Reasoning
from ...harmony.read.ending import Ending
from ...stream.facts import ChoiceEnd, Origin, Output, SideEvent, Unread
from ...stream.protocols import FastSink, MakeSink, Setup, Shortcut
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


class BridgeSink(FastSink):
    def __init__(self, response: Json, kept: Kept | None, setup: Setup, streaming: bool) -> None:
        self.id = response["id"]
        self._kept = kept
        self._notes = setup.notes
        self._response = response
        self._streaming = streaming
        self._writer = ResponseWriter(setup, Shapes(response), names_phases=True)

    def feed(self, events: list[Event], origin: Origin, is_undecided: Callable[[], bool]) -> bytes:
        if isinstance(origin, SideEvent):
            return origin.raw if isinstance(origin, Unread) else b""
        if isinstance(origin, Output):
            self._writer.check()
        out = self._writer.start(self._response) + self._writer.write(events)
        return out + self._end_output(origin.ending) if isinstance(origin, ChoiceEnd) else out

    def finish(self, ending: Ending, usage: Counts | None) -> bytes:
        fields = RESPONSES_USAGE.translate(usage) if usage and not usage.lacks_the_prompt else None
        base = {
            "completed_at": int(time.time()) if status_of(ending) == "completed" else None,
            "store": bool(self._kept and self._notes and self._notes.are_kept),
        }
        out = self._writer.start(self._response) + self._writer.finish(ending, fields, base)
        return out if self._streaming else self._writer.body(ending, fields, base)

    def shortcut(self, origin: Output, event: Reasoning | Answer | None) -> Shortcut:
        return Shortcut(render=partial(self._writer.spliced, type(event))) if event else Shortcut()

    def _end_output(self, ending: Ending) -> bytes:
        out = self._writer.close(cut=status_of(ending) != "completed")
        if self._kept and self._notes and not ending.failure:
            self._kept.note(self._notes, self.id, self._writer.output)
        return out
