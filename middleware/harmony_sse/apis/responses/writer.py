"""Writes a turn as Responses events, with gapless sequence numbers and indices.

Events come from two sides: made here from turn events, or forwarded from the upstream. Either way
the writer knows what has gone out, so the final response is the sum of the deltas.
"""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from typing import Any

from ...base.codec import Json, as_object, as_text, dumps
from ...base.errors import LimitExceeded
from ...harmony.events import Answer, Event, MoreArguments, Text, ToolCall
from ...harmony.read.ending import Ending
from ...stream.protocols import Setup
from .items import ADDED, DELTA_OF, DONE, PART_OF, TEXT_DELTAS, TEXT_OF_CALL, OutputItem
from .tools import Shapes

_NO_DETAILS = {
    "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
    "output_tokens_details": {"reasoning_tokens": 0},
}
_ITEM_BYTES = 256  # what an item or part counts as, besides its text


def blank_response(model: str) -> Json:
    return {
        "id": _new_id("resp"), "object": "response", "created_at": int(time.time()), "model": model,
        "status": "in_progress", "output": [], "error": None, "incomplete_details": None,
        "parallel_tool_calls": True, "tool_choice": "auto", "tools": [],
    }  # fmt: skip


def status_of(ending: Ending) -> str:
    if ending.failure:
        return "failed"
    return "incomplete" if ending.is_cut_short else "completed"


