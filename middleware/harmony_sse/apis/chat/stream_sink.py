"""Writes a chat stream in the shape that every client accepts: its choices, and what stands around them."""

from __future__ import annotations

from collections.abc import Callable

from ...base.codec import Json
from ...base.sse import DONE, KEEP_ALIVE, event_of
from ...engines import Engine
from ...harmony.events import Answer, Event, Reasoning
from ...harmony.read.ending import Ending
from ...repairs import Repair
from ...stream.facts import ChoiceEnd, Done, NextGeneration, Origin, Output, Unread
from ...stream.protocols import FastSink, Setup, Shortcut
from ...stream.usage import Counts
from ..openai_fields import CHAT_USAGE
from .chunk import Chunk, EmptyChunk
from .writing import Envelope, ReasoningField, Unsent, naming_stop_string

_MAX_TAIL_EVENTS = 32
_MAX_TAIL_EVENT_BYTES = 4096
_MAX_WAITING = 32  # chunks


class _Tail:
    """What has come after a finish chunk, and so waits with it. Only the last usage chunk counts."""

    def __init__(self) -> None:
        self.has_usage = False  # the client has usage, or gets it from here
        self._events: list[bytes] = []
        self._usage: bytes | None = None

    def __bytes__(self) -> bytes:
        return b"".join(self._events)

    def has_room_for(self, raw: bytes) -> bool:
        return len(self._events) < _MAX_TAIL_EVENTS and len(raw) <= _MAX_TAIL_EVENT_BYTES

    def add(self, raw: bytes) -> None:
        self._events.append(raw)

    def add_usage(self, raw: bytes) -> None:
        self._events = [event for event in self._events if event is not self._usage]
        self._events.append(raw)
        self._usage = raw
        self.has_usage = True

    def note_usage_elsewhere(self) -> None:
        self.has_usage = True


class StreamSink(FastSink):
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._envelope = Envelope("chat.completion.chunk", setup.options.model)
        self._field = ReasoningField(setup)
        self._choices: dict[int, ChoiceWriter] = {}
        self._tail = _Tail()
        self._done = DONE  # in the upstream's own spelling, once it has come
        self._is_superseded = False  # the ending that waits is needed only if the next generation brings none

    def feed(self, events: list[Event], origin: Origin, is_undecided: Callable[[], bool]) -> bytes:
        if isinstance(origin, Chunk):
            return self._write(events, origin, is_undecided)
        match origin:
            case EmptyChunk():
                return self._pass_or_hold(self._mended(origin), has_usage=bool(origin.payload.get("usage")))
            case Unread():
                return self._pass_or_hold(origin.raw, has_usage=False)
            case Done():
                self._done = origin.raw
            case NextGeneration() if events or 0 in self._choices:
                self._is_superseded = True
                return self._choice(0, {}).flush(events)
            case ChoiceEnd():
                return self._choice(origin.choice, {}).close(events, origin.ending, self._setup.model.engine)
        return b""

    def finish(self, ending: Ending, usage: Counts | None) -> bytes:
        is_missing = self._setup.options.wants_usage and not self._tail.has_usage
        if usage and is_missing and not usage.lacks_the_prompt:
            self._tail.add_usage(event_of({**self._envelope.fields, "choices": [], "usage": CHAT_USAGE.write(usage)}))
        error = event_of(ending.failure.body()) if ending.failure else b""
        return bytes(self._tail) + error + self._done

    def keep_alive(self) -> bytes:
        """A comment does not reset every client's timer, but a chunk cannot come before the upstream's first."""
        chunks = (choice.keep_alive() for choice in self._choices.values())
        return next(filter(None, chunks), KEEP_ALIVE)

    def shortcut(self, origin: Output, event: Reasoning | Answer | None) -> Shortcut | None:
        if not isinstance(origin, Chunk):
            return None
        return self._choices[origin.choice].shortcut(origin, [event] if event else [])

    def _write(self, events: list[Event], chunk: Chunk, is_undecided: Callable[[], bool]) -> bytes:
        choice = self._choices.get(chunk.choice) or self._choice(chunk.choice, chunk.payload)
        if self._is_superseded:
            self._is_superseded = False
            self._tail = _Tail()
            choice.forget_finish()
        if chunk.finish and chunk.payload.get("usage"):
            self._tail.note_usage_elsewhere()
        return choice.write(chunk, events, is_undecided)

    def _choice(self, index: int, payload: Json) -> ChoiceWriter:
        self._envelope.learn(payload)
        self.id = self._envelope.id
        if index not in self._choices:
            self._choices[index] = ChoiceWriter(index, self._envelope, self._field, self._setup.repairs)
        return self._choices[index]

    def _mended(self, chunk: EmptyChunk) -> bytes:
        payload = chunk.payload
        if payload.get("usage") and not self._envelope.fields:
            self._choice(0, payload)
        is_a_chunk = bool(payload.get("usage")) or "choices" in payload
        if not is_a_chunk or not self._envelope.fields:
            return chunk.raw
        is_fit = chunk.is_intact and "choices" in payload and self._envelope.is_on(payload)
        return chunk.raw if is_fit else event_of({**payload, **self._envelope.fields, "choices": []})

    def _pass_or_hold(self, raw: bytes, *, has_usage: bool) -> bytes:
        is_finishing = any(choice.finish for choice in self._choices.values())
        if is_finishing and has_usage:
            self._tail.add_usage(raw)
            return b""
        if is_finishing and self._tail.has_room_for(raw):
            self._tail.add(raw)
            return b""
        if has_usage:
            self._tail.note_usage_elsewhere()
        return raw


