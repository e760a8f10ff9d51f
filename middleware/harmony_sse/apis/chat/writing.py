"""What the two chat sinks share: a response's envelope, its field for reasoning, and the text still to be written."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence

from ... import engines
from ...base.codec import Json, as_text
from ...engines import Engine
from ...harmony.events import Answer, Delta, Event, MoreArguments, Reasoning, ToolCall
from ...stream.protocols import Setup
from .history import REASONING_KEYS


class Envelope:
    """The fields that every chunk and message must have. They come from the first, or are made up."""

    def __init__(self, kind: str, model: str) -> None:
        self.fields: Json = {}
        self.id = ""
        self._kind = kind
        self._model = model

    def learn(self, payload: Json) -> None:
        if self.fields:
            return
        self.id = as_text(payload.get("id")) or f"chatcmpl-{os.urandom(12).hex()}"
        self.fields = {
            "id": self.id,
            "object": self._kind,
            "created": payload.get("created") or int(time.time()),
            "model": payload.get("model") or self._model or "unknown",
        }

    def is_on(self, payload: Json) -> bool:
        if payload.get("id") != self.id or payload.get("object") != self._kind:
            return False
        return "created" in payload and bool(payload.get("model"))


class ReasoningField:
    """The forced one, else the first that the engine used, else its usual one."""

    def __init__(self, setup: Setup) -> None:
        forced = setup.options.reasoning_field
        self._name = None if forced == "auto" else forced
        self._usual = setup.model.engine.reasoning_field

    def accepts(self, name: str) -> bool:
        """The first name that is offered is taken."""
        self._name = self._name or name
        return self._name == name

    def holding(self, text: str) -> Json:
        name = self._name = self._name or self._usual
        return dict.fromkeys(REASONING_KEYS if name == "both" else (name,), text)


def naming_stop_string(choice: Json, string: str | None, engine: Engine) -> Json:
    """The fields that report a match: those that the engine's own choice has, else its usual one."""
    keys = [key for key in engines.STOP_STRING_FIELDS if key in choice] or [engine.stop_string_field]
    return {key: string for key in keys if choice.get(key) != string} if string else {}


class Unsent:
    def __init__(self, events: Sequence[Event] = ()) -> None:
        self.reasoning = ""
        self.content = ""
        self.calls: list[ToolCall | MoreArguments] = []
        self.add(events)

    def __bool__(self) -> bool:
        return bool(self.reasoning or self.content or self.calls)

    def add(self, events: Sequence[Event]) -> None:
        if not events:
            return
        reasoning = [self.reasoning]
        content = [self.content]
        for event in events:
            if isinstance(event, Answer):
                content.append(event.text)
            elif isinstance(event, Reasoning):
                reasoning.append(event.text)
            else:
                self.calls.append(event)
        self.reasoning = "".join(reasoning)
        self.content = "".join(content)

    def is_all_of(self, delta: Delta) -> bool:
        if (self.reasoning, self.content) != (delta.reasoning, delta.content):
            return False
        theirs = [(call.index, call.id, call.name, call.arguments) for call in delta.calls]
        return list(map(_as_fragment, self.calls)) == theirs

    def is_start_of(self, delta: Delta) -> bool:
        return delta.reasoning.startswith(self.reasoning) and delta.content.startswith(self.content)

    def take(self, delta: Delta) -> bool:
        """Remove what the delta holds, if this begins with just that."""
        if delta.calls:
            if not self.is_all_of(delta):
                return False
            self.calls = []
        if not (self.reasoning.startswith(delta.reasoning) and self.content.startswith(delta.content)):
            return False
        if delta.content and self.reasoning != delta.reasoning:
            return False  # reasoning that was held must not be overtaken
        self.reasoning = self.reasoning[len(delta.reasoning) :]
        self.content = self.content[len(delta.content) :]
        return True

    def as_tool_calls(self) -> list[Json]:
        calls: dict[int, Json] = {}
        for event in self.calls:
            if isinstance(event, ToolCall):
                function = {"name": event.name, "arguments": event.arguments}
                call = {"index": event.index, "id": event.id, "type": "function", "function": function}
                calls[event.index] = call | (event.extra or {})
            else:
                more = calls.setdefault(event.index, {"index": event.index, "function": {"arguments": ""}})
                more["function"]["arguments"] += event.text
        return list(calls.values())


def _as_fragment(event: ToolCall | MoreArguments) -> tuple[int, str, str, str]:
    if isinstance(event, ToolCall):
        return event.index, event.id, event.name, event.arguments
    return event.index, "", "", event.text
