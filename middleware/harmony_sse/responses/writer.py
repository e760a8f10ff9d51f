"""Writes a turn as Responses events, with gapless sequence numbers and indices.

Events come from two sides: made here from turn events, or forwarded from the upstream. Either way
the writer knows what has gone out, so the final response is the sum of the deltas.
"""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from typing import Any

from ..codec import Json, as_object, as_objects, as_text, dumps
from ..errors import Failure, LimitExceeded
from ..harmony.ending import Ending
from ..harmony.events import Answer, Event, MoreArguments, Reasoning, Text, ToolCall
from ..harmony.tools import is_complete

TEXT_OF: dict[str, Text] = {"reasoning": Reasoning, "message": Answer}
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


class _Item:
    __slots__ = ("fields", "kind", "parts", "template")

    def __init__(self, fields: Json) -> None:
        self.fields = fields
        self.kind = TEXT_OF.get(as_text(fields.get("type")))
        self.parts = [bytearray()]
        self.template = b""  # a delta event, less its text and number

    @property
    def texts(self) -> list[str]:
        return [part.decode(errors="surrogatepass") for part in self.parts]


class ResponseWriter:
    def __init__(self, model: str, limit: int, exclude_reasoning: bool) -> None:
        self.response: Json = {}  # as it was announced
        self.output: list[Json] = []  # the items that are done
        self.sequence = 0
        self.item_ids: dict[str, str] = {}  # by call id, where the upstream had named the item
        self._model = model
        self._room = self._limit = limit
        self._exclude_reasoning = exclude_reasoning
        self._item: _Item | None = None

    @property
    def sent_text(self) -> str:
        return "".join(self._item.texts) if self._item else ""

    def start(self, response: Json | None = None) -> bytes:
        if self.response:
            return b""
        self.response = response or blank_response(self._model)
        return b"".join(self._event(kind, response=self.response) for kind in ("created", "in_progress"))

    def forward(self, raw: bytes, event: Json) -> bytes:
        """An upstream event, renumbered if it has to be."""
        kind, index = as_text(event.get("type")), len(self.output)
        if kind == "response.output_item.added":
            self._item = _Item(as_object(event.get("item")))
        elif kind == "response.output_item.done":
            self._item = None
            self._charge(len(raw) - len(text_of(as_object(event.get("item")))))
            self.output.append(as_object(event.get("item")))
        elif kind.endswith("_part.added") and self._item and event.get("content_index"):
            self._item.parts.append(bytearray())
        self.sequence += 1
        if event.get("sequence_number") == self.sequence - 1 and event.get("output_index", index) == index:
            return raw
        event = {**event, "sequence_number": self.sequence - 1}
        if "output_index" in event:
            event["output_index"] = index
        return _framed(event)

    def record(self, text: str) -> None:
        """Text of the open item that has gone out."""
        if self._item:
            data = text.encode(errors="surrogatepass")
            self._item.parts[-1] += data
            self._charge(len(data))

    def passed(self, text: str) -> None:
        """An upstream delta that goes out as it came."""
        self.record(text)
        self.sequence += 1

    def write(self, events: Sequence[Event]) -> bytes:
        out: list[bytes] = []
        for event in events:
            if isinstance(event, ToolCall):
                id = self.item_ids.pop(event.id, None) or new_id("fc")
                call = {"id": id, "type": "function_call", "call_id": event.id, "name": event.name, "arguments": ""}
                out += self._open(call), self._arguments(event.arguments)
            elif isinstance(event, MoreArguments):
                out.append(self._arguments(event.text))
            else:
                out.append(self.text(type(event), event.text))
        return b"".join(out)

    def text(self, kind: Text, text: str) -> bytes:
        item, out = self._item, b""
        if item is None or item.kind is not kind:
            if kind is Reasoning and self._exclude_reasoning:
                return b""
            out, item = self._open_text(kind), self._item
            assert item
        if not item.template:
            name = f"response.{_PART[kind]}.delta"
            fields = dumps({"type": name, **self._place(item), **({"logprobs": []} if kind is Answer else {})})
            item.template = b"event: %b\ndata: %b" % (name.encode(), fields[:-1])
        self.record(text)
        self.sequence += 1
        return b'%b%b,"delta":%b,"sequence_number":%d}\n\n' % (out, item.template, dumps(text), self.sequence - 1)

    def close(self, cut: bool = False) -> bytes:
        item = self._item
        if item is None:
            return b""
        texts, out = item.texts, b""
        done = {**item.fields, "status": "incomplete" if cut else "completed"}
        if item.kind:
            done["content"] = [_part(item.kind, text) for text in texts]
            extra: Json = {"logprobs": []} if item.kind is Answer else {}
            out += self._event(f"{_PART[item.kind]}.done", **self._place(item), text=texts[-1], **extra)
            out += self._event("content_part.done", **self._place(item), part=done["content"][-1])
        elif done.get("type") == "function_call":
            done["arguments"] = texts[0]
            if not cut or is_complete(texts[0]):
                done["status"] = "completed"
                out += self._event(
                    "function_call_arguments.done", **self._place(item), arguments=texts[0], name=done.get("name")
                )
        out += self._event("output_item.done", output_index=len(self.output), item=done)
        self._item = None
        self.output.append(done)
        return out

    def final(self, ending: Ending, usage: Json | None, base: Json | None = None) -> Json:
        """The finished response. Close the open item first."""
        response = {**self.response, **(base or {}), "id": self.response.get("id"), "output": self.output}
        response |= {"status": status_of(ending), "error": None, "incomplete_details": None}
        response.pop("output_text", None)
        if usage:
            response["usage"] = usage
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
        self._item = None
        return self.finish(Ending(failure=failure), None)

    def _open_text(self, kind: Text) -> bytes:
        if kind is Answer:
            out = self._open({"id": new_id("msg"), "type": "message", "role": "assistant", "content": []})
        else:
            out = self._open({"id": new_id("rs"), "type": "reasoning", "summary": [], "content": []})
        assert self._item
        return out + self._event("content_part.added", **self._place(self._item), part=_part(kind, ""))

    def _open(self, fields: Json) -> bytes:
        self._charge(256)
        out = self.start() + self.close()
        self._item = _Item({**fields, "status": "in_progress"})
        return out + self._event("output_item.added", output_index=len(self.output), item=self._item.fields)

    def _arguments(self, text: str) -> bytes:
        if not self._item or self._item.kind:
            return b""
        self.record(text)
        return self._event("function_call_arguments.delta", **self._place(self._item), delta=text)

    def _place(self, item: _Item) -> Json:
        place = {"item_id": item.fields.get("id"), "output_index": len(self.output)}
        return place | {"content_index": len(item.parts) - 1} if item.kind else place

    def _event(self, kind: str, **fields: Any) -> bytes:
        self.sequence += 1
        return _framed({"type": f"response.{kind}", "sequence_number": self.sequence - 1, **fields})

    def _charge(self, size: int) -> None:
        """The last event repeats the whole output, so all of it is kept."""
        self._room -= size
        if self._room < 0:
            self._room = self._limit  # room for the ending that reports this
            raise LimitExceeded("the response", f"max_body_bytes={self._limit}")


def status_of(ending: Ending) -> str:
    if ending.failure:
        return "failed"
    return "completed" if ending.reason in ("stop", "tool_calls", "function_call") else "incomplete"


def _part(kind: Text, text: str) -> Json:
    return {"type": _PART[kind], "text": text} | ({"annotations": [], "logprobs": []} if kind is Answer else {})


def _framed(event: Json) -> bytes:
    name = as_text(event.get("type")).encode(errors="replace").split()
    return b"event: %b\ndata: %b\n\n" % (name[0] if name else b"message", dumps(event))
