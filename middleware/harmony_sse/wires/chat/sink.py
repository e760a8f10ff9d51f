"""What writes a turn for the client, and the parts that the chat writers share."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from typing import Protocol

from ...base.codec import Json, as_text
from ...base.errors import Failure
from ...harmony.ending import Ending
from ...harmony.events import Answer, Event, MoreArguments, Reasoning, ToolCall
from ...harmony.reader import TurnReader
from ...pipeline.fast_path import Render
from .pieces import REASONING_KEYS, Piece


class Sink(Protocol):
    """Each method returns the bytes that can go out at once."""

    @property
    def id(self) -> str: ...

    def write(self, piece: Piece, events: list[Event], reader: TurnReader | None) -> bytes:
        """`events` are what `reader` has made of the piece so far."""

    def aside(self, raw: bytes, chunk: Json | None, intact: bool) -> bytes:
        """An event with no choice in it. `chunk` is None for a comment, or for what cannot be read."""

    def pause(self, events: list[Event]) -> bytes: ...

    def end_choice(self, index: int, events: list[Event], ending: Ending) -> bytes: ...

    def finish(self, ending: Ending, usage: Json | None, done: bytes | None) -> bytes: ...

    def abort(self, failure: Failure) -> bytes: ...

    def fast_path(self, probe: Piece, event: Reasoning | Answer) -> Render | bool:
        """How to write more events like `probe`: by a function, as they are (True), or not at all."""


class Output:
    """A choice's events, merged, that are still to be written."""

    __slots__ = ("calls", "content", "reasoning")

    def __init__(self) -> None:
        self.reasoning = self.content = ""
        self.calls: list[ToolCall | MoreArguments] = []

    def __bool__(self) -> bool:
        return bool(self.reasoning or self.content or self.calls)

    def add(self, events: Sequence[Event], exclude_reasoning: bool) -> None:
        reasoning, content = [self.reasoning], [self.content]
        for event in events:
            if isinstance(event, Answer):
                content.append(event.text)
            elif not isinstance(event, Reasoning):
                self.calls.append(event)
            elif not exclude_reasoning:
                reasoning.append(event.text)
        self.reasoning, self.content = "".join(reasoning), "".join(content)

    def is_all_of(self, piece: Piece) -> bool:
        return (self.reasoning, self.content) == (piece.reasoning, piece.content) and self._same_calls(piece)

    def is_start_of(self, piece: Piece) -> bool:
        return piece.reasoning.startswith(self.reasoning) and piece.content.startswith(self.content)

    def take(self, piece: Piece) -> bool:
        """Remove what the piece holds, if the output begins with just that."""
        if not (self.reasoning.startswith(piece.reasoning) and self.content.startswith(piece.content)):
            return False
        if piece.content and self.reasoning != piece.reasoning:
            return False  # reasoning that was held must not be overtaken
        if piece.calls:
            if (self.reasoning, self.content) != (piece.reasoning, piece.content) or not self._same_calls(piece):
                return False
            self.calls = []
        self.reasoning, self.content = (self.reasoning[len(piece.reasoning) :], self.content[len(piece.content) :])
        return True

    def wire_calls(self) -> list[Json]:
        calls: dict[int, Json] = {}
        for event in self.calls:
            if isinstance(event, ToolCall):
                function = {"name": event.name, "arguments": event.arguments}
                wire = {"index": event.index, "id": event.id, "type": "function", "function": function}
                calls[event.index] = wire | (event.extra or {})
            else:
                more = calls.setdefault(event.index, {"index": event.index, "function": {"arguments": ""}})
                more["function"]["arguments"] += event.text
        return list(calls.values())

    def _same_calls(self, piece: Piece) -> bool:
        ours = [
            (call.index, call.id, call.name, call.arguments)
            if isinstance(call, ToolCall)
            else (call.index, "", "", call.text)
            for call in self.calls
        ]
        return ours == [(call.index, call.id, call.name, call.arguments) for call in piece.calls]


class ReasoningField:
    """The field for reasoning: the forced one, else the first that the engine used, else its usual one."""

    __slots__ = ("_usual", "name")

    def __init__(self, setting: str, usual: str) -> None:
        self.name = None if setting == "auto" else setting
        self._usual = usual

    def accepts(self, name: str) -> bool:
        self.name = self.name or name
        return self.name == name

    @property
    def keys(self) -> tuple[str, ...]:
        name = self.name = self.name or self._usual
        return REASONING_KEYS if name == "both" else (name,)


def envelope_of(chunk: Json, kind: str, model: str) -> Json:
    """The fields that every chunk and message must have, made up where the upstream left them out."""
    return {
        "id": as_text(chunk.get("id")) or f"chatcmpl-{os.urandom(12).hex()}",
        "object": kind,
        "created": chunk.get("created") or int(time.time()),
        "model": chunk.get("model") or model or "unknown",
    }
