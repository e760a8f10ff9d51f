"""Notices reasoning that has become one passage, repeated. It looks once in a batch, and holds nothing back."""

from __future__ import annotations

from typing import NamedTuple

from ...harmony.events import Event, Reasoning
from ...harmony.read.ending import Ending
from ...repairs import Repair
from ..facts import Origin
from ..protocols import Demand, FastFilter, Filter, Setup

MAX_PASSAGE = 3000  # characters
_LEAST_REPEATS = 3
_BATCH = 400  # characters; with the fast path's own batch, a loop is seen within 1,000
_PROBE = 24  # characters at the end that must occur again before anything is compared
_LONG_RUN = _LEAST_REPEATS * MAX_PASSAGE  # from there on a run is only counted, so its text need not be kept
_WINDOW = _LONG_RUN + 3 * _BATCH


class _Run(NamedTuple):
    period: int  # characters
    chars: int
    repeats: int  # bytes, after the first passage


class Loops(FastFilter):
    def __init__(self, setup: Setup) -> None:
        self._least_chars = setup.settings.loop_chars
        self._demands = setup.demands
        self._tail = b""  # as a string, one emoji would make it four times as large
        self._batch = ""
        self._run: _Run | None = None  # that the reasoning ends in

    @classmethod
    def if_needed(cls, setup: Setup) -> Filter | None:
        is_on = setup.settings.loop_chars and not setup.options.wants_run_on
        return cls(setup) if is_on else None

    def feed(self, events: list[Event], origin: Origin | None) -> list[Event]:
        for event in events:
            if type(event) is Reasoning:
                self._batch += event.text
        is_due = (
            len(self._batch) >= _BATCH or Repair.LOOP in self._demands
        )  # one that waits must count what has come since
        if is_due and events and type(events[-1]) is Reasoning:
            self._look()
        return events

    def judge(self, ending: Ending) -> tuple[list[Event], Ending]:
        self._tail = b""
        self._batch = ""
        self._run = None
        return [], ending

    def _look(self) -> None:
        batch = self._batch
        text = self._tail.decode(errors="surrogatepass") + batch
        self._tail = text[-_WINDOW:].encode(errors="surrogatepass")
        self._batch = ""
        run = self._run
        if run and text.endswith(text[-len(batch) - run.period : -run.period]):
            run = _Run(run.period, run.chars + len(batch), run.repeats + _size(batch))
        else:
            run = _run_that_ends(text, min(self._least_chars, _LONG_RUN))
        self._run = run
        if run and run.chars >= self._least_chars:
            self._demands[Repair.LOOP] = Demand(Repair.LOOP, repeats=run.repeats)
        else:
            self._demands.pop(Repair.LOOP, None)


def _run_that_ends(text: str, least_chars: int) -> _Run | None:
    period = _period(text, least_chars)
    if not period:
        return None
    start = _start_of_run(text, period, len(text) - max(least_chars, period))
    kept = text[: start + period].rstrip("\n")  # a newline may stand for a header
    return _Run(period, len(text) - start, _size(text[len(kept) :]))


def _size(text: str) -> int:
    return len(text.encode(errors="replace"))


def _period(text: str, least_chars: int) -> int:
    """The length of the passage whose repeats end the text, or 0."""
    size = len(text)
    if size < least_chars or text.rfind(text[-min(_PROBE, least_chars // 2 or 1) :], -MAX_PASSAGE - _PROBE, -1) < 0:
        return 0
    # In a run of three repeats or more, the last two thirds stand one passage earlier too.
    probe = text[-(least_chars * 2 // 3 or 1) :]
    earliest = max(size - len(probe) - MAX_PASSAGE, 0)
    found = text.rfind(probe, earliest, size - 1)
    while found >= 0:
        period = size - len(probe) - found
        run = max(least_chars, _LEAST_REPEATS * period)
        if run <= size and text.endswith(text[size - run : size - period]):
            return period
        found = text.rfind(probe, earliest, found + len(probe) - 1)
    return 0


def _start_of_run(text: str, period: int, start: int) -> int:
    """From `start` on, the text is known to repeat."""
    while start and text[start - 1] == text[start - 1 + period]:
        start -= 1
    return start