class ChoiceWriter:
    """An upstream chunk goes out as its own bytes when the turn made exactly its text of it.

    So that this holds for a delta that ends in `<` too, a chunk waits while its text does. The finish chunk waits for
    the end of the stream, since text, usage or an error may still follow it.
    """

    def __init__(self, index: int, envelope: Envelope, field: ReasoningField, repairs: set[Repair]) -> None:
        self.finish: Chunk | None = None
        self._index = index
        self._envelope = envelope
        self._field = field
        self._repairs = repairs
        self._unsent = Unsent()
        self._waiting: list[Chunk] = []
        self._has_seen_role = False
        self._has_sent_role = False
        self._is_closed = False

    def write(self, chunk: Chunk, events: list[Event], is_undecided: Callable[[], bool]) -> bytes:
        self._check_shape(chunk)
        if self._is_unchanged(chunk, events):
            return chunk.raw
        self._unsent.add(events)
        if self.finish:
            self._repairs.add(Repair.RESPONSE_SHAPE)
            self.finish.must_be_rewritten()
            chunk.must_be_rewritten()
        elif chunk.finish:
            self.finish = chunk
            return b"" if chunk.is_intact else self._drain()
        if not self._waiting and not chunk.is_intact:
            return self._rewrite(chunk)
        self._waiting.append(chunk)
        may_wait = self._waiting[0].is_intact and len(self._waiting) <= _MAX_WAITING
        return self._drain(may_wait=may_wait and is_undecided())

    def shortcut(self, chunk: Chunk, events: list[Event]) -> Shortcut | None:
        """How more chunks like the one that was just written would be. It is empty where they would give nothing."""
        was_the_first = chunk.is_intact and bool(chunk.message.get("role"))
        is_idle = not (self._waiting or self.finish or self._unsent)
        if was_the_first or not is_idle or not self._has_sent_role:
            return None
        has_extras = chunk.has_extras
        rewritten = self._render_with(Unsent(events), chunk) if events or has_extras else b""
        return Shortcut(self._is_unchanged(chunk, events), rewritten, has_extras)

    def flush(self, events: list[Event]) -> bytes:
        self._unsent.add(events)
        return self._drain() if self._unsent or self._waiting else b""

    def keep_alive(self) -> bytes:
        if self._is_closed:
            return b""
        return self._render(None) if self._has_sent_role and not self._unsent else self._drain()

    def forget_finish(self) -> None:
        """The next generation has begun. Only the scores and ids in the failed one's finish chunk still count."""
        finish = self.finish
        self.finish = None
        if finish and (finish.fields.get("logprobs") or finish.fields.get("token_ids")):
            finish.must_be_rewritten()
            self._waiting.append(finish)

    def close(self, events: list[Event], ending: Ending, engine: Engine) -> bytes:
        finish = self.finish
        self.finish = None
        self._is_closed = True
        if ending.failure:
            return self.flush(events)
        self._unsent.add(events)
        out = self._pass_unchanged()
        match = naming_stop_string(finish.fields if finish else {}, ending.stop_string, engine)
        if finish and not match and self._can_end_with(finish, ending):
            return out + finish.raw
        return out + self.flush([]) + self._render(finish, {"finish_reason": ending.reason, **match})

    def _check_shape(self, chunk: Chunk) -> None:
        is_first = not self._has_seen_role
        self._has_seen_role = True
        if chunk.is_whole:
            chunk.must_be_rewritten()
        has_role_only_if_first = bool(chunk.message.get("role")) == is_first
        if chunk.is_intact and not (has_role_only_if_first and self._envelope.is_on(chunk.payload)):
            chunk.must_be_rewritten()
            self._repairs.add(Repair.RESPONSE_SHAPE)
        if chunk.reasoning_key and not self._field.accepts(chunk.reasoning_key):
            chunk.must_be_rewritten()

    def _is_unchanged(self, chunk: Chunk, events: list[Event]) -> bool:
        """A quick test for the common chunk: one text, and nothing before it that waits."""
        delta = chunk.delta
        if not chunk.is_intact or chunk.finish or delta.calls:
            return False
        if self._waiting or self.finish or not self._has_sent_role:
            return False
        if delta.content:
            return not delta.reasoning and events == [Answer(delta.content)]
        return events == ([Reasoning(delta.reasoning)] if delta.reasoning else [])

    def _can_end_with(self, finish: Chunk, ending: Ending) -> bool:
        is_true = finish.is_intact and finish.finish == ending.reason
        return is_true and not self._waiting and self._unsent.is_all_of(finish.delta)

    def _pass_unchanged(self) -> bytes:
        out = b""
        waiting = self._waiting
        while waiting and waiting[0].is_intact and self._unsent.take(waiting[0].delta):
            out += waiting.pop(0).raw
            self._has_sent_role = True
        return out

    def _drain(self, *, may_wait: bool = False) -> bytes:
        out = self._pass_unchanged()
        waiting = self._waiting
        may_still_pass = bool(waiting) and waiting[0].is_intact and self._unsent.is_start_of(waiting[0].delta)
        if may_wait and may_still_pass:
            return out
        self._waiting = []
        last = waiting.pop() if waiting else None
        for chunk in waiting:
            if chunk.has_extras:
                out += self._render_with(Unsent(), chunk)
        return out + self._rewrite(last)

    def _rewrite(self, chunk: Chunk | None) -> bytes:
        """Nothing, where the client would miss nothing."""
        is_needed = self._unsent or not self._has_sent_role or (chunk is not None and chunk.has_extras)
        return self._render(chunk) if is_needed else b""

    def _render(self, chunk: Chunk | None, ending: Json | None = None) -> bytes:
        unsent = self._unsent
        self._unsent = Unsent()
        return self._render_with(unsent, chunk, ending)

    def _render_with(self, unsent: Unsent, chunk: Chunk | None, ending: Json | None = None) -> bytes:
        """One chunk with that output, and whatever else the upstream's chunk carries."""
        delta: Json = {} if self._has_sent_role else {"role": "assistant"}
        self._has_sent_role = True
        if unsent.reasoning:
            delta |= self._field.holding(unsent.reasoning)
        if unsent.content:
            delta["content"] = unsent.content
        if unsent.calls:
            delta["tool_calls"] = unsent.as_tool_calls()
        fields = {"index": self._index, "delta": delta, "finish_reason": None, **(ending or {})}
        if chunk is None:
            return event_of({**self._envelope.fields, "choices": [fields]})
        delta |= chunk.unrouted
        fields = {**chunk.fields, **fields}
        fields.pop("message", None)
        payload = {**chunk.payload, "choices": [fields]}
        return event_of(payload if self._envelope.is_on(payload) else payload | self._envelope.fields)
