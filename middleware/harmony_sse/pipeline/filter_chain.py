"""The filters that a request needs, as one."""

from __future__ import annotations

from collections.abc import Sequence

from ..harmony.ending import Ending
from ..harmony.events import Answer, Event, Reasoning
from .facts import Origin
from .parts import Filter, MakeFilter, Setup


class FilterChain(Filter):
    def __init__(self, filters: list[Filter]) -> None:
        self._filters = filters

    @classmethod
    def of(cls, makers: Sequence[MakeFilter], setup: Setup) -> FilterChain | None:
        """None where no filter is needed, which spares each event a call."""
        filters = [made for make in makers if (made := make(setup))]
        return cls(filters) if filters else None

    def feed(self, events: list[Event], origin: Origin | None) -> list[Event]:
        for rule in self._filters:
            events = rule.feed(events, origin)
        return events

    def passes(self, event: Reasoning | Answer) -> bool:
        return all(rule.passes(event) for rule in self._filters)

    def finish(self, ending: Ending) -> tuple[list[Event], Ending]:
        events: list[Event] = []
        for rule in self._filters:
            events = rule.feed(events, None)
            held, ending = rule.finish(ending)
            events += held
        return events, ending
