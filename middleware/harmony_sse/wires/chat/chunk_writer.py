"""Writes a turn as chat chunks, in the shape that every client accepts.

An upstream event goes out as its own bytes when the turn made exactly its text of it. So that this
holds for a delta that ends in `<` too, an event waits while its text does. The finish chunk waits
for the end of the stream, since text, usage or an error may still follow it.
"""

from __future__ import annotations

import msgspec

from ...base.codec import Json, dumps
from ...base.errors import Failure
from ...base.sse import DONE, event_of
from ...harmony.ending import Ending
from ...harmony.events import Answer, Event, Reasoning
from ...harmony.reader import TurnReader
from ...pipeline.fast_path import Render
from ...pipeline.keepalive import KeepAlive
from ...repairs import Repair
from ...request.options import Asked
from .pieces import Piece
from .sink import Output, ReasoningField, envelope_of

_encode = msgspec.json.Encoder().encode  # a lane's text holds no lone surrogate
_OBJECT = "chat.completion.chunk"
_MAX_WAITING = 32  # events
_PLAIN_CHUNK = frozenset(("id", "object", "created", "model", "choices", "system_fingerprint", "service_tier"))
_PLAIN_CHOICE = frozenset(("index", "delta", "finish_reason"))


class _Choice:
    __slots__ = ("closed", "finish", "index", "output", "role_seen", "role_sent", "waiting")

    def __init__(self, index: int) -> None:
        self.index = index
        self.output = Output()
        self.waiting: list[Piece] = []
        self.finish: Piece | None = None
        self.role_seen = self.role_sent = self.closed = False


