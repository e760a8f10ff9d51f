"""Writes one unstreamed chat completion. A healthy one keeps its bytes."""

from __future__ import annotations

from collections.abc import Callable

from ...base.codec import Json, as_object, dumps, omit
from ...base.errors import LimitExceeded
from ...engines import Engine
from ...harmony.events import Event
from ...harmony.read.ending import Ending
from ...repairs import Repair
from ...stream.facts import ChoiceEnd, NextGeneration, Origin
from ...stream.protocols import Setup, Sink
from ...stream.usage import Counts
from ..openai_fields import CHAT_USAGE
from .chunk import Chunk, EmptyChunk
from .history import REASONING_KEYS
from .ids import place_of_ids
from .writing import Envelope, ReasoningField, Unsent, naming_stop_string

_ID_BYTES = 8
_EVENT_BYTES = 100  # about what one takes in memory, besides its text


class _Choice:
    def __init__(self, index: int, field: ReasoningField) -> None:
        self.last: Chunk | None = None
        self._index = index
        self._field = field
        self._events: list[Event] = []
        self._chunks = 0
        self._logprobs: list[Json] = []
        self._token_ids: list[int] = []
        self._refusal = ""
        self._others: Json = {}  # the fields of a stream's deltas that are not routed, such as `annotations`
        self._reason = "stop"
        self._match: Json = {}

    @property
    def lacks_a_key(self) -> bool:
        """Whether the message would be fit to go out, but for its role or its `content`."""
        last = self.last
        if last is None or not last.is_intact:
            return False
        return "content" not in last.message or not last.message.get("role")

    @property
    def is_unchanged(self) -> bool:
        last = self.last
        needs_other_keys = self.lacks_a_key or bool(self._match)
        if last is None or not last.is_intact or needs_other_keys:
            return False
        return (self._chunks, last.finish) == (1, self._reason) and Unsent(self._events).is_all_of(last.delta)

    def add(self, events: list[Event], chunk: Chunk) -> None:
        has_another_field = chunk.reasoning_key and not self._field.accepts(chunk.reasoning_key)
        if has_another_field or not chunk.is_whole:
            chunk.must_be_rewritten()
        self.last = chunk
        self._events += events
        self._chunks += 1
        self._refusal += chunk.refusal
        if not chunk.is_whole:
            self._gather(chunk.unrouted)
        self._logprobs += chunk.logprobs
        if isinstance(ids := chunk.fields.get("token_ids"), list):
            self._token_ids += ids

    def end(self, events: list[Event], ending: Ending, engine: Engine) -> None:
        self._events += events
        self._reason = ending.reason
        self._match = naming_stop_string(self.last.fields if self.last else {}, ending.stop_string, engine)

    def render(self) -> Json:
        fields = dict(self.last.fields) if self.last else {}
        fields.pop("delta", None)
        if self._logprobs:
            fields["logprobs"] = {**as_object(fields.get("logprobs")), "content": self._logprobs}
        if self._token_ids:
            fields["token_ids"] = self._token_ids
        return fields | self._match | {"index": self._index, "message": self._message(), "finish_reason": self._reason}

    def _gather(self, fields: Json) -> None:
        for key, value in fields.items():
            known = self._others.get(key)
            if isinstance(known, list) and isinstance(value, list):
                known += value
            else:
                self._others[key] = value

    def _message(self) -> Json:
        unsent = Unsent(self._events)
        message = self._without_reasoning(dict(self.last.message) if self.last else {}, unsent)
        if self.last and not self.last.is_whole:
            message |= self._others
        message["role"] = "assistant"
        message["content"] = unsent.content or ("" if message.get("content") == "" else None)
        if self._refusal:
            message["refusal"] = self._refusal
        if unsent.reasoning:
            message |= self._field.holding(unsent.reasoning)
        if unsent.calls:
            message["tool_calls"] = [omit(call, "index") for call in unsent.as_tool_calls()]
        elif self.last and self.last.delta.calls:
            del message["tool_calls"]
        return message

    def _without_reasoning(self, message: Json, unsent: Unsent) -> Json:
        """A key that the engine left null still shows which field it uses."""
        present = [key for key in REASONING_KEYS if key in message]
        if len(present) == 1:
            self._field.accepts(present[0])
        for key in present:
            if message[key] is not None or unsent.reasoning:
                del message[key]
        return message


class MessageSink(Sink):
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._envelope = Envelope("chat.completion", setup.options.model)
        self._field = ReasoningField(setup)
        self._room = setup.settings.max_body_bytes
        self._top: Json = {}  # the fields beside the choices
        self._ids: list[int] = []  # that stand there, as Dynamo's do
        self._choices: dict[int, _Choice] = {}

    def feed(self, events: list[Event], origin: Origin, is_undecided: Callable[[], bool]) -> bytes:
        match origin:
            case Chunk():
                self._add(events, origin)
            case EmptyChunk() if self._envelope.fields:
                self._gather(origin.payload)
            case NextGeneration():
                self._choice(0).end(events, Ending(), self._setup.model.engine)
            case ChoiceEnd():
                self._choice(origin.choice).end(events, origin.ending, self._setup.model.engine)
        return b""

    def finish(self, ending: Ending, usage: Counts | None) -> bytes:
        if ending.failure:
            return dumps(ending.failure.body())
        choices = list(self._choices.values())
        if any(choice.lacks_a_key for choice in choices):
            self._setup.repairs.add(Repair.RESPONSE_SHAPE)
        if choices[0].last and all(choice.is_unchanged for choice in choices):
            return choices[0].last.raw
        self._learn_envelope({})
        body = {**self._top, **self._envelope.fields, "choices": [choice.render() for choice in choices]}
        if self._ids:
            holder, key = place_of_ids(body, {})
            holder[key] = self._ids
        if usage and not usage.lacks_the_prompt:
            body["usage"] = CHAT_USAGE.write(usage)
        return dumps(body)

    def _add(self, events: list[Event], chunk: Chunk) -> None:
        if not self._envelope.fields:
            self._top = dict(chunk.payload)
            self._learn_envelope(chunk.payload)
        if not chunk.is_whole:
            self._gather(chunk.payload)
        if "delta" in chunk.fields:
            self._charge(_kept_size(chunk))
        self._choice(chunk.choice).add(events, chunk)

    def _learn_envelope(self, payload: Json) -> None:
        self._envelope.learn(payload)
        self.id = self._envelope.id

    def _choice(self, index: int) -> _Choice:
        if index not in self._choices:
            self._choices[index] = _Choice(index, self._field)
        return self._choices[index]

    def _gather(self, payload: Json) -> None:
        """A stream may have a field in any chunk that one body would have had."""
        holder, key = place_of_ids(payload, {})
        if isinstance(ids := holder.get(key), list):
            self._charge(_ID_BYTES * len(ids))
            self._ids += ids
        for name, value in payload.items():
            if value is not None and self._top.get(name) is None:
                self._charge(len(dumps([name, value])))
                self._top[name] = value

    def _charge(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise LimitExceeded("the response", f"max_body_bytes={self._setup.settings.max_body_bytes}")


def _kept_size(chunk: Chunk) -> int:
    """Of a stream's chunk only the output is kept, and not the envelope."""
    if chunk.fields.get("logprobs") or chunk.fields.get("token_ids") or chunk.unrouted:
        return len(chunk.raw)
    delta = chunk.delta
    arguments = sum(len(call.arguments) for call in delta.calls)
    return _EVENT_BYTES + len(delta.reasoning) + len(delta.content) + arguments
