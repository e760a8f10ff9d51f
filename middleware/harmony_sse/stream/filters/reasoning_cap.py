"""Asks for the reasoning to be closed once the response has used up the tokens that it may spend on it."""

from __future__ import annotations

from ...harmony.events import Event, Reasoning
from ...harmony.read.ending import Ending
from ...repairs import Repair
from ..facts import Origin, Output
from ..protocols import Demand, FastFilter, Filter, Setup
from ..template import BATCH


class ReasoningCap(FastFilter):
    acts_on = (Reasoning,)

    def __init__(self, cap: int, demands: dict[Repair, Demand]) -> None:
        self._demands = demands
        self._room = cap
        self._has_asked = False
        self._is_done = False  # it applies once to a request

    @classmethod
    def if_needed(cls, setup: Setup) -> Filter | None:
        cap = setup.options.reasoning_cap
        return None if cap is None else cls(cap, setup.demands)

    def feed(self, events: list[Event], origin: Origin | None) -> list[Event]:
        if isinstance(origin, Output):
            self._room -= origin.tokens
        is_reasoning = bool(events) and isinstance(events[-1], Reasoning)
        if self._room <= 0 and is_reasoning and not self._is_done:
            self._has_asked = True
            self._demands[Repair.REASONING_CAP] = Demand(Repair.REASONING_CAP, is_free=True)
        return events

    def holds_back(self, text: str) -> int | None:
        """Near the cap each token has to be counted as it comes, and not a batch later."""
        return 0 if self._room > BATCH or self._is_done else None

    def judge(self, ending: Ending) -> tuple[list[Event], Ending]:
        self._is_done = self._has_asked
        return [], ending
