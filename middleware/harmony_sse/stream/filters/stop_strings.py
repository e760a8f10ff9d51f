"""Ends the answer at the client's first stop string. An engine would end the reasoning or a call there too."""

from __future__ import annotations

from typing import NamedTuple

from ...harmony.events import Answer, Event, Reasoning
from ...harmony.read.ending import Ending
from ...repairs import Repair
from ..facts import Origin
from ..protocols import Demand, FastFilter, Filter, Setup


class _Match(NamedTuple):
    """The earliest comes first, and of two that begin together the shorter."""

    start: int
    end: int


class StopStrings(FastFilter):
    acts_on = (Answer,)

    def __init__(self, setup: Setup) -> None:
        self._strings = setup.options.stop_strings
        self._first_characters = frozenset(string[0] for string in self._strings)
        self._includes_match = setup.options.includes_stop_string
        self._repairs = setup.repairs
        self._demands = setup.demands
        self._is_call_forced = bool(setup.options.contract.forced)  # then a match ends only the preamble
        self._has_call = False
        self._held = ""  # it could begin one
        self._matched: str | None = None

    @classmethod
    def if_needed(cls, setup: Setup) -> Filter | None:
        return cls(setup) if setup.options.stop_strings else None

    def feed(self, events: list[Event], origin: Origin | None) -> list[Event]:
        if self._matched is not None and origin is not None:
            origin.show_only("")  # its logprobs and ids would spell what follows the match
        out: list[Event] = []
        for event in events:
            if isinstance(event, Answer):
                out += self._answer(event.text, is_last=False)
                continue
            if not isinstance(event, Reasoning):
                out += self._answer("", is_last=True)
                self._has_call |= self._is_call_forced
            if self._matched is None or self._is_call_forced:
                out.append(event)
        return out

    def holds_back(self, text: str) -> int | None:
        if self._held:
            return None
        if self._first_characters.isdisjoint(text):
            return 0
        match, undecided = self._scan(text)
        return None if match else len(text) - undecided

    def judge(self, ending: Ending) -> tuple[list[Event], Ending]:
        """What is held stays so while a resume may yet complete it."""
        match, _ = self._scan(self._held)
        if ending.recoverable and match is None and self._matched is None:
            return [], ending
        return self.finish(ending)

    def finish(self, ending: Ending) -> tuple[list[Event], Ending]:
        events = self._answer("", is_last=True)
        if self._matched is None or self._has_call:
            return events, ending
        return events, Ending("stop", stop_string=self._matched)

    def _answer(self, text: str, *, is_last: bool) -> list[Event]:
        if self._matched is not None:
            return []
        text = self._held + text
        match, undecided = self._scan(text)
        if is_last:
            undecided = len(text)
        if match and match.start <= undecided:
            self._matched = text[match.start : match.end]
            self._held = ""
            self._repairs.add(Repair.STOP_STRING)
            if not self._is_call_forced:
                self._demands[Repair.STOP_STRING] = Demand(Repair.STOP_STRING, ends_turn=True)
            text = text[: match.end if self._includes_match else match.start]
        else:
            self._held = text[undecided:]
            text = text[:undecided]
        return [Answer(text)] if text else []

    def _scan(self, text: str) -> tuple[_Match | None, int]:
        """The earliest match, and where the end of the text begins that more text could make one."""
        matches = []
        undecided = len(text)
        for string in self._strings:
            if string[0] in text:
                undecided = min(undecided, _start_of_partial_match(text, string))
            if string in text:
                start = text.index(string)
                matches.append(_Match(start, start + len(string)))
        return min(matches) if matches else None, undecided


def _start_of_partial_match(text: str, string: str) -> int:
    """Where the longest end of the text begins that more text could make the string. Its length, if none does."""
    start = text.find(string[0], max(len(text) - len(string) + 1, 0))
    while start >= 0 and not string.startswith(text[start:]):
        start = text.find(string[0], start + 1)
    return len(text) if start < 0 else start
