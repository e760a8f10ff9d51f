"""A choice's events, merged, that are still to be written."""

from __future__ import annotations

from collections.abc import Sequence

from ...base.codec import Json
from ...harmony.delta import Delta
from ...harmony.events import Answer, Event, MoreArguments, Reasoning, ToolCall


class Unsent:
    __slots__ = ("calls", "content", "reasoning")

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

    def wire_calls(self) -> list[Json]:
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
