"""One client response in the making: upstream bytes in, client bytes out, across every generation.

For each generation call `begin`, `feed` (or `feed_whole`), `end` and `conclude`. Then call `close` and `finish`.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from time import monotonic

from ..base.errors import STALLED, Failure, LimitExceeded, Refusal
from ..harmony.read.ending import Ending, OnEmpty, StopSigns, of_all_choices
from ..repairs import Repair
from ..request.engine_prompt import added_tools
from ..request.upstream_request import COMPLETIONS, Progress, UpstreamRequest
from . import facts
from .choice import Choice, filters_for
from .facts import Fact, Output
from .fast_path import FastPath
from .generation import Generation, MayCancel, Phase
from .protocols import Demand, Parts, Setup, Sink
from .template import Splice
from .usage import Counts


class KeepAlive:
    """When a stream whose text is held needs a sign of life. It rides on upstream events, so there is no timer."""

    __slots__ = ("_interval", "_quiet_since")

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._quiet_since: float | None = None

    def is_due(self, sent: bytes) -> bool:
        """Call for each upstream event, with what went out for it."""
        if sent:
            self._quiet_since = None
            return False
        now = monotonic()
        if self._quiet_since is None:
            self._quiet_since = now
        elif self._interval and now - self._quiet_since >= self._interval:
            self._quiet_since = now
            return True
        return False


class Reply:
    def __init__(self, parts: Parts, setup: Setup) -> None:
        self.parts = parts
        self.setup = setup
        self.streaming = setup.options.stream
        self._choices: dict[int, Choice] = {}
        self._finishing: int | None = None  # the choice whose finish reason came last
        self._prompt: Sequence[int] | None = None  # the ids that come before the turn's
        self._added_tools: set[str] = set()  # by the upstream, as its prompt shows
        self._made_sink: Sink | None = None
        self._side_filters = filters_for(parts.filters, setup)
        self._fast_path = FastPath(setup.settings.max_event_bytes)
        self._splice: Splice | None = None
        self._unsent = b""  # what the fast path still held when the generation failed
        self._has_ended = False  # for the client
        self._generation: Generation

    @property
    def id(self) -> str:
        return self._made_sink.id if self._made_sink else ""

    @property
    def upstream_id(self) -> str:
        return self._made_sink.upstream_id if self._made_sink else ""

    @property
    def splice(self) -> Splice | None:
        """The fast path, while the next packet may be one plain event. It gives None for any other."""
        return self._splice if self._splice and not self._generation.framer.buffer else None

    @property
    def is_over(self) -> bool:
        return self._generation.phase is not Phase.RUNNING

    @property
    def is_unwanted(self) -> bool:
        return self._generation.phase is Phase.UNWANTED

    @property
    def has_finish_reasons(self) -> bool:
        choices = self._choices.values()
        return len(choices) >= self.setup.options.choices and all(choice.finish for choice in choices)

    @property
    def is_past_reasoning(self) -> bool:
        return any(choice.turn.answered or choice.turn.has_call for choice in self._choices.values())

    @property
    def has_withheld(self) -> bool:
        """Whether a guardrail seems to have kept back some of this generation."""
        return any(choice.reader.has_withheld for choice in self._choices.values())

    @property
    def has_sent_a_call(self) -> bool:
        return any(choice.turn.names for choice in self._choices.values())

    @property
    def lacks_ids(self) -> bool:
        """Whether token ids were asked for, and text came without them."""
        readers = [choice.reader for choice in self._choices.values()]
        has_only_text = any(reader.deltas and not reader.id_count for reader in readers)
        return has_only_text and self._generation.source.vocabulary is not None

    @property
    def generated(self) -> int:
        """Tokens in this generation, or the fewest that it can have had."""
        return self.setup.usage.reported or sum(choice.generated for choice in self._choices.values())

    @property
    def spent(self) -> int:
        """Tokens in all generations so far."""
        return self.setup.usage.earlier + self.generated

    def progress(self) -> Progress:
        choice = self._choice(0)
        tokens = choice.reader.tokens
        return Progress(
            spent=self.spent,
            spent_earlier=self.setup.usage.earlier,
            is_committed=choice.is_committed or self._sink.is_stored_upstream,
            prompt=self._prompt,
            ids=tokens.resume_ids() if tokens else None,
            text=choice.sent_text,
            must_answer_next=choice.turn.must_answer_next(choice.reader.held),
        )

    def note_prompt(self, prompt: Sequence[int], client_body: bytes) -> None:
        """The upstream has shown what it made of the client's request."""
        self._prompt = prompt
        if vocabulary := self.setup.vocabulary:
            self._added_tools = added_tools(prompt, vocabulary, self.setup.options.tools.names, client_body)
        for choice in self._choices.values():
            choice.turn.add_tools(self._added_tools)

    def begin(
        self, request: UpstreamRequest, *, streamed: bool | None = None, may_cancel: MayCancel | None = None
    ) -> bytes:
        """`streamed` is the response's form, where it has one. Returns what the last generation had held."""
        setup = self.setup
        source = self.parts.sources[request.route](setup, request)
        out = b""
        if request.step:
            if request.completions_status is None:
                setup.usage.next_generation(max(self.generated, request.failed_tokens))
            else:
                setup.usage.forget_prompt()
            out = self._sink.pause(self._choice(0).go_on(request, source))
        elif streamed is not None and not (self.parts.is_bridged or request.is_streamed_for_us):
            self.streaming = streamed
        setup.usage.note_prompt(request.prompt_size)
        setup.usage.note_route(is_raw=request.route == COMPLETIONS)
        setup.repairs.update(request.repairs)
        self._generation = Generation(request, source, setup.settings.max_event_bytes, may_cancel)
        self._fast_path = FastPath(setup.settings.max_event_bytes)
        self._prompt = request.prompt
        self._finishing = None
        return out

    def feed(self, data: bytes) -> bytes:
        """What the client gets for some bytes of an event stream."""
        generation = self._generation
        out = []
        try:
            for raw in generation.framer.feed(data):
                generation.framer.check(raw)
                spliced = self._splice(raw) if self._splice else None
                if spliced is None:
                    if self._splice:
                        out.append(self._leave_fast_path())
                    spliced = self._apply(generation.facts_in(raw))
                out.append(spliced)
            if generation.framer.buffer:
                generation.framer.check(generation.framer.buffer)
        except Refusal as refusal:
            self.fail(refusal.failure)
        return b"".join(out)

    def feed_whole(self, body: bytes) -> bytes | None:
        """The same for an unstreamed response. None where it is no turn."""
        try:
            found = self._generation.facts_in_whole(body)
            return None if found is None else self._apply(found)
        except Refusal as refusal:
            self.fail(refusal.failure)
            return b""

    def end(self, failure: Failure | None = None) -> bytes:
        """The upstream has sent its last byte, or has failed."""
        last_event = self._generation.last_event()
        out = self.feed(last_event) if last_event else b""
        out += self._leave_fast_path()
        if failure:
            self._generation.end(facts.ResponseEnd(failure))
        return out

    def fail(self, failure: Failure) -> None:
        """For a failure of our own, such as a limit."""
        self.catch_up()
        lacks_only_its_usage = failure.code == STALLED and self.has_finish_reasons
        self._generation.cancel(None if lacks_only_its_usage else failure)
        self._generation.framer.finish()

    def catch_up(self) -> None:
        """ResponseCopy in what the fast path has, where nothing can be written just now."""
        with suppress(Refusal):  # what has ended it came first
            self._unsent = self._leave_fast_path()

    def conclude(self) -> tuple[bytes, Ending]:
        """Judge the generation."""
        out = b""
        try:
            out = self._leave_fast_path()
            out += self._apply(self._generation.source.finish())
            endings = [self._judge(choice) for choice in list(self._choices.values()) or [self._choice(0)]]
        except Refusal as refusal:
            return out, Ending(failure=refusal.failure)
        is_cut_off = self.streaming and self._generation.phase is not Phase.COMPLETE
        return out, of_all_choices(endings, are_missing=is_cut_off and len(endings) < self.setup.options.choices)

    def close(self, ending: Ending) -> tuple[bytes, Ending]:
        """No other generation follows. Returns the rest of the turn, and how it ends for the client."""
        self._has_ended = True
        has_one_ending = ending.failure is not None or len(self._choices) == 1
        choices = {index: choice for index, choice in self._choices.items() if not choice.is_closed}
        # One choice that is empty must not cost the client the others.
        has_a_good_one = any(choice.ending and choice.ending.good for choice in self._choices.values())
        on_empty = OnEmpty.PASS if has_a_good_one else self.parts.on_empty
        lasts = {
            index: choice.close(ending if has_one_ending else choice.ending or ending, on_empty)
            for index, choice in (choices or {0: self._choice(0)}).items()
        }
        final = of_all_choices([own for _, own in lasts.values()])
        out = [
            self._sink.end_choice(index, events, final if final.failure else own)
            for index, (events, own) in lasts.items()
        ]
        return b"".join(out), final

    def finish(self, final: Ending) -> bytes:
        """The rest of the response, which may say whether the notes were kept."""
        return self._sink.finish(final, self._counts())

    def abort(self, failure: Failure) -> bytes:
        self._has_ended = True
        return self._sink.abort(failure)

    def keep_alive(self) -> bytes:
        return b"" if self._has_ended else self._sink.keep_alive()

    @property
    def _sink(self) -> Sink:
        """It is made late, as the upstream's first response decides whether it streams."""
        if self._made_sink is None:
            self._made_sink = self.parts.sink(self.setup, self.streaming)
        return self._made_sink

    def _choice(self, index: int) -> Choice:
        if index not in self._choices:
            limit = self.setup.settings.max_choices
            if len(self._choices) >= limit:
                raise LimitExceeded("the number of choices", f"max_choices={limit}")
            generation = self._generation
            self._choices[index] = Choice(self.setup, self.parts, generation.request, generation.source)
            self._choices[index].turn.add_tools(self._added_tools)
        return self._choices[index]

    def _apply(self, found: Sequence[Fact]) -> bytes:
        out = b""
        for fact in found:
            out += self._write(fact) if isinstance(fact, Output) else self._note(fact)
        return out

    def _write(self, output: Output) -> bytes:
        """The general path of one event."""
        choice = self._choices.get(output.choice) or self._choice(output.choice)
        if choice.is_closed:
            return b""
        out = b"" if self._finishing is None else self._close_finished(unless=output.choice)
        events = choice.read(output)
        sink = self._made_sink or self._sink
        out += sink.feed(events, output, is_undecided=choice.reader.is_undecided)
        if choice.filters and (demand := choice.filters.demand):
            choice.filters.drop_demand()
            self._meet(choice, demand)
        elif choice.turn.has_run_on:
            self._cancel_if_only_invented_text_is_left()
        elif output.may_repeat and not choice.finish and self.setup.options.choices == 1:
            self._splice = self._fast_path.enter(output, events, self._generation.source, choice, sink)
        return out

    def _meet(self, choice: Choice, demand: Demand) -> None:
        if demand.ends_turn:
            choice.turn.stop()
            return
        generation = self._generation
        if generation.is_whole or not choice.reader.is_in_reasoning:
            return
        if self.setup.settings.mode == "observe":
            self.setup.repairs.add(demand.repair)
        elif generation.cancel_for(demand, self.progress):
            self.setup.repairs.add(demand.repair)
            choice.interrupt(demand)

    def _note(self, fact: Fact) -> bytes:
        match fact:
            case facts.SideEvent():
                if self._side_filters:
                    self._side_filters.feed([], fact)
                return self._sink.side_event(fact)
            case facts.Finish():
                return self._note_finish(fact)
            case facts.Split():
                out = self._apply(fact.facts)
                return fact.raw if out == fact.as_parts else out
            case facts.Leftovers():
                turn = self._choice(0).turn
                return b"" if turn.answered or turn.has_call else self._apply(fact.facts)
            case facts.ResponseEnd():
                self._generation.end(fact)
            case facts.PromptIds():
                self.note_prompt(fact.ids, self._generation.request.client_body)
                self.setup.usage.note_prompt(len(fact.ids))
            case facts.OtherOutput():
                self._choice(fact.choice).turn.note_other_output(is_answer=fact.is_answer)
            case facts.Withheld():
                self._choice(fact.choice).reader.distrust_ids()
            case facts.Hole():
                self._choice(fact.choice).reader.lose_ids()
            case facts.Gap():
                self._note_gap(fact)
        return b""

    def _note_finish(self, finish: facts.Finish) -> bytes:
        choice = self._choice(finish.choice)
        if choice.is_closed:
            return b""
        out = self._close_finished(unless=finish.choice)
        choice.note_finish(finish)
        self._finishing = finish.choice
        return out

    def _note_gap(self, gap: facts.Gap) -> None:
        for choice in self._choices.values():
            choice.turn.lose_event(in_call=gap.in_call)

    def _close_finished(self, *, unless: int) -> bytes:
        """With n > 1, a choice that has its answer need not wait for the others."""
        index = self._finishing
        if index is None or index == unless:
            return b""
        self._finishing = None
        choice = self._choices[index]
        if not choice.turn.answered:
            return b""
        ending = self._judge(choice)
        return b"" if ending.failure else self._sink.end_choice(index, *choice.close(ending, OnEmpty.PASS))

    def _cancel_if_only_invented_text_is_left(self) -> None:
        options = self.setup.options
        if options.wants_run_on or self._generation.is_whole or self.has_finish_reasons:
            return
        choices = self._choices.values()
        if len(choices) >= options.choices and all(choice.finish or choice.turn.has_run_on for choice in choices):
            self._generation.cancel()

    def _judge(self, choice: Choice) -> Ending:
        if choice.ending:
            return choice.ending
        setup = self.setup
        generation = self._generation
        options = setup.options
        was_sent_strings = options.has_stop_strings and not generation.request.withholds_stop_strings
        ending = choice.conclude(
            StopSigns(
                done=generation.phase is Phase.COMPLETE,
                error=generation.failure,
                out_of_tokens=self.generated >= self._budget(choice) * options.choices,
                has_own_stops=was_sent_strings or bool(options.stop_tokens),
                is_own_stop=choice.finish.is_own_stop(options.stop_tokens) if choice.finish else None,
                is_recovery=generation.request.step is not None,
                has_other_choices=options.choices > 1,
                cut_may_be_parse_error=generation.source.may_cut_a_failed_turn,
            )
        )
        has_another_reason = ending.good and ending.reason != (choice.finish.reason if choice.finish else None)
        # Finding a call in raw text changes the reason too, but that has a name already.
        if has_another_reason and generation.source.names_finish_reason and not setup.repairs:
            setup.repairs.add(Repair.FINISH_REASON)
        return ending

    def _budget(self, choice: Choice) -> int:
        allowed = self._generation.request.budget or (choice.finish.budget if choice.finish else None)
        return allowed or self.setup.model.context - (self.setup.usage.prompt or 0)

    def _counts(self) -> Counts | None:
        """Usage is made up here only where something that we did has kept the upstream's from being true."""
        usage = self.setup.usage
        is_cut_short = self.is_unwanted or Repair.SALVAGED in self.setup.repairs
        return usage.total(self.generated) if usage.latest or usage.earlier or is_cut_short else None

    def _leave_fast_path(self) -> bytes:
        self._splice = None
        out = self._unsent
        self._unsent = b""
        waiting = self._fast_path.leave()
        return out + self._apply(self._generation.facts_in(waiting)) if waiting else out
