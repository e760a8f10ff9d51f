"""The filters that a request needs, as one."""

from __future__ import annotations

from collections.abc import Sequence

from ..harmony.ending import Ending
from ..harmony.events import Answer, Event, Reasoning, Text
from .facts import Origin
from .parts import Filter, MakeFilter, Setup


def filters_for(makers: Sequence[MakeFilter], setup: Setup) -> Filter | None:
    return _as_one([made for make in makers if (made := make(setup))])


def _as_one(filters: list[Filter]) -> Filter | None:
    """None where there is none. That, and one on its own, spare each event a call."""
    return _Chain(filters) if len(filters) > 1 else next(iter(filters), None)


class _Chain(Filter):
    def __init__(self, filters: list[Filter]) -> None:
        self._filters = filters

    @property
    def holds_the_answer(self) -> bool:
        return any(rule.holds_the_answer for rule in self._filters)

    def feed(self, events: list[Event], origin: Origin | None) -> list[Event]:
        demand = None
        for rule in self._filters:
            events = rule.feed(events, origin)
            demand = demand or rule.demand
        self.demand = demand
        return events

    def drop_demand(self) -> None:
        for rule in self._filters:
            if rule.demand is self.demand:
                rule.drop_demand()
        self.demand = None

    def passes(self, event: Reasoning | Answer) -> bool:
        return all(rule.passes(event) for rule in self._filters)

    def part_for(self, kind: Text) -> Filter | None:
        return _as_one([rule for rule in self._filters if kind in rule.acts_on])

    def holds_back(self, event: Reasoning | Answer) -> int | None:
        holders = [rule for rule in self._filters if not rule.passes(event)]
        if len(holders) > 1:
            return None
        return holders[0].holds_back(event) if holders else 0

    def judge(self, ending: Ending) -> tuple[list[Event], Ending]:
        events: list[Event] = []
        for rule in self._filters:
            events = rule.feed(events, None)
            held, ending = rule.judge(ending)
            events += held
        return events, ending

    def give_back(self) -> str:
        return "".join(rule.give_back() for rule in self._filters)

    def go_on(self) -> None:
        self.demand = None
        for rule in self._filters:
            rule.go_on()

    def finish(self, ending: Ending) -> tuple[list[Event], Ending]:
        events: list[Event] = []
        for rule in self._filters:
            events = rule.feed(events, None)
            held, ending = rule.finish(ending)
            events += held
        return events, ending
