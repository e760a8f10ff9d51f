"""One client response in the making: upstream events in, client bytes out, across every generation.

For each generation call `begin`, `feed` (or `feed_whole`) and `conclude`. Then call `end_choices` and `end_response`.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from ..base.errors import STALLED, Failure, LimitExceeded, OwnFailure
from ..harmony.events import Answer, Event
from ..harmony.read.ending import Ending, OnEmpty, StopSigns, of_all_choices
from ..repairs import Repair
from ..request.engine_prompt import added_tools
from ..request.upstream_request import Progress, UpstreamRequest
from . import facts
from .choice import Choice, filters_for
from .facts import Fact, Output
from .fast_path import FastPath
from .generation import Generation, KeepAlive
from .protocols import Demand, Parts, Setup, Sink
from .template import Splice
from .usage import Counts


class Reply:
    def __init__(self, parts: Parts, setup: Setup) -> None:
        self.parts = parts
        self.setup = setup
        self.streaming = setup.options.stream
        self._made_sink: Sink | None = None
        self.splice: Splice | None = None  # the fast path, while it is open. It gives None for an event of another kind
        self._choices: dict[int, Choice] = {}
        self._finishing: int | None = None  # the choice whose finish reason came last
        self._prompt: Sequence[int] | facts.PromptIds | None = None  # the ids that come before the turn's
        self._added_tools: set[str] = set()  # by the upstream, as its prompt shows
        self._side_filters = filters_for(parts.filters, setup)
        self._fast_path: FastPath | None = None
        self._unsent = b""  # what has come out on leaving the fast path
        self._keep_alive: KeepAlive | None = None
        self.generation: Generation

    @property
    def sink(self) -> Sink:
        """It is made late, as the upstream's first response decides whether it streams."""
        if self._made_sink is None:
            self._made_sink = self.parts.sink(self.setup, self.streaming)
        return self._made_sink

    @property
    def id(self) -> str:
        """Empty where the upstream has given no turn."""
        return self._made_sink.id if self._made_sink else ""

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
        return has_only_text and self.generation.source.vocabulary is not None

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
        if isinstance(self._prompt, facts.PromptIds):
            self._prompt = self._prompt.read()
        is_committed = choice.is_committed or self.sink.is_stored_upstream
        return choice.with_turn(Progress(self.spent, self.setup.usage.earlier, is_committed, self._prompt))

    def note_prompt(self, prompt: Sequence[int], client_body: bytes) -> None:
        """The upstream has shown what it made of the client's request."""
        self._prompt = prompt
        if vocabulary := self.setup.vocabulary:
            self._added_tools = added_tools(prompt, vocabulary, self.setup.options.tools.names, client_body)
        for choice in self._choices.values():
            choice.turn.add_tools(self._added_tools)

    def begin(self, request: UpstreamRequest, *, streamed: bool | None = None) -> bytes:
        """`streamed` is the response's form, where it has one. Returns what the last generation had held."""
        setup = self.setup
        source = self.parts.sources[request.route](setup, request)
        out = b""
        if request.step:
            if request.completions_status is None:
                setup.usage.next_generation(max(self.generated, request.failed_tokens))
            else:
                setup.usage.forget_prompt()
            out = self._to_sink(self._choice(0).go_on(request, source), facts.NextGeneration(b""))
        elif streamed is not None and not (self.parts.is_bridged or request.is_streamed_for_us):
            self.streaming = streamed
        setup.usage.note_prompt(request.prompt_size)
        setup.usage.note_route(is_raw=request.is_raw)
        setup.repairs.update(request.repairs)
        setup.demands.clear()
        self.generation = Generation(request, source)
        self._prompt = request.prompt
        self._finishing = None
        self._keep_alive = None
        self._fast_path = None
        if streamed and self.streaming:
            self._keep_alive = KeepAlive(setup.settings.keepalive, self.sink)
            self._fast_path = FastPath.if_possible(setup, source, self.sink, self._keep_alive)
        return out

    def feed(self, event: bytes) -> bytes:
        """What the client gets for one event, by the general path. Raises OwnFailure at a limit."""
        if self.splice:
            self._leave_fast_path()
        out = self._apply(self.generation.facts_in(event))
        return self._take_unsent() + out if self._unsent else out

    def feed_whole(self, body: bytes) -> bytes | None:
        """The same for an unstreamed response. None where it is no turn."""
        found = self.generation.facts_in_whole(body)
        return None if found is None else self._apply(found)

    def take_demand(self) -> Demand | None:
        """A filter's wish to have the generation cancelled, where that can be done just now."""
        demands = self.setup.demands
        demand = demands.pop(next(iter(demands)))
        is_in_reasoning = any(choice.reader.is_in_reasoning for choice in self._choices.values())
        return demand if is_in_reasoning and not self.generation.is_over else None

    def interrupt(self, demand: Demand) -> None:
        """A recovery is sure to follow."""
        self.setup.repairs.add(demand.repair)
        self.generation.cancel()
        self._choice(0).interrupt(demand)

    def fail(self, failure: Failure) -> None:
        """For a failure of our own, such as a limit."""
        self.catch_up()
        lacks_only_its_usage = failure.code == STALLED and self.has_finish_reasons
        self.generation.cancel(None if lacks_only_its_usage else failure)

    def catch_up(self) -> None:
        """Take in what the fast path has, where nothing can be written just now."""
        with suppress(OwnFailure):  # what has ended it came first
            self._leave_fast_path()

    def conclude(self, failure: Failure | None = None) -> tuple[bytes, Ending]:
        """The upstream has sent its last byte, or has failed. Judges the generation."""
        generation = self.generation
        try:
            self._leave_fast_path()
            if failure:
                generation.end(facts.ResponseEnd(failure))
            self._unsent += self._apply(generation.source.finish())
            endings = [self._judge(choice) for choice in list(self._choices.values()) or [self._choice(0)]]
        except OwnFailure as own:
            return self._take_unsent(), Ending(failure=own.failure)
        are_missing = self.streaming and not generation.is_complete and len(endings) < self.setup.options.choices
        return self._take_unsent(), of_all_choices(endings, are_missing=are_missing)

    def end_choices(self, ending: Ending) -> tuple[bytes, Ending]:
        """No other generation follows. Returns held text and finish reasons, and how the turn ends for the client."""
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
            self._to_sink(events, facts.ChoiceEnd(b"", index, final if final.failure else own))
            for index, (events, own) in lasts.items()
        ]
        return b"".join(out), final

    def end_response(self, final: Ending) -> bytes:
        """The usage, any error, and the last event, which may say whether the notes were kept."""
        return self.sink.finish(final, self._counts())

    def _to_sink(self, events: list[Event], origin: facts.Origin) -> bytes:
        """For an origin that has no text of its own."""
        out = self.sink.feed(events, origin, is_undecided=lambda: False)
        return out if self.streaming else b""

    def _choice(self, index: int) -> Choice:
        if index not in self._choices:
            limit = self.setup.settings.max_choices
            if len(self._choices) >= limit:
                raise LimitExceeded("the number of choices", f"max_choices={limit}")
            generation = self.generation
            self._choices[index] = Choice(self.setup, self.parts.filters, generation.request, generation.source)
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
        if self.parts.is_bridged and output.refusal:  # other APIs have no field for it
            events = [*events, Answer(output.refusal)]
        out += (self._made_sink or self.sink).feed(events, output, choice.reader.is_undecided)
        if self.setup.demands:
            self._stop_if_demanded(choice)
        elif choice.has_run_on:
            self._cancel_if_only_invented_text_is_left()
        elif self._fast_path and output.may_repeat and not choice.finish:
            self.splice = self._fast_path.enter(output, events, choice)
        if self._keep_alive and not choice.finish:
            return self._keep_alive.unless(out)
        return out if self.streaming else b""

    def _stop_if_demanded(self, choice: Choice) -> None:
        demands = self.setup.demands
        for demand in [demand for demand in demands.values() if demand.ends_turn]:
            del demands[demand.repair]
            choice.turn.stop()

    def _note(self, fact: Fact) -> bytes:
        match fact:
            case facts.SideEvent():
                for rule in self._side_filters:
                    rule.feed([], fact)
                return self._to_sink([], fact)
            case facts.Finish():
                return self._note_finish(fact)
            case facts.Split():
                out = self._apply(fact.facts)
                return fact.raw if out == fact.as_parts else out
            case facts.Leftovers():
                turn = self._choice(0).turn
                return b"" if turn.answered or turn.has_call else self._apply(fact.facts)
            case facts.ResponseEnd():
                self.generation.end(fact)
            case facts.PromptIds():
                self.note_prompt(fact.front, self.generation.request.client_body)
                self._prompt = fact
                self.setup.usage.note_prompt(fact.size)
            case facts.OtherOutput():
                self._choice(fact.choice).turn.note_other_output(is_answer=fact.is_answer)
            case facts.Withheld():
                self._choice(fact.choice).reader.distrust_ids()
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
        if ending.failure:
            return b""
        events, ending = choice.close(ending, OnEmpty.PASS)
        return self._to_sink(events, facts.ChoiceEnd(b"", index, ending))

    def _cancel_if_only_invented_text_is_left(self) -> None:
        options = self.setup.options
        if options.wants_run_on or self.generation.is_whole or self.has_finish_reasons:
            return
        choices = self._choices.values()
        if len(choices) >= options.choices and all(choice.finish or choice.has_run_on for choice in choices):
            self.generation.cancel()

    def _judge(self, choice: Choice) -> Ending:
        if choice.ending:
            return choice.ending
        setup = self.setup
        generation = self.generation
        options = setup.options
        was_sent_strings = options.has_stop_strings and not generation.request.withholds_stop_strings
        signs = StopSigns(
            done=generation.is_complete,
            error=generation.failure,
            out_of_tokens=self.generated >= self._budget(choice) * options.choices,
            has_own_stops=was_sent_strings or bool(options.stop_tokens),
            is_own_stop=choice.finish.is_own_stop(options.stop_tokens) if choice.finish else None,
            is_recovery=generation.request.step is not None,
            has_other_choices=options.choices > 1,
            may_be_empty=generation.request.continues_answer,
            cut_may_be_parse_error=generation.source.may_cut_a_failed_turn,
        )
        ending = choice.conclude(signs, self.parts.on_empty)
        has_another_reason = ending.good and ending.reason != (choice.finish.reason if choice.finish else None)
        # Finding a call in raw text changes the reason too, but that has a name already.
        if has_another_reason and generation.source.names_finish_reason and not setup.repairs:
            setup.repairs.add(Repair.FINISH_REASON)
        return ending

    def _budget(self, choice: Choice) -> int:
        allowed = self.generation.request.budget or (choice.finish.budget if choice.finish else None)
        return allowed or self.setup.model.context - (self.setup.usage.prompt or 0)

    def _counts(self) -> Counts | None:
        """Usage is made up here only where something that we did has kept the upstream's from being true."""
        usage = self.setup.usage
        is_cut_short = self.generation.is_unwanted or Repair.SALVAGED in self.setup.repairs
        return usage.total(self.generated) if usage.latest or usage.earlier or is_cut_short else None

    def _leave_fast_path(self) -> None:
        self.splice = None
        if self._fast_path and (waiting := self._fast_path.leave()):
            self._unsent += self._apply(self.generation.facts_in(waiting))

    def _take_unsent(self) -> bytes:
        out = self._unsent
        self._unsent = b""
        return out
