"""Chat chunks and messages from the upstream, into one turn a choice, and on to a sink."""

from __future__ import annotations

from array import array
from dataclasses import replace

from ...base.codec import Json, as_object, as_objects, load_object
from ...base.errors import Failure, LimitExceeded
from ...base.sse import data_of, event_of
from ...engines import Served
from ...harmony.delta import Delta
from ...harmony.ending import LOST_CALL, UNFINISHED, Ending, Stop, conclude, give_up, worse_reason
from ...harmony.events import Answer, Reasoning, Text
from ...harmony.fields import Content
from ...harmony.markers import TERMINATOR_IDS
from ...harmony.reader import TurnReader
from ...harmony.tokens import TokenReader
from ...harmony.turn import Turn
from ...pipeline.fast_path import PROBE, PROBE_IDS, Render
from ...pipeline.reply import Reply
from ...pipeline.usage import Ledger
from ...repairs import Repair
from ...request.options import Asked
from ...request.plan import Leg
from ...settings import Settings
from . import tap
from .chunk_writer import ChunkWriter
from .completions import as_chat
from .exclusion import hide_reasoning, hide_whole_output
from .message_writer import MessageWriter
from .pieces import Piece, read_choice
from .sink import ReasoningField, Sink


class _Choice:
    __slots__ = ("ending", "reader", "stop")

    def __init__(self, reader: TurnReader, stop: Stop) -> None:
        self.reader = reader
        self.stop = stop
        self.ending: Ending | None = None


