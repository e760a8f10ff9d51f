"""Notes the reasoning that has led to a call, for a client that will not send it back. It changes nothing."""

from __future__ import annotations

from ...harmony.events import Event, MoreArguments, Reasoning, ToolCall
from ...harmony.read.ending import Ending
from ...request.recall import Notes, key_of_call
from ..facts import Origin
from ..protocols import FastFilter, Filter, Setup


class RememberReasoning(FastFilter):
    def __init__(self, notes: Notes, history: str, limit: int) -> None:
        self._history = history
        self._notes = notes
        self._limit = limit
        self._reasoning = bytearray()
        self._call: ToolCall | None = None  # the first
        self._arguments: list[str] = []

    @classmethod
    def if_needed(cls, setup: Setup) -> Filter | None:
        if setup.notes is None or setup.notes.history is None or not setup.options.tools.offered:
            return None
        return cls(setup.notes, setup.notes.history, setup.settings.max_entry_bytes)

    def feed(self, events: list[Event], origin: Origin | None) -> list[Event]:
        for event in events:
            match event:
                case Reasoning() if len(self._reasoning) <= self._limit:  # past that, the store will refuse it
                    self._reasoning += event.text.encode(errors="replace")
                case ToolCall(index=0):
                    self._call = event
                    self._arguments = [event.arguments]
                case MoreArguments(index=0):
                    self._arguments.append(event.text)
        return events

    def finish(self, ending: Ending) -> tuple[list[Event], Ending]:
        call = self._call
        if call and self._reasoning and not ending.failure:
            name, arguments = self._notes.as_replayed(call.name, "".join(self._arguments))
            key = key_of_call(self._history, call.id if self._notes.uses_ids else "", name, arguments)
            self._notes.add(key, {"text": self._reasoning.decode()})
        return [], ending
