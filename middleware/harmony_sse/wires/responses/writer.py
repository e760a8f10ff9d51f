"""Writes a turn as Responses events, with gapless sequence numbers and indices.

Events come from two sides: made here from turn events, or forwarded from the upstream. Either way
the writer knows what has gone out, so the final response is the sum of the deltas.
"""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from typing import Any

from ...base.codec import Json, as_object, as_objects, as_text, dumps
from ...base.errors import Failure, LimitExceeded
from ...harmony.ending import Ending
from ...harmony.events import Answer, Event, MoreArguments, Reasoning, Text, ToolCall

TEXT_OF: dict[str, Text] = {"reasoning": Reasoning, "message": Answer}
TEXT_DELTAS = ("response.output_text.delta", "response.reasoning_text.delta")
_NO_DETAILS = {
    "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
    "output_tokens_details": {"reasoning_tokens": 0},
}
_ITEM_BYTES = 256  # what an item or part counts as, besides its text
_PART = {Reasoning: "reasoning_text", Answer: "output_text"}


def new_id(prefix: str) -> str:
    return f"{prefix}_{os.urandom(12).hex()}"


def blank_response(model: str) -> Json:
    return {
        "id": new_id("resp"), "object": "response", "created_at": int(time.time()), "model": model,
        "status": "in_progress", "output": [], "error": None, "incomplete_details": None,
        "parallel_tool_calls": True, "tool_choice": "auto", "tools": [],
    }  # fmt: skip


def text_of(item: Json) -> str:
    """All that the deltas of an item should add up to."""
    if item.get("type") == "function_call":
        return as_text(item.get("arguments"))
    return "".join(as_text(part.get("text")) for part in as_objects(item.get("content")))


class OutputItem:
    """An item as the client knows it."""

    __slots__ = ("annotations", "done", "fields", "index", "kind", "parts", "template")

    def __init__(self, fields: Json) -> None:
        self.fields = fields
        self.kind = TEXT_OF.get(as_text(fields.get("type")))
        self.index: int | None = None  # None until it has been announced
        self.done: Json | None = None
        self.parts = [bytearray()]
        self.annotations: list[Json] = []
        self.template = b""  # a delta event, less its text and number

    @property
    def texts(self) -> list[str]:
        return [part.decode(errors="surrogatepass") for part in self.parts]

    @property
    def place(self) -> Json:
        place = {"item_id": self.fields.get("id"), "output_index": self.index}
        return place | {"content_index": len(self.parts) - 1} if self.kind else place