class ChatReply(Reply):
    def __init__(self, asked: Asked, settings: Settings, served: Served) -> None:
        super().__init__(asked, settings, Ledger("prompt_tokens", "completion_tokens"))
        self.prompt: array[int] | None = None  # the ids that come before the reader's
        self._keeps_text = False
        self._is_cut_off = False  # an unstreamed message says that it has no finish reason
        self._served = served
        self._leg = Leg("chat/completions", b"")
        self._as_sent = True  # whether the upstream's events can be fit for the client as they are
        self._choices: dict[int, _Choice] = {}
        self._finishing: int | None = None  # with n > 1, the choice whose finish chunk came last
        self._ended: set[int] = set()
        self._done_event: bytes | None = None
        self._sink: Sink | None = None

    @property
    def reader(self) -> TurnReader:
        return self._choice(0).reader

    @property
    def sink(self) -> Sink:
        if self._sink is None:
            self._sink = self._make_sink()
        return self._sink

    @property
    def id(self) -> str:
        return self._sink.id if self._sink else ""

    @property
    def generated(self) -> int:
        counts = (choice.reader.id_count or choice.reader.deltas for choice in self._choices.values())
        return self.ledger.reported or sum(counts)

    @property
    def has_finished(self) -> bool:
        return len(self._choices) >= self.asked.choices and all(c.stop.reason for c in self._choices.values())

    @property
    def ids_missing(self) -> bool:
        """Whether token ids were asked for, and text came without them."""
        readers = [choice.reader for choice in self._choices.values()]
        return bool(self._leg.vocabulary) and any(reader.deltas and not reader.id_count for reader in readers)

    def _make_sink(self) -> Sink:
        field = ReasoningField(self.asked.reasoning_field, self._served.engine.reasoning_field)
        if self.streaming:
            return ChunkWriter(self.asked, field, self.settings.keepalive, self.repairs)
        return MessageWriter(self.asked, field, self.settings.max_body_bytes, self.repairs)

    def keep_text(self) -> None:
        """For a resume without token ids."""
        self._keeps_text = True

    def _make_way_for(self, leg: Leg) -> bytes:
        reader = self.reader
        if leg.continues and reader.tokens:
            reader.tokens.rewind()
        else:
            reader.abandon()
        if leg.step == "resume" and reader.turn.transcript:
            reader.turn.transcript.clear()  # from here on it is part of the prompt
        self._finishing = None
        return self.sink.pause(reader.turn.take())

    def _begin(self, leg: Leg) -> None:
        self._leg, self.prompt = leg, leg.prompt
        self._as_sent = not (leg.step or leg.hide_ids or leg.route == "completions")
        self._is_cut_off = False
        if leg.step:
            reader = self.reader
            self._choices[0] = self._new_choice(reader.turn, reader.tokens if leg.continues else None)
        if leg.header:
            self.reader.begin_in_answer(leg.header)

    def _new_choice(self, turn: Turn, tokens: TokenReader | None = None) -> _Choice:
        leg = self._leg
        content = Content.ANY_SPELLING if self.asked.matched else Content.MAYBE_RAW
        reader = TurnReader(turn, Content.RAW if leg.route == "completions" else content, leg.vocabulary, tokens)
        return _Choice(reader, Stop(stop_strings=self.asked.stop_strings))

    def _choice(self, index: int) -> _Choice:
        if index not in self._choices:
            if len(self._choices) >= (limit := self.settings.max_choices):
                raise LimitExceeded("the number of choices", f"max_choices={limit}")
            turn = Turn(self.asked.tools, self.settings, self.repairs, keeps_text=self._keeps_text)
            self._choices[index] = self._new_choice(turn)
        return self._choices[index]

    def _whole(self, body: bytes, payload: Json) -> bytes | None:
        return self._read(body, payload, whole=True) if as_objects(payload.get("choices")) else None

    def _read(self, raw: bytes, payload: Json, whole: bool = False) -> bytes:
        # A message cannot go out as a chunk, nor a chunk as a message.
        intact = self._as_sent and whole is not self.streaming and not self.error
        if not self._as_sent or self._leg.vocabulary:
            self._respell(payload, whole)
        if (usage := payload.get("usage")) and type(usage) is dict:
            payload["usage"] = self.ledger.note(usage)
        choices = payload.get("choices")
        if type(choices) is list and len(choices) == 1 and type(choices[0]) is dict:
            return self._piece(self._parse(raw, payload, choices[0], intact, whole))
        if not (choices := as_objects(choices)):
            if self.asked.exclude_reasoning and hide_whole_output(payload):
                raw = event_of(payload)
            return self.sink.aside(raw, payload, intact)
        if whole:
            return b"".join(self._piece(self._parse(raw, payload, choice, intact, whole)) for choice in choices)
        chunks = [{**payload, "choices": [choice]} for choice in choices]
        pieces = [self._parse(event_of(chunk), chunk, chunk["choices"][0], intact, whole) for chunk in chunks]
        out = b"".join(self._piece(piece, may_splice=False) for piece in pieces)
        return raw if out == b"".join(piece.raw for piece in pieces) else out

    def _respell(self, payload: Json, whole: bool) -> None:
        leg = self._leg
        if leg.route == "completions":
            as_chat(payload, whole)
        if leg.step:
            as_object(payload.get("sglext")).pop("input_ids", None)  # a resume's prompt holds the reasoning
        if (leg.vocabulary or leg.step) and "prompt_token_ids" in payload:
            prompt = tap.take_prompt(payload, leg.hide_ids or bool(leg.step))
            if prompt and leg.vocabulary and not leg.prompt:
                self.prompt = prompt
                self.ledger.note_prompt(len(prompt))

    def _parse(self, raw: bytes, chunk: Json, choice: Json, intact: bool, whole: bool = False) -> Piece:
        piece = read_choice(raw, chunk, choice, intact, whole)
        if self._leg.vocabulary:
            piece.ids = tap.take_ids(chunk, choice, self._leg.hide_ids)
        return piece

    def _prove_lane(self, raw: bytes, field: Text, kind: Text) -> Render | bool:
        """A lane is right only where the general path would act on nothing but the event's text and ids."""
        chunk = load_object(data_of(raw) or b"") or {}
        self._respell(chunk, whole=False)
        choices = as_objects(chunk.get("choices"))
        if len(choices) != 1 or chunk.get("usage") or choices[0].get("logprobs"):
            return False
        probe = self._parse(raw, chunk, choices[0], self._as_sent)
        home, key = tap.ids_home(chunk, choices[0])
        texts = ("", PROBE) if field is Answer else (PROBE, "")
        ids = PROBE_IDS if self.reader.tokens else []
        if (probe.reasoning, probe.content) != texts or list(probe.ids) != ids or home.get(key) or probe.extras:
            return False
        return not probe.listed and self.sink.fast_path(probe, kind(PROBE))

    def _piece(self, piece: Piece, may_splice: bool = True) -> bytes:
        index, text, out = piece.index, piece.content or piece.reasoning, b""
        choice = self._choices.get(index) or self._choice(index)
        if choice.ending:
            return b""  # it has been ended early
        if self._finishing is not None and self._finishing != index:
            out = self._end_early(self._finishing)
        reader, asked = choice.reader, self.asked
        turn = reader.turn
        if piece.listed:
            self.repairs.add(Repair.CONTENT_LIST)
        if piece.finish == "content_filter" or piece.delta.get("refusal"):
            reader.distrust_ids()
        reader.read(Delta(piece.reasoning, piece.content, piece.calls, piece.ids))
        if piece.finish or not text or "message" in piece.choice:
            self._note_end(choice, piece)
        events = turn.take()
        if asked.exclude_reasoning and hide_reasoning(piece, events, self._leg.vocabulary):
            piece.intact = False
        out += (self._sink or self.sink).write(piece, events, reader)
        if turn.has_run_on:
            self.unwanted = not asked.runs_on and not self.has_finished and self._all_have_ended()
        elif may_splice and asked.choices == 1 and not choice.stop.reason and not piece.calls:
            field: Text = Answer if piece.content else Reasoning
            self._splice = self._lanes.enter(piece.raw, field, text, events, reader, self._prove_lane)
        return out

    def _all_have_ended(self) -> bool:
        ended = [choice.stop.reason or choice.reader.turn.has_run_on for choice in self._choices.values()]
        return all(ended) and len(ended) >= self.asked.choices

    def _note_end(self, choice: _Choice, piece: Piece) -> None:
        if piece.has_other_answer:
            choice.reader.turn.note_other_output()
        if "message" in piece.choice and not piece.calls and piece.choice.get("finish_reason", "") is None:
            self._is_cut_off = True
        if piece.finish:
            is_odd = piece.choice.get("stop_reason", TERMINATOR_IDS[0]) not in TERMINATOR_IDS
            reason = worse_reason(choice.stop.reason, piece.finish)
            choice.stop = replace(choice.stop, reason=reason, odd_stop=choice.stop.odd_stop or is_odd)
            self._finishing = piece.index
            if "message" in piece.choice and self.asked.exclude_reasoning:
                choice.reader.flush()  # logprobs are aligned with the whole answer

    def _end_early(self, index: int) -> bytes:
        """With n > 1, a choice that has its answer need not wait for the others."""
        self._finishing, choice = None, self._choices[index]
        if not choice.reader.turn.answered or (ending := self._judge(choice)).failure:
            return b""
        ending = give_up(choice.reader, ending)
        self._ended.add(index)
        return self.sink.end_choice(index, choice.reader.turn.take(), ending)

    def _unread(self, raw: bytes) -> bytes:
        if (data_of(raw) or b"").startswith(b"{"):
            for choice in self._choices.values():
                choice.reader.turn.lose_event()
            if self.asked.exclude_reasoning:
                return b""
        return self.sink.aside(raw, None, True)

    def _done(self, raw: bytes) -> bytes:
        if not self.over:
            self.done, self._done_event = True, raw
        return b""

    def _judge(self, choice: _Choice) -> Ending:
        if choice.ending is None:
            stop, budget = choice.stop, self._leg.budget or self._served.context - (self.ledger.prompt or 0)
            # vLLM ends a generation that it has failed with a bare [DONE], so that proves little.
            doubtful = choice.reader.tokens or (self._leg.step and not choice.reader.deltas)
            stop = replace(
                stop,
                done=self.done and not doubtful and not self._is_cut_off,
                error=self.error,
                out_of_tokens=self.generated >= budget * self.asked.choices,
            )
            ending = choice.ending = conclude(choice.reader, stop)
            # Finding a call in raw text changes the reason too, but that has a name already.
            explained = self.repairs or self._leg.route == "completions"
            if ending.good and ending.reason != stop.reason and not explained:
                self.repairs.add(Repair.FINISH_REASON)
        return choice.ending

    def _conclude(self) -> Ending:
        endings = [self._judge(choice) for choice in self._choices.values() or [self._choice(0)]]
        if self.asked.choices > 1:  # one choice that is of no use must not cost the client the others
            for choice in self._choices.values():
                if choice.ending and choice.ending.failure is LOST_CALL:
                    choice.ending = Ending(recoverable=True)
            endings = [self._judge(choice) for choice in self._choices.values()]
        if len(endings) < self.asked.choices and not self.done and self.streaming:
            endings.append(Ending(failure=UNFINISHED))
        return _worst(endings)

    def _give_up(self, ending: Ending) -> Ending:
        endings = [ending] if ending.failure and len(self._choices) != 1 else []
        for index, choice in self._choices.items():
            own = choice.ending if choice.ending and len(self._choices) > 1 else ending
            if index not in self._ended:
                choice.ending = give_up(choice.reader, own)
                endings.append(choice.ending)
        return _worst(endings or [ending])

    def finish(self, ending: Ending) -> bytes:
        out = []
        for index, choice in self._choices.items():
            if index not in self._ended:
                own = ending if ending.failure or not choice.ending else choice.ending
                out.append(self.sink.end_choice(index, choice.reader.turn.take(), own))
        is_cut_short = self.unwanted or Repair.SALVAGED in self.repairs
        has_usage = self.ledger.latest or self.ledger.earlier or is_cut_short
        out.append(self.sink.finish(ending, self.ledger.total(self.generated) if has_usage else None, self._done_event))
        return b"".join(out)

    def abort(self, failure: Failure) -> bytes:
        return self.sink.abort(failure)


def _worst(endings: list[Ending]) -> Ending:
    return max(endings, key=lambda ending: (ending.failure is not None, ending.recoverable))
