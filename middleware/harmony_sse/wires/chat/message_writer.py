"""Writes a turn as one unstreamed chat completion. A healthy one keeps its bytes."""

from __future__ import annotations

from dataclasses import dataclass, field

from ...base.codec import Json, as_object, as_objects, dumps
from ...base.errors import Failure, LimitExceeded
from ...harmony.ending import Ending
from ...harmony.events import Answer, Event, Reasoning
from ...harmony.reader import TurnReader
from ...pipeline.fast_path import Render
from ...repairs import Repair
from ...request.options import Asked
from .pieces import REASONING_KEYS, Piece
from .sink import Output, ReasoningField, envelope_of


@dataclass(slots=True)
class _Choice:
    events: list[Event] = field(default_factory=list)
    last: Piece | None = None
    pieces: int = 0
    logprobs: list[Json] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    reason: str = "stop"


class MessageWriter:
    def __init__(self, asked: Asked, field: ReasoningField, limit: int, repairs: set[Repair]) -> None:
        self._asked = asked
        self._field = field
        self._room = self._limit = limit
        self._repairs = repairs
        self._first: Json = {}
        self._envelope: Json = {}
        self._choices: dict[int, _Choice] = {}

    @property
    def id(self) -> str:
        return str(self._envelope.get("id", ""))

    def write(self, piece: Piece, events: list[Event], reader: TurnReader | None) -> bytes:
        if not self._envelope:
            self._first = piece.chunk
            self._envelope = envelope_of(piece.chunk, "chat.completion", self._asked.model)
        if "delta" in piece.choice:  # an upstream that streams when it was not asked to
            self._room -= len(piece.raw)
            if self._room < 0:
                raise LimitExceeded("the response", f"max_body_bytes={self._limit}")
        if piece.key and not self._field.accepts(piece.key):
            piece.intact = False
        choice = self._choices.setdefault(piece.index, _Choice())
        choice.events += events
        choice.last, choice.pieces = piece, choice.pieces + 1
        choice.logprobs += as_objects(as_object(piece.choice.get("logprobs")).get("content"))
        if isinstance(ids := piece.choice.get("token_ids"), list):
            choice.token_ids += ids
        return b""

    def aside(self, raw: bytes, chunk: Json | None, intact: bool) -> bytes:
        return b""

    def pause(self, events: list[Event]) -> bytes:
        return self.end_choice(0, events, Ending())

    def end_choice(self, index: int, events: list[Event], ending: Ending) -> bytes:
        choice = self._choices.setdefault(index, _Choice())
        choice.events += events
        choice.reason = ending.reason
        return b""

    def finish(self, ending: Ending, usage: Json | None, done: bytes | None) -> bytes:
        if ending.failure:
            return self.abort(ending.failure)
        outputs = {index: self._output(choice) for index, choice in self._choices.items()}
        unchanged = [self._unchanged(self._choices[index], output) for index, output in outputs.items()]
        if all(unchanged) and unchanged[0]:
            return unchanged[0].raw
        envelope = self._envelope or envelope_of({}, "chat.completion", self._asked.model)
        choices = [self._render(index, self._choices[index], output) for index, output in outputs.items()]
        return dumps({**self._first, **envelope, "choices": choices} | ({"usage": usage} if usage else {}))

    def abort(self, failure: Failure) -> bytes:
        return dumps(failure.body())

    def fast_path(self, probe: Piece, event: Reasoning | Answer) -> Render | bool:
        return False

    def _output(self, choice: _Choice) -> Output:
        output = Output()
        output.add(choice.events, self._asked.exclude_reasoning)
        return output

    def _unchanged(self, choice: _Choice, output: Output) -> Piece | None:
        last = choice.last
        if last and last.intact and not ("content" in last.delta and last.delta.get("role")):
            self._repairs.add(Repair.RESPONSE_SHAPE)
            return None
        same = last and last.intact and choice.pieces == 1 and last.finish == choice.reason and output.is_all_of(last)
        return last if same else None

    def _render(self, index: int, choice: _Choice, output: Output) -> Json:
        fields = dict(choice.last.choice) if choice.last else {}
        message = dict(choice.last.delta) if choice.last else {}
        # A key that the engine left null still shows which field it uses.
        present = [key for key in REASONING_KEYS if key in message]
        if len(present) == 1:
            self._field.accepts(present[0])
        for key in present:
            if message[key] is not None or output.reasoning:
                del message[key]
        message |= {"role": "assistant", "content": output.content or ("" if message.get("content") == "" else None)}
        if output.reasoning:
            message |= dict.fromkeys(self._field.keys, output.reasoning)
        if output.calls:
            message["tool_calls"] = [{k: v for k, v in call.items() if k != "index"} for call in output.wire_calls()]
        elif choice.last and choice.last.calls:
            del message["tool_calls"]
        if choice.logprobs:
            fields["logprobs"] = {**as_object(fields.get("logprobs")), "content": choice.logprobs}
        if choice.token_ids:
            fields["token_ids"] = choice.token_ids
        fields.pop("delta", None)
        return fields | {"index": index, "message": message, "finish_reason": choice.reason}