class ResponseWriter:
    def __init__(self, model: str, limit: int, exclude_reasoning: bool) -> None:
        self.response: Json = {}  # as it was announced
        self.sequence = 0
        self._items: list[OutputItem] = []
        self._ids: set[str] = set()
        self._own: OutputItem | None = None  # the one that is being written here
        self._model = model
        self._room = self._limit = limit
        self._exclude_reasoning = exclude_reasoning

    @property
    def output(self) -> list[Json]:
        return [item.done for item in self._items if item.done is not None]

    def has_used(self, fields: Json) -> bool:
        return as_text(fields.get("id")) in self._ids

    def start(self, response: Json | None = None) -> bytes:
        if self.response:
            return b""
        self.response = response or blank_response(self._model)
        return b"".join(self._event(kind, response=self.response) for kind in ("created", "in_progress"))

    def forward(self, raw: bytes, event: Json, item: OutputItem | None = None) -> bytes:
        """An upstream event, renumbered if it has to be."""
        kind, out = event.get("type"), b""
        if item is None:
            pass
        elif kind in TEXT_DELTAS:
            self._record(item, as_text(event.get("delta")))
        elif kind == "response.output_item.added":
            out = self._close_own()
            self._announce(item)
        elif kind == "response.output_item.done":
            self._charge(max(len(raw) - sum(map(len, item.parts)), 0))
            item.done = as_object(event.get("item"))
        elif as_text(kind).endswith("_part.added") and event.get("content_index"):
            self._charge(_ITEM_BYTES)
            item.parts.append(bytearray())
        right = {"sequence_number": self.sequence} | ({"output_index": item.index} if item else {})
        self.sequence += 1
        # A number that the upstream leaves out cannot be wrong.
        return out + (raw if all(event.get(key, n) == n for key, n in right.items()) else _framed(event | right))

    def passed(self, item: OutputItem, text: str) -> None:
        """An upstream delta that goes out as it came."""
        self.check()
        self._record(item, text)
        self.sequence += 1

    def write(self, events: Sequence[Event], like: OutputItem | None = None) -> bytes:
        """`like` is the upstream's item that the events came of. It is continued, or lends its fields."""
        out: list[bytes] = []
        if like and like.index is not None and like.done is None and like is not self._own:
            out.append(self._close_own())
            self._own = like
        for event in events:
            if isinstance(event, ToolCall):
                call = {"type": "function_call", "call_id": event.id, "name": event.name, "arguments": ""}
                out += self._open(OutputItem((event.extra or {}) | call), "fc"), self._arguments(event.arguments)
            elif isinstance(event, MoreArguments):
                out.append(self._arguments(event.text))
            else:
                out.append(self.text(type(event), event.text, like))
        return b"".join(out)

    def text(self, kind: Text, text: str, like: OutputItem | None = None) -> bytes:
        item, out = self._own, b""
        if item is None or item.kind is not kind:
            if kind is Reasoning and self._exclude_reasoning:
                return b""
            item = like if like and like.index is None and like.kind is kind else OutputItem({})
            out = self._open_text(item, kind)
        if not item.template:
            name = f"response.{_PART[kind]}.delta"
            fields = dumps({"type": name, **item.place, **({"logprobs": []} if kind is Answer else {})})
            item.template = b"event: %b\ndata: %b" % (name.encode(), fields[:-1])
        self._record(item, text)
        self.sequence += 1
        return b'%b%b,"delta":%b,"sequence_number":%d}\n\n' % (out, item.template, dumps(text), self.sequence - 1)

    def spliced(self, kind: Text, text: str) -> bytes:
        self.check()
        return self.text(kind, text)

    def close(self, cut: bool = False) -> bytes:
        """Close every item that is still open."""
        self._own = None
        return b"".join(self._close(item, cut) for item in self._items if item.done is None)

    def final(self, ending: Ending, usage: Json | None, base: Json | None = None) -> Json:
        """The finished response. Close the open items first."""
        own = {**blank_response(self._model), **self.response}
        response = {**own, **(base or {}), "id": own["id"], "output": self.output}
        response |= {"status": status_of(ending), "error": None, "incomplete_details": None}
        response.pop("output_text", None)
        if usage:
            # Older engines leave out details that OpenAI's types require.
            response["usage"] = usage | {key: zero | as_object(usage.get(key)) for key, zero in _NO_DETAILS.items()}
        if ending.failure:
            response["error"] = {"code": "server_error", "message": ending.failure.message}
        elif response["status"] == "incomplete":
            filtered = ending.reason == "content_filter"
            response["incomplete_details"] = {"reason": "content_filter" if filtered else "max_output_tokens"}
        return response

    def finish(self, ending: Ending, usage: Json | None, base: Json | None = None) -> bytes:
        out = self.start() + self.close(cut=status_of(ending) != "completed")
        return out + self._event(status_of(ending), response=self.final(ending, usage, base))

    def abort(self, failure: Failure) -> bytes:
        return self.finish(Ending(failure=failure), None)

    def _announce(self, item: OutputItem) -> None:
        self._charge(_ITEM_BYTES)
        item.index = len(self._items)
        self._items.append(item)
        if id := as_text(item.fields.get("id")):
            self._ids.add(id)

    def _open(self, item: OutputItem, prefix: str) -> bytes:
        out = self.start() + self._close_own()
        own_id = item.fields.get("id") and not self.has_used(item.fields)
        item.fields = {**item.fields, "id": item.fields["id"] if own_id else new_id(prefix), "status": "in_progress"}
        self._announce(item)
        self._own = item
        return out + self._event("output_item.added", output_index=item.index, item=item.fields)

    def _open_text(self, item: OutputItem, kind: Text) -> bytes:
        blank: Json = (
            {"type": "message", "role": "assistant"} if kind is Answer else {"type": "reasoning", "summary": []}
        )
        item.kind, item.fields = kind, {**blank, **item.fields, "content": []}
        out = self._open(item, "msg" if kind is Answer else "rs")
        return out + self._event("content_part.added", **item.place, part=_part(kind, "", []))

    def _arguments(self, text: str) -> bytes:
        if not self._own or self._own.kind:
            return b""
        self._record(self._own, text)
        return self._event("function_call_arguments.delta", **self._own.place, delta=text)

    def _close_own(self) -> bytes:
        item, self._own = self._own, None
        return self._close(item, cut=False) if item and item.done is None else b""

    def _close(self, item: OutputItem, cut: bool) -> bytes:
        texts, out = item.texts, b""
        done = item.done = {**item.fields, "status": "incomplete" if cut else "completed"}
        if item.kind:
            done["content"] = [_part(item.kind, text, item.annotations) for text in texts]
            extra: Json = {"logprobs": []} if item.kind is Answer else {}
            out += self._event(f"{_PART[item.kind]}.done", **item.place, text=texts[-1], **extra)
            out += self._event("content_part.done", **item.place, part=done["content"][-1])
        elif done.get("type") == "function_call":  # only whole calls are ever announced
            done |= {"arguments": texts[0], "status": "completed"}
            out += self._event("function_call_arguments.done", **item.place, arguments=texts[0], name=done.get("name"))
        return out + self._event("output_item.done", output_index=item.index, item=done)

    def _record(self, item: OutputItem, text: str) -> None:
        data = text.encode(errors="surrogatepass")
        self._charge(len(data))
        item.parts[-1] += data

    def _event(self, kind: str, **fields: Any) -> bytes:
        self.sequence += 1
        return _framed({"type": f"response.{kind}", "sequence_number": self.sequence - 1, **fields})

    def _charge(self, size: int) -> None:
        """The last event repeats the whole output, so all of it is kept."""
        self._room -= size

    def check(self) -> None:
        """Call between upstream events, so that the limit never leaves an item half written."""
        if self._room < 0:
            raise LimitExceeded("the response", f"max_body_bytes={self._limit}")


def status_of(ending: Ending) -> str:
    if ending.failure:
        return "failed"
    return "completed" if ending.reason in ("stop", "tool_calls", "function_call") else "incomplete"


def _part(kind: Text, text: str, annotations: list[Json]) -> Json:
    return {"type": _PART[kind], "text": text} | (
        {"annotations": annotations, "logprobs": []} if kind is Answer else {}
    )


def _framed(event: Json) -> bytes:
    name = as_text(event.get("type")).encode(errors="replace").split()
    return b"event: %b\ndata: %b\n\n" % (name[0] if name else b"message", dumps(event))