class ChunkWriter:
    def __init__(self, asked: Asked, field: ReasoningField, keepalive: float, repairs: set[Repair]) -> None:
        self.id = ""
        self._asked = asked
        self._field = field
        self._keepalive = KeepAlive(keepalive)
        self._repairs = repairs
        self._envelope: Json = {}
        self._choices: dict[int, _Choice] = {}
        self._tail: list[bytes] = []  # what came after the finish chunk
        self._usage: bytes | None = None  # the usage chunk in that tail
        self._usage_sent = self._finishing = self._superseded = False

    def write(self, piece: Piece, events: list[Event], reader: TurnReader | None) -> bytes:
        choice = self._choices.get(piece.index) or self._choice(piece.index, piece.chunk)
        if self._superseded:
            self._forget_ending(choice)
        self._check_shape(choice, piece)
        if piece.intact and choice.role_sent and not (choice.waiting or piece.finish or choice.finish):
            text = piece.content or piece.reasoning
            same = [Answer(text) if piece.content else Reasoning(text)] if text else []
            if events == same and not piece.calls and not (piece.content and piece.reasoning):
                self._keepalive.due(piece.raw)
                return piece.raw
        choice.output.add(events, self._asked.exclude_reasoning)
        if choice.finish:
            self._repairs.add(Repair.RESPONSE_SHAPE)
            choice.finish.intact = piece.intact = False
        if piece.finish and not choice.finish:
            choice.finish, self._finishing = piece, True
            out = b"" if piece.intact else self._drain(choice, force=True)
        else:
            choice.waiting.append(piece)
            out = self._drain(choice, force=not (reader and reader.is_undecided) or len(choice.waiting) > _MAX_WAITING)
        return self._keep_alive(choice) if self._keepalive.due(out) and piece is not choice.finish else out

    def aside(self, raw: bytes, chunk: Json | None, intact: bool) -> bytes:
        has_usage = bool(chunk and chunk.get("usage"))
        if chunk is not None and (has_usage or "choices" in chunk):
            if not self._envelope and has_usage:
                self._choice(0, chunk)
            if self._envelope and not (intact and "choices" in chunk and self._has_envelope(chunk)):
                raw = event_of({**chunk, **self._envelope, "choices": []})
        if self._finishing and has_usage:
            self._tail = [event for event in self._tail if event is not self._usage]
            self._usage = raw
        elif not self._finishing or len(self._tail) >= _MAX_WAITING or len(raw) > 4096:
            self._usage_sent |= has_usage
            held = self._keepalive.quiet_since is not None and self._choices and self._keepalive.due(b"")
            return raw + (self._keep_alive(next(iter(self._choices.values()))) if held else b"")
        self._tail.append(raw)
        return b""

    def pause(self, events: list[Event]) -> bytes:
        choice = self._choice(0, {}) if events else self._choices.get(0)
        if choice is None:
            return b""
        choice.output.add(events, self._asked.exclude_reasoning)
        self._superseded = True
        return self._drain(choice, force=True) if choice.output or choice.waiting else b""

    def end_choice(self, index: int, events: list[Event], ending: Ending) -> bytes:
        choice = self._choice(index, {})
        choice.output.add(events, self._asked.exclude_reasoning)
        last, choice.finish, choice.closed = choice.finish, None, True
        self._finishing = any(other.finish for other in self._choices.values())
        if ending.failure:
            return self._drain(choice, force=True) if choice.output or choice.waiting else b""
        out = self._pass_unchanged(choice)
        if (
            last
            and last.intact
            and last.finish == ending.reason
            and not choice.waiting
            and choice.output.is_all_of(last)
        ):
            return out + last.raw
        if choice.waiting or choice.output:
            out += self._drain(choice, force=True)
        return out + self._render(choice, last, ending.reason)

    def finish(self, ending: Ending, usage: Json | None, done: bytes | None) -> bytes:
        if usage and self._asked.usage and self._envelope and not (self._usage or self._usage_sent):
            self._tail.append(event_of({**self._envelope, "choices": [], "usage": usage}))
        error = event_of(ending.failure.body()) if ending.failure else b""
        return b"".join(self._tail) + error + (done or DONE)

    def abort(self, failure: Failure) -> bytes:
        return event_of(failure.body()) + DONE

    def fast_path(self, probe: Piece, event: Reasoning | Answer) -> Render | bool:
        choice = self._choices[probe.index]
        if choice.waiting or choice.finish:
            return False
        if self._asked.exclude_reasoning and isinstance(event, Reasoning):
            return False  # silence needs keep-alives
        out = self.write(probe, [event], None)
        if out is probe.raw:
            return True
        parts = out.split(dumps(event.text))
        return lambda text: _encode(text).join(parts)

    def _choice(self, index: int, chunk: Json) -> _Choice:
        if not self._envelope:
            self._envelope = envelope_of(chunk, _OBJECT, self._asked.model)
            self.id = self._envelope["id"]
        if index not in self._choices:
            self._choices[index] = _Choice(index)
        return self._choices[index]

    def _forget_ending(self, choice: _Choice) -> None:
        """The next generation has begun, so the ending of the failed one is not needed after all."""
        if choice.finish and any(map(choice.finish.choice.get, ("logprobs", "token_ids"))):
            choice.finish.intact = False
            choice.waiting.append(choice.finish)
        choice.finish, self._tail, self._usage = None, [], None
        self._finishing = self._superseded = self._usage_sent = False

    def _has_envelope(self, chunk: Json) -> bool:
        return (
            chunk.get("id") == self.id
            and chunk.get("object") == _OBJECT
            and "created" in chunk
            and bool(chunk.get("model"))
        )

    def _check_shape(self, choice: _Choice, piece: Piece) -> None:
        role_is_right = bool(piece.delta.get("role")) != choice.role_seen  # on the first, and on no other
        if piece.intact and not (role_is_right and self._has_envelope(piece.chunk)):
            piece.intact = False
            self._repairs.add(Repair.RESPONSE_SHAPE)
        choice.role_seen = True
        if piece.key and piece.key != self._field.name and not self._field.accepts(piece.key):
            piece.intact = False
        if piece.finish and piece.chunk.get("usage"):
            self._usage_sent = True

    def _pass_unchanged(self, choice: _Choice) -> bytes:
        out = b""
        while choice.waiting and choice.waiting[0].intact and choice.output.take(choice.waiting[0]):
            out += choice.waiting.pop(0).raw
            choice.role_sent = True
        return out

    def _drain(self, choice: _Choice, force: bool) -> bytes:
        out, waiting = self._pass_unchanged(choice), choice.waiting
        if not force and waiting and waiting[0].intact and choice.output.is_start_of(waiting[0]):
            return out
        last = waiting.pop() if waiting else None
        output, choice.output, choice.waiting = choice.output, Output(), []
        out += b"".join(self._render(choice, piece) for piece in waiting if _has_extras(piece))
        if output or not choice.role_sent or (last and _has_extras(last)):
            choice.output = output
            out += self._render(choice, last)
        return out

    def _keep_alive(self, choice: _Choice) -> bytes:
        if choice.closed:
            return b""
        return self._render(choice, None) if choice.role_sent and not choice.output else self._drain(choice, force=True)

    def _render(self, choice: _Choice, piece: Piece | None, finish: str | None = None) -> bytes:
        """One chunk with all of the choice's output, and whatever else the piece carries."""
        output, choice.output = choice.output, Output()
        delta: Json = {} if choice.role_sent else {"role": "assistant"}
        choice.role_sent = True
        if output.reasoning:
            for key in self._field.keys:
                delta[key] = output.reasoning
        if output.content:
            delta["content"] = output.content
        if output.calls:
            delta["tool_calls"] = output.wire_calls()
        fields = {"index": choice.index, "delta": delta, "finish_reason": finish}
        if piece is None:
            return event_of({**self._envelope, "choices": [fields]})
        delta |= piece.extras
        fields = {**piece.choice, **fields}
        fields.pop("message", None)
        chunk = {**piece.chunk, "choices": [fields]}
        return event_of(chunk if self._has_envelope(chunk) else chunk | self._envelope)


def _has_extras(piece: Piece) -> bool:
    """Whether the piece carries something besides text that a client could miss."""
    return (
        any(value is not None for key, value in piece.choice.items() if key not in _PLAIN_CHOICE)
        or any(value is not None for key, value in piece.chunk.items() if key not in _PLAIN_CHUNK)
        or bool(piece.extras)
    )
