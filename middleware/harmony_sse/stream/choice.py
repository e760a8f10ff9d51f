"""One choice of a reply: its turn, the reader of the present generation, and its filters."""

from __future__ import annotations

import math
from collections.abc import Sequence

from msgspec.structs import replace

from ..harmony.contract import Due
from ..harmony.events import Answer, Delta, Event, Reasoning
from ..harmony.read.ending import Ending, OnEmpty, StopSigns, conclude, final_ending, worse_reason
from ..harmony.read.reader import TurnReader
from ..harmony.read.tokens import TokenReader
from ..harmony.turn import Turn
from ..request.upstream_request import Progress, SentText, UpstreamRequest
from .facts import Finish, MessageStart, Output, Skipped
from .held_answer import HeldAnswer
from .protocols import Demand, Filter, MakeFilter, Setup, Source

_CHARS_A_TOKEN = 4  # in prose
_INTERRUPTED = Ending("length", recoverable=True)


class Choice:
    def __init__(self, setup: Setup, filters: Sequence[MakeFilter], request: UpstreamRequest, source: Source) -> None:
        options = setup.options
        self.turn = Turn(options.tools, setup.settings, setup.repairs, options.contract, keeps_text=request.may_resume)
        if "\n" in options.stop_strings:
            self.turn.join_answers_with(" ")  # a line break that the model never wrote must not end the answer
        self._setup = setup
        self.reader = self._reader_for(source)
        self._answer = HeldAnswer.if_needed(setup, self.turn)
        self.filters = filters_for(filters, setup)
        if self._answer:
            self.filters.insert(0, self._answer)
        self.finish: Finish | None = None  # as the upstream has said it
        self.ending: Ending | None = None  # once this generation has been judged
        self.is_closed = False  # the client has been given its ending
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
        return bool(self.turn.names) or self.turn.answer_size > (self._answer.size if self._answer else 0)

    @property
    def has_run_on(self) -> bool:
        """Whether so much has come after the end that the upstream should be stopped."""
        return self.turn.overrun > self._setup.model.engine.run_on_chars

    @property
    def has_demands(self) -> bool:
        return bool(self._setup.demands)

    def with_turn(self, progress: Progress) -> Progress:
        """Adds what a recovery has to know of the turn."""
        turn = self.turn
        if turn.held_calls:
            is_worth_it = any(turn.contract.is_worth_a_retry(call.name, turn.tools) for call in turn.held_calls)
            progress = progress._replace(is_worth_a_retry=is_worth_it)
        if due := self._due():
            return self._with_reasoning(progress._replace(due=due))
        tokens = self.reader.tokens
        return progress._replace(
            ids=tokens.resume_ids() if tokens else None,
            text=self._sent_text(),
            must_answer_next=turn.must_answer_next(self.reader.held),
        )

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
        if events and self._setup.model.engine.counts_reasoning:
            self._setup.usage.count_reasoning(self._reasoning_tokens(events, output))
        for rule in self.filters:
            events = rule.feed(events, output)
        return events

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

    def conclude(self, stop: StopSigns, on_empty: OnEmpty) -> Ending:
        """`stop` has what is known of the whole generation."""
        if self.finish:
            stop = replace(stop, reason=self.finish.reason, odd_stop=self.finish.is_odd, token=self.finish.stop_token)
        ending = _INTERRUPTED if self._is_interrupted else conclude(self.reader, stop, on_empty)
        if self.finish and self.finish.stop_string:
            ending = replace(ending, stop_string=self.finish.stop_string)
        events = self.turn.take()
        for rule in self.filters:
            events = rule.feed(events, None)
            released, ending = rule.judge(ending)
            events += released
        self._judged = events
        self.ending = ending
        return ending

    def go_on(self, request: UpstreamRequest, source: Source) -> list[Event]:
        """A recovery has begun. Returns what the failed generation had still held."""
        tokens = self.reader.tokens if request.continues_ids else None
        if tokens:
            tokens.rewind()
        else:
            self.reader.abandon()
        self.reader = self._reader_for(source, tokens)
        self.finish = None
        self.ending = None
        self._earlier_deltas = 0
        self._is_interrupted = False
        events = [*self._judged, *self._take()]
        self._judged = ()
        if self._answer and (request.step == "retry" or request.is_for_contract):
            self.turn.take_back_answer(self._answer.give_back())
        if request.is_for_contract:
            self.turn.say_fallback()
        if request.step == "resume" and self.turn.transcript:
            self.turn.transcript.clear()  # from here on it is part of the prompt
        if request.header and self._setup.vocabulary:
            self.reader.begin_after(self._setup.vocabulary.spell(request.header).decode(), request.header)
        return events + self._take()

    def close(self, ending: Ending, on_empty: OnEmpty) -> tuple[list[Event], Ending]:
        """No other generation follows. Returns the last events, and how the turn ends for the client."""
        self.is_closed = True
        ending = final_ending(self.reader, ending, on_empty)
        events = self.turn.take()
        for rule in self.filters:
            events = rule.feed(events, None)
            held, ending = rule.finish(ending)
            events += held
        return [*self._judged, *events], ending

    def _due(self) -> Due | None:
        turn = self.turn
        if turn.held_calls:
            return Due(frozenset({turn.held_calls[0].name}))
        if turn.names or (turn.answered and self.is_committed):
            return None
        header = self.reader.last_header
        was_answering = turn.answered or turn.has_empty_answer or header.begins_answer
        return turn.contract.due(header.recipient, turn.tools, was_answering=was_answering)

    def _with_reasoning(self, progress: Progress) -> Progress:
        """For a resume that writes the last message anew. What is held of the old one counts as reasoning."""
        tokens = self.reader.tokens
        transcript = self.turn.transcript
        held = [self._answer.text if self._answer else "", *self.reader.held]
        if len(self.turn.held_calls) > 1:
            return progress  # it would write only one of them
        if tokens:
            return progress._replace(ids=tokens.reasoning_ids(), text=SentText(_joined(held), ""))
        if transcript is None or self._setup.options.may_have_guardrail:
            return progress  # with no ids to show otherwise, the breach may be a guardrail's doing
        return progress._replace(text=SentText(_joined([transcript.text(Reasoning), *held]), ""))

    def _sent_text(self) -> SentText | None:
        """For a resume without token ids."""
        transcript = self.turn.transcript
        if transcript is None or self.turn.answered:
            return None
        return SentText(_joined([transcript.text(Reasoning), *self.reader.held]), transcript.text(Answer))

    def _reader_for(self, source: Source, tokens: TokenReader | None = None) -> TurnReader:
        is_guarded = self._setup.options.may_have_guardrail
        return TurnReader(self.turn, source.content, source.vocabulary, tokens, may_have_guardrail=is_guarded)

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

    def _take(self) -> list[Event]:
        events = self.turn.take()
        for rule in self.filters:
            events = rule.feed(events, None)
        return events


def _joined(texts: list[str]) -> str:
    return "\n".join(filter(None, texts))


def filters_for(makers: Sequence[MakeFilter], setup: Setup) -> list[Filter]:
    return [made for make in makers if (made := make(setup))]
