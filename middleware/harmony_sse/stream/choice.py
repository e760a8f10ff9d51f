"""One choice of a reply: its turn, the reader of the present generation, and its filters."""

from __future__ import annotations

import math
from collections.abc import Sequence

from msgspec.structs import replace

from ..harmony.events import Answer, Delta, Event, Reasoning, Text
from ..harmony.read.ending import Ending, OnEmpty, StopSigns, conclude, give_up, worse_reason
from ..harmony.read.reader import TurnReader
from ..harmony.read.tokens import TokenReader
from ..harmony.turn import Turn
from ..request.upstream_request import SentText, UpstreamRequest
from .facts import Finish, MessageStart, Origin, Output, Skipped
from .protocols import Demand, Filter, MakeFilter, Parts, Setup, Source

_CHARS_A_TOKEN = 4  # in prose


class Choice:
    __slots__ = (
        "_earlier_deltas", "_is_interrupted", "_judged", "_may_have_guardrail", "_on_empty", "_usage", "ending",
        "filters", "finish", "is_closed", "reader", "turn",
    )  # fmt: skip

    def __init__(self, setup: Setup, parts: Parts, request: UpstreamRequest, source: Source) -> None:
        self.turn = Turn(setup.options.tools, setup.settings, setup.repairs, keeps_text=request.may_resume)
        if "\n" in setup.options.stop_strings:
            self.turn.join_answers_with(" ")  # a line break that the model never wrote must not end the answer
        self._may_have_guardrail = setup.options.may_have_guardrail
        self.reader = self._reader_for(source)
        self.filters = filters_for(parts.filters, setup)
        self.finish: Finish | None = None  # as the upstream has said it
        self.ending: Ending | None = None  # once this generation has been judged
        self.is_closed = False  # the client has been given its ending
        self._on_empty = parts.on_empty
        self._usage = setup.usage if setup.model.engine.counts_reasoning else None
        self._is_interrupted = False  # this generation was cancelled for a filter
        self._judged: Sequence[Event] = ()  # what came out as it was judged, and is still to be written
        self._earlier_deltas = 0  # of this generation's earlier messages, where each has a reader

    @property
    def generated(self) -> int:
        """The fewest tokens that this generation can have had."""
        return self.reader.id_count or self._earlier_deltas + self.reader.deltas

    @property
    def is_committed(self) -> bool:
        """Whether the client has something that a second turn could contradict."""
        return self.turn.committed and not (self.filters and self.filters.holds_the_answer)

    @property
    def sent_text(self) -> SentText | None:
        """For a resume without token ids."""
        transcript = self.turn.transcript
        if transcript is None or self.turn.answered:
            return None
        reasoning = "\n".join(filter(None, [transcript.text(Reasoning), *self.reader.held]))
        return SentText(reasoning, transcript.text(Answer))

    def read(self, output: Output) -> list[Event]:
        if isinstance(output, MessageStart):
            self._start_message(output)
        elif isinstance(output, Skipped):
            self.reader.read(output.delta, output.count)
        else:
            self.reader.read(output.delta)
        if output.ends_message:
            self.reader.flush()
        events = self.turn.take()
        if self._usage and events:
            self._usage.count_reasoning(self._reasoning_tokens(events, output))
        return self.filters.feed(events, output) if self.filters else events

    def catch_up(self, delta: Delta, count: int) -> None:
        """The fast path has sent this already."""
        self.read(Skipped(b"", delta, 0, False, False, count))

    def interrupt(self, demand: Demand) -> None:
        """The generation is cancelled in its reasoning."""
        self._is_interrupted = True
        self.reader.close_reasoning(demand.repeats)

    def note_finish(self, finish: Finish) -> None:
        earlier = self.finish
        if earlier:
            reason = worse_reason(earlier.reason, finish.reason)
            finish = replace(earlier, reason=reason, is_odd=earlier.is_odd or finish.is_odd, budget=finish.budget)
        self.finish = finish

    def conclude(self, stop: StopSigns) -> Ending:
        """`stop` has what is known of the whole generation."""
        if self.finish:
            stop = replace(stop, reason=self.finish.reason, odd_stop=self.finish.is_odd, token=self.finish.stop_token)
        ending = (
            Ending("length", recoverable=True) if self._is_interrupted else conclude(self.reader, stop, self._on_empty)
        )
        if self.finish and self.finish.stop_string:
            ending = replace(ending, stop_string=self.finish.stop_string)
        if self.filters:
            events = self._take(None)
            released, ending = self.filters.judge(ending)
            self._judged = events + released
        self.ending = ending
        return ending

    def go_on(self, request: UpstreamRequest, source: Source) -> list[Event]:
        """A recovery has begun. Returns what the failed generation had still held."""
        tokens = self.reader.tokens if request.continues_ids else None
        if tokens:
            tokens.rewind()
        else:
            self.reader.abandon()
        if request.step == "resume" and self.turn.transcript:
            self.turn.transcript.clear()  # from here on it is part of the prompt
        self.reader = self._reader_for(source, tokens)
        if request.answer_header:
            self.reader.begin_in_answer(request.answer_header)
        self.finish = None
        self.ending = None
        self._earlier_deltas = 0
        self._is_interrupted = False
        events = self._take_all()
        if self.filters:
            self.filters.go_on()
            if request.step == "retry":
                self.turn.take_back_answer(self.filters.give_back())
        return events + self._take(None)

    def close(self, ending: Ending, on_empty: OnEmpty) -> tuple[list[Event], Ending]:
        """No other generation follows. Returns the last events, and how the turn ends for the client."""
        self.is_closed = True
        ending = give_up(self.reader, ending, on_empty)
        events = self._take_all()
        if self.filters is None:
            return events, ending
        held, ending = self.filters.finish(ending)
        return events + held, ending

    def _reader_for(self, source: Source, tokens: TokenReader | None = None) -> TurnReader:
        return TurnReader(
            self.turn, source.content, source.vocabulary, tokens, may_have_guardrail=self._may_have_guardrail
        )

    def _start_message(self, start: MessageStart) -> None:
        self.reader.finish(natural=False, suspect=start.follows_a_cut)
        self._earlier_deltas += self.reader.deltas
        self.reader = TurnReader(self.turn, start.content)
        self.turn.separate()

    def _reasoning_tokens(self, events: list[Event], output: Output) -> int:
        """Exact from token ids. Without them a delta counts as one, and a whole message is judged by its length."""
        if tokens := self.reader.tokens:
            return tokens.take_reasoning_count()
        size = sum(len(event.text) for event in events if type(event) is Reasoning)
        if output.ends_message:
            return math.ceil(size / _CHARS_A_TOKEN)
        return output.tokens if size else 0

    def _take_all(self) -> list[Event]:
        judged = self._judged
        self._judged = ()
        return [*judged, *self._take(None)]

    def _take(self, origin: Origin | None) -> list[Event]:
        events = self.turn.take()
        return self.filters.feed(events, origin) if self.filters else events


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