class ResponseWriter:
    def __init__(self, setup: Setup, shapes: Shapes, *, names_phases: bool = False) -> None:
        self.shapes = shapes
        self._names_phases = names_phases
        self._model = setup.options.model
        self._limit = setup.settings.max_body_bytes
        self._room = self._limit  # the last event repeats the whole output, so all of it is kept
        self._response: Json = {}  # as it was announced
        self._sequence = 0
        self._items: list[OutputItem] = []
        self._ids: set[str] = set()
        self._own: OutputItem | None = None  # the item that is being written here
        self._delta_front = b""  # a delta event of that item, up to its text

    @property
    def id(self) -> str:
        return as_text(self._response.get("id"))

    @property
    def has_started(self) -> bool:
        return bool(self._response)

    @property
    def output(self) -> list[Json]:
        return [item.done for item in self._items if item.done is not None]

    def has_used(self, fields: Json) -> bool:
        return as_text(fields.get("id")) in self._ids

    def check(self) -> None:
        """Call between upstream events, so that the limit never leaves an item half written."""
        if self._room < 0:
            raise LimitExceeded("the response", f"max_body_bytes={self._limit}")

    def start(self, response: Json | None = None) -> bytes:
        if self._response:
            return b""
        self._response = response or blank_response(self._model)
        return b"".join(self._event(kind, response=self._response) for kind in ("created", "in_progress"))

    def adopt(self, response: Json) -> None:
        """The upstream's own events announce it."""
        self._response = self._response or response

    def rename(self, id: str) -> None:
        self._response = {**self._response, "id": id}

    def forward(self, raw: bytes, event: Json, item: OutputItem | None = None) -> bytes:
        """An upstream event, renumbered if it has to be."""
        out = self._note(event, len(raw), item) if item else b""
        numbers = {"sequence_number": self._sequence} | ({"output_index": item.index} if item else {})
        self._sequence += 1
        # A number that the upstream leaves out cannot be wrong.
        is_right = all(event.get(key, number) == number for key, number in numbers.items())
        return out + (raw if is_right else _framed(event | numbers))

    def passed(self, item: OutputItem, text: str) -> None:
        """The fast path sends an upstream delta as it came."""
        self.check()
        self._room -= item.add_text(text)
        self._sequence += 1

    def spliced(self, kind: Text, text: str) -> bytes:
        """The fast path needs a delta."""
        self.check()
        return self._text(kind, text, None)

    def write(self, events: Sequence[Event], like: OutputItem | None = None) -> bytes:
        """`like` is the upstream's item that the events came of. It is continued, or lends its fields."""
        out = []
        if like and like.is_open and like is not self._own:
            out.append(self._close_own())
            self._own = like
        for event in events:
            if isinstance(event, ToolCall):
                out.append(self._call(event))
            elif isinstance(event, MoreArguments):
                out.append(self._arguments(event.text))
            else:
                out.append(self._text(type(event), event.text, like))
        return b"".join(out)

    def close(self, *, cut: bool = False) -> bytes:
        """Close every item that is still open."""
        self._leave_own()
        phase = "" if cut else "final_answer"
        return b"".join(self._close(item, cut=cut, phase=phase) for item in self._items if item.done is None)

    def finish(self, ending: Ending, usage: Json | None, base: Json) -> bytes:
        out = self.start() + self.close(cut=status_of(ending) != "completed")
        return out + self._event(status_of(ending), response=self._final(ending, usage, base))

    def body(self, ending: Ending, usage: Json | None, base: Json) -> bytes:
        """For a client that does not stream."""
        return dumps(ending.failure.body() if ending.failure else self._final(ending, usage, base))

    def _final(self, ending: Ending, usage: Json | None, base: Json) -> Json:
        """The finished response. Close the open items first."""
        own = {**blank_response(self._model), **self._response}
        response = {**own, **base, "id": own["id"], "output": self.output}
        response |= {"status": status_of(ending), "error": None, "incomplete_details": None}
        response.pop("output_text", None)
        if usage:
            # Older engines leave out details that OpenAI's types require.
            response["usage"] = usage | {key: zero | as_object(usage.get(key)) for key, zero in _NO_DETAILS.items()}
        if ending.failure:
            response["error"] = {"code": "server_error", "message": ending.failure.message}
        elif response["status"] == "incomplete":
            reason = "content_filter" if ending.reason == "content_filter" else "max_output_tokens"
            response["incomplete_details"] = {"reason": reason}
        return response

    def _note(self, event: Json, size: int, item: OutputItem) -> bytes:
        """Keep up with what a forwarded event tells the client. Returns what has to go out before it."""
        kind = as_text(event.get("type"))
        if kind in TEXT_DELTAS:
            self._room -= item.add_text(as_text(event.get("delta")))
        elif kind == ADDED:
            out = self._close_own()
            self._announce(item)
            return out
        elif kind == DONE:
            self._room -= max(size - item.size, 0)
            item.finish(as_object(event.get("item")))
        elif kind.endswith("_part.added") and event.get("content_index"):
            self._room -= _ITEM_BYTES
            item.add_part()
        return b""

    def _text(self, kind: Text, text: str, like: OutputItem | None) -> bytes:
        item = self._own
        out = b""
        if item is None or item.kind is not kind:
            is_like = like is not None and like.index is None and like.kind is kind
            item = like if like and is_like else OutputItem({})
            out = self._open_text(item, kind)
        front = self._delta_front or self._learn_delta_front(item, kind)
        self._room -= item.add_text(text)
        self._sequence += 1
        return b'%b%b,"delta":%b,"sequence_number":%d}\n\n' % (out, front, dumps(text), self._sequence - 1)

    def _learn_delta_front(self, item: OutputItem, kind: Text) -> bytes:
        name = DELTA_OF[kind]
        fields = dumps({"type": name, **item.place, **_no_logprobs(kind)})
        self._delta_front = b"event: %b\ndata: %b" % (name.encode(), fields.removesuffix(b"}"))
        return self._delta_front

    def _call(self, call: ToolCall) -> bytes:
        fields = self.shapes.item_for(call)
        text = TEXT_OF_CALL[fields["type"]]
        out = self._close_own(phase="commentary") + self._open(OutputItem({}), fields | {text.key: ""}, text.id_prefix)
        return out + self._arguments(fields[text.key])

    def _arguments(self, text: str) -> bytes:
        item = self._own
        if item is None or item.kind:
            return b""
        self._room -= item.add_text(text)
        return self._event(f"{TEXT_OF_CALL[item.fields['type']].event}.delta", **item.place, delta=text)

    def _announce(self, item: OutputItem) -> None:
        self._room -= _ITEM_BYTES
        item.announce(len(self._items))
        self._items.append(item)
        if id := as_text(item.fields.get("id")):
            self._ids.add(id)

    def _open(self, item: OutputItem, fields: Json, prefix: str) -> bytes:
        out = self.start() + self._close_own()
        has_own_id = bool(fields.get("id")) and not self.has_used(fields)
        item.rewrite_as({**fields, "id": fields["id"] if has_own_id else _new_id(prefix), "status": "in_progress"})
        self._announce(item)
        self._own = item
        return out + self._event("output_item.added", output_index=item.index, item=item.fields)

    def _open_text(self, item: OutputItem, kind: Text) -> bytes:
        if kind is Answer:
            out = self._open(item, {"type": "message", "role": "assistant", **item.fields, "content": []}, "msg")
        else:
            out = self._open(item, {"type": "reasoning", "summary": [], **item.fields, "content": []}, "rs")
        return out + self._event("content_part.added", **item.place, part=_part(kind, "", []))

    def _leave_own(self) -> OutputItem | None:
        item = self._own
        self._own = None
        self._delta_front = b""
        return item

    def _close_own(self, phase: str = "") -> bytes:
        item = self._leave_own()
        return self._close(item, cut=False, phase=phase) if item and item.done is None else b""

    def _close(self, item: OutputItem, *, cut: bool, phase: str) -> bytes:
        """A message's phase shows only in what follows it, and it has none where that says nothing."""
        texts = item.texts
        done = {**item.fields, "status": "incomplete" if cut else "completed"}
        if self._names_phases and item.kind is Answer and phase:
            done["phase"] = phase
        out = b""
        if item.kind:
            done["content"] = [_part(item.kind, text, item.annotations) for text in texts]
            out += self._event(f"{PART_OF[item.kind]}.done", **item.place, text=texts[-1], **_no_logprobs(item.kind))
            out += self._event("content_part.done", **item.place, part=done["content"][-1])
        elif text := TEXT_OF_CALL.get(as_text(done.get("type"))):  # only whole calls are ever announced
            done |= {text.key: texts[0], "status": "completed"}
            out += self._event(f"{text.event}.done", **item.place, **{text.key: texts[0]}, name=done.get("name"))
        item.finish(done)
        return out + self._event("output_item.done", output_index=item.index, item=done)

    def _event(self, kind: str, **fields: Any) -> bytes:
        self._sequence += 1
        return _framed({"type": f"response.{kind}", "sequence_number": self._sequence - 1, **fields})


def _new_id(prefix: str) -> str:
    return f"{prefix}_{os.urandom(12).hex()}"


def _no_logprobs(kind: Text) -> Json:
    return {"logprobs": []} if kind is Answer else {}


def _part(kind: Text, text: str, annotations: list[Json]) -> Json:
    part = {"type": PART_OF[kind], "text": text}
    return {**part, "annotations": annotations, "logprobs": []} if kind is Answer else part


def _framed(event: Json) -> bytes:
    words = as_text(event.get("type")).encode(errors="replace").split()
    return b"event: %b\ndata: %b\n\n" % (words[0] if words else b"message", dumps(event))
