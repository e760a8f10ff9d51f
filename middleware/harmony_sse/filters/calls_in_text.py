"""Holds an answer that may not be one: the request forces a call, or the answer may be a call's envelope."""

from __future__ import annotations

from ..harmony.ending import EMPTY, Ending
from ..harmony.events import Answer, Event, Reasoning
from ..harmony.markers import PATIENCE
from ..pipeline.facts import Origin, Output
from ..pipeline.parts import Filter, Setup
from ..repairs import Repair
from .envelope import call_in, may_open_an_envelope


class CallsInText(Filter):
    acts_on = (Answer,)

    def __init__(self, setup: Setup) -> None:
        options = setup.options
        self._tools = options.tools
        self._is_forced = bool(options.forced_tools)
        self._allowed = options.forced_tools or options.tools.names
        self._repairs = setup.repairs
        self._limit = setup.settings.max_held_chars
        self._is_holding = True  # until a call or some of the answer has gone out
        self._held: list[str] = []
        self._size = 0
        self._has_failed_cleanly = False  # the latest generation was a whole turn, but for its call
        self._earlier_answer = ""  # of such a generation

    @classmethod
    def if_needed(cls, setup: Setup) -> Filter | None:
        tools = setup.options.tools
        may_find_an_envelope = tools.recovers_bad_calls and not tools.json_answer
        return cls(setup) if setup.options.forced_tools or may_find_an_envelope else None

    @property
    def holds_the_answer(self) -> bool:
        return bool(self._held)

    def feed(self, events: list[Event], origin: Origin | None) -> list[Event]:
        if self._earlier_answer and isinstance(origin, Output) and origin.refusal:
            self._earlier_answer = ""
        out: list[Event] = []
        for event in events:
            if not self._is_holding or isinstance(event, Reasoning):
                out.append(event)
            elif isinstance(event, Answer):
                out += self._hold(event.text)
            else:
                out += [*self._release(), event]  # the text was its preamble
        return out

    def passes(self, event: Reasoning | Answer) -> bool:
        return not self._is_holding or isinstance(event, Reasoning)

    def judge(self, ending: Ending) -> tuple[list[Event], Ending]:
        self._has_failed_cleanly = False
        if not self._held or not ending.good or ending.reason != "stop":
            return [], ending
        if call := call_in("".join(self._held), self._tools, self._allowed):
            self._repairs.add(Repair.FORCED_CALL if self._is_forced else Repair.BAD_CALL)
            self._release()
            return [call], Ending("tool_calls")
        if not self._is_forced:
            return self._release(), ending
        self._repairs.add(Repair.FORCED_CALL)
        self._has_failed_cleanly = True
        return [], Ending(recoverable=True)

    def give_back(self) -> str:
        text = "".join(self._held)
        self._held = []
        self._size = 0
        if self._has_failed_cleanly:
            self._earlier_answer = text
        return text

    def finish(self, ending: Ending) -> tuple[list[Event], Ending]:
        """Nothing has recovered the turn, so the client gets what the engine alone would have given it."""
        as_it_came = Ending("stop", is_fallback=True)
        if self._held:
            is_only_empty = self._has_failed_cleanly and ending.failure in (None, EMPTY)
            return self._release(), as_it_came if is_only_empty else ending
        if self._is_holding and self._earlier_answer and ending.reason != "content_filter":
            return [Answer(self._earlier_answer)], as_it_came
        return [], ending

    def _hold(self, text: str) -> list[Event]:
        is_opening = self._size < PATIENCE
        self._held.append(text)
        self._size += len(text)
        is_an_answer = is_opening and not self._is_forced and not may_open_an_envelope("".join(self._held))
        return self._release() if is_an_answer or self._size > self._limit else []

    def _release(self) -> list[Event]:
        text = "".join(self._held)
        self._held = []
        self._is_holding = False
        return [Answer(text)] if text else []
