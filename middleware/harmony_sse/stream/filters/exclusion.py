"""Removes reasoning for a client that has asked not to get it."""

from __future__ import annotations

from msgspec.structs import replace

from ...harmony.events import Answer, Event, Reasoning
from ...harmony.read.ending import Ending
from ..facts import Origin
from ..protocols import FastFilter, Filter, Setup


class ExcludeReasoning(FastFilter):
    acts_on = (Reasoning,)

    @classmethod
    def if_needed(cls, setup: Setup) -> Filter | None:
        return cls() if setup.options.excludes_reasoning else None

    def feed(self, events: list[Event], origin: Origin | None) -> list[Event]:
        if origin is not None:
            # Logprobs, token ids and the like copy the output, and only the API knows where.
            origin.show_only("".join(event.text for event in events if isinstance(event, Answer)))
        return [event for event in events if not isinstance(event, Reasoning)]

    def finish(self, ending: Ending) -> tuple[list[Event], Ending]:
        if ending.failure is None:
            return [], ending
        return [], replace(ending, failure=ending.failure.without_output())
