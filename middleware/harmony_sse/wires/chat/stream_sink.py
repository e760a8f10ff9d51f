"""Writes a chat stream in the shape that every client accepts: its choices, and what stands around them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from ...base.codec import Json
from ...base.errors import Failure
from ...base.sse import DONE, KEEP_ALIVE, event_of
from ...harmony.ending import Ending
from ...harmony.events import Event
from ...pipeline.facts import Done, Output, SideEvent, Unread
from ...pipeline.keepalive import KeepAlive
from ...pipeline.parts import Setup, Shortcut, Sink
from ...pipeline.usage import Counts
from ..openai_usage import CHAT_USAGE
from .choice_writer import ChoiceWriter
from .chunk import Chunk, EmptyChunk
from .envelope import Envelope, ReasoningField

_MAX_TAIL_EVENTS = 32
_MAX_TAIL_EVENT_BYTES = 4096


class _Tail:
    """What has come after a finish chunk, and so waits with it. Only the last usage chunk counts."""

    __slots__ = ("_events", "_usage", "has_usage")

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


class StreamSink(Sink):
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._envelope = Envelope("chat.completion.chunk", setup.options.model)
        self._field = ReasoningField(setup)
        self._keepalive = KeepAlive(setup.settings.keepalive)
        self._choices: dict[int, ChoiceWriter] = {}
        self._tail = _Tail()
        self._done = DONE  # in the upstream's own spelling, once it has come
        self._is_superseded = False  # the ending that waits is needed only if the next generation brings none

    @property
    def id(self) -> str:
        return self._envelope.id

    def feed(self, events: list[Event], origin: Output, *, is_undecided: Callable[[], bool]) -> bytes:
        chunk = origin if type(origin) is Chunk else Chunk.of(origin)
        choice = self._choices.get(chunk.choice) or self._choice(chunk.choice, chunk.payload)
        if self._is_superseded:
            self._is_superseded = False
            self._tail = _Tail()
            choice.forget_finish()
        if chunk.finish and chunk.payload.get("usage"):
            self._tail.note_usage_elsewhere()
        out = choice.write(chunk, events, is_undecided)
        return choice.keep_alive() if self._keepalive.is_due(out) and chunk is not choice.finish else out

    def side_event(self, event: SideEvent) -> bytes:
        if isinstance(event, Done):
            self._done = event.raw
            return b""
        if isinstance(event, EmptyChunk):
            return self._pass_or_hold(self._mended(event), has_usage=bool(event.payload.get("usage")))
        return self._pass_or_hold(event.raw, has_usage=False) if isinstance(event, Unread) else b""

    def pause(self, events: list[Event]) -> bytes:
        if not events and 0 not in self._choices:
            return b""
        self._is_superseded = True
        return self._choice(0, {}).flush(events)

    def end_choice(self, index: int, events: list[Event], ending: Ending) -> bytes:
        return self._choice(index, {}).close(events, ending, self._setup.model.engine)

    def finish(self, ending: Ending, usage: Counts | None) -> bytes:
        is_missing = self._setup.options.wants_usage and not self._tail.has_usage
        if usage and is_missing and not usage.lacks_the_prompt:
            self._tail.add_usage(event_of({**self._envelope.fields, "choices": [], "usage": CHAT_USAGE.write(usage)}))
        error = event_of(ending.failure.body()) if ending.failure else b""
        return bytes(self._tail) + error + self._done

    def abort(self, failure: Failure) -> bytes:
        return event_of(failure.body()) + DONE

    def keep_alive(self) -> bytes:
        """A comment does not reset every client's timer, but a chunk cannot come before the upstream's first."""
        empty_deltas = (choice.empty_delta() for choice in self._choices.values())
        return next(filter(None, empty_deltas), KEEP_ALIVE)

    def fast_path(self, origin: Output, events: list[Event]) -> Shortcut | None:
        choice = self._choices[origin.choice]
        shortcut = choice.shortcut(Chunk.of(origin), events)
        is_silent = shortcut is not None and not (shortcut.keeps_bytes or shortcut.rewritten)
        return Shortcut(render=partial(self._while_held, choice)) if is_silent else shortcut

    def _while_held(self, choice: ChoiceWriter, text: str) -> bytes:
        return choice.keep_alive() if self._keepalive.is_due(b"") else b""

    def _choice(self, index: int, payload: Json) -> ChoiceWriter:
        self._envelope.learn(payload)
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
