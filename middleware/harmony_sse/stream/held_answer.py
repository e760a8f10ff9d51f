"""Holds an answer until it is known to keep the request's contract, or to be a call, or neither."""

from __future__ import annotations

from ..harmony.contract import Format, may_open_an_envelope
from ..harmony.events import Answer, Event, Reasoning, Text
from ..harmony.markers import PATIENCE
from ..harmony.read.ending import BREACH, Ending
from ..harmony.turn import Turn
from ..repairs import Repair
from .facts import Origin, Output
from .protocols import FastFilter, Setup


class HeldAnswer(FastFilter):
    def __init__(self, setup: Setup, turn: Turn) -> None:
        options = setup.options
        self.size = 0  # characters that are held
        self.acts_on: tuple[Text, ...] = (Answer,)  # until a call or some of the answer has gone out
        self._turn = turn
        self._format = None if turn.contract.forced else turn.contract.format
        self._stop_strings = options.stop_strings
        may_be_cut_by_engine = bool(options.stop_tokens) or (options.has_stop_strings and not options.stop_strings)
        self._may_flow = options.stream or may_be_cut_by_engine
        self._held: list[str] = []
        self._has_failed_cleanly = False  # the latest generation was a whole turn, but for its contract
        self._earlier_answer = ""  # of such a generation

    @classmethod
    def if_needed(cls, setup: Setup, turn: Turn) -> HeldAnswer | None:
        contract = turn.contract
        may_find_a_call = contract.recovers_bad_calls and not turn.tools.json_answer
        return cls(setup, turn) if contract.forced or contract.format or may_find_a_call else None

    @property
    def text(self) -> str:
        return "".join(self._held)

    def feed(self, events: list[Event], origin: Origin | None) -> list[Event]:
        if not self.acts_on:
            return events
        out: list[Event] = []
        for event in events:
            if not self.acts_on or isinstance(event, Reasoning):
                out.append(event)
            elif isinstance(event, Answer):
                out += self._hold(event.text)
            else:
                out += [*self._release(), event]  # the text was its preamble
        # A right answer goes out with its own event where it can, as that may have its logprobs.
        is_whole = isinstance(origin, Output) and origin.ends_message
        if self._turn.has_other_answer or (is_whole and self._is_right_json()):
            out += self._release()
        return out

    def holds_back(self, text: str) -> int | None:
        return None if self.acts_on else 0

    def judge(self, ending: Ending) -> tuple[list[Event], Ending]:
        self._has_failed_cleanly = False
        if not self._held or not ending.good or ending.reason != "stop":
            return [], ending
        return self._judge_json(self._format, ending) if self._format else self._judge_as_call(ending)

    def give_back(self) -> str:
        """Another generation writes the answer anew. Returns what was held, which is now reasoning."""
        text = self._take()
        if self._has_failed_cleanly:
            self._earlier_answer = text
        return text

    def finish(self, ending: Ending) -> tuple[list[Event], Ending]:
        """Nothing has recovered the turn, so the client gets what the engine alone would have given it."""
        as_it_came = Ending("stop", is_fallback=True)
        if self._held and self._has_failed_cleanly:
            return self._release(), ending if ending.failure else as_it_came
        if not (self.acts_on and self._earlier_answer) or ending.reason == "content_filter":
            return self._release(), ending
        scrap: list[Event] = [Reasoning(f"\n{self.text}")] if self._held else []
        return [*scrap, Answer(self._earlier_answer)], as_it_came

    def _judge_json(self, format: Format, ending: Ending) -> tuple[list[Event], Ending]:
        whole = self.text
        # The next filter ends the answer at the client's stop string, and that is no fault of the model's.
        text = min((whole.partition(string)[0] for string in self._stop_strings), key=len, default=whole)
        if format.is_met_by(text) or (text != whole and format.opens_rightly(text)):
            return self._release(), ending
        value = format.unfenced(text)
        if value is None:
            return self._fail(Repair.BAD_ANSWER)
        self._turn.repairs.add(Repair.FENCED_JSON)
        self._release()
        return [Answer(value)], ending

    def _judge_as_call(self, ending: Ending) -> tuple[list[Event], Ending]:
        turn = self._turn
        call = turn.contract.call_in(self.text, turn.tools)
        if call is None:
            return self._fail(Repair.FORCED_CALL) if turn.contract.forced else (self._release(), ending)
        turn.repairs.add(Repair.FORCED_CALL if turn.contract.forced else Repair.BAD_CALL)
        self._release()
        return [call], Ending("tool_calls")

    def _fail(self, breach: Repair) -> tuple[list[Event], Ending]:
        self._turn.repairs.add(breach)
        self._has_failed_cleanly = True
        return [], BREACH

    def _is_right_json(self) -> bool:
        return self._format is not None and self._format.is_met_by(self.text)

    def _hold(self, text: str) -> list[Event]:
        is_opening = self.size < PATIENCE
        self._held.append(text)
        self.size += len(text)
        is_too_long = self.size > self._turn.settings.max_held_chars
        return self._release() if is_too_long or (is_opening and self._opens_as_an_answer()) else []

    def _opens_as_an_answer(self) -> bool:
        if self._format:
            return self._may_flow and self._format.opens_rightly(self.text)
        return not self._turn.contract.forced and not may_open_an_envelope(self.text)

    def _release(self) -> list[Event]:
        self.acts_on = ()
        text = self._take()
        return [Answer(text)] if text else []

    def _take(self) -> str:
        text = self.text
        self._held = []
        self.size = 0
        return text
