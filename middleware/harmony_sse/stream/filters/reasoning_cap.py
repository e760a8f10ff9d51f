"""Asks for the reasoning to be closed once the response has used up the tokens that it may spend on it."""

from __future__ import annotations

from ...harmony.events import Answer, Event, Reasoning
from ...repairs import Repair
from ..facts import Origin, Output
from ..protocols import Demand, Filter, Setup
from ..template import BATCH


class ReasoningCap(Filter):
    acts_on = (Reasoning,)

    def __init__(self, cap: int) -> None:
        self._room = cap
        self._has_asked = False
        self._is_done = False  # it applies once to a request

    @classmethod
    def if_needed(cls, setup: Setup) -> Filter | None:
        cap = setup.options.reasoning_cap
        return None if cap is None else cls(cap)

    def feed(self, events: list[Event], origin: Origin | None) -> list[Event]:
        if isinstance(origin, Output):
            self._room -= origin.tokens
        is_reasoning = bool(events) and isinstance(events[-1], Reasoning)
        if self._room <= 0 and is_reasoning and not self._is_done:
            self._has_asked = True
            self.demand = Demand(Repair.REASONING_CAP, is_free=True)
        return events

    def passes(self, event: Reasoning | Answer) -> bool:
        """Near the cap each token has to be counted as it comes, and not a batch later."""
        return self._room > BATCH or self._is_done or isinstance(event, Answer)

    def go_on(self) -> None:
        super().go_on()
        self._is_done = self._has_asked
