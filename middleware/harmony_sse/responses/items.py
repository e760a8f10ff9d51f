"""One output item of the upstream: forwarded while the turn agrees with it, and rewritten from there on."""

from __future__ import annotations

from functools import partial

from ..codec import Json, as_object, as_text
from ..errors import LimitExceeded
from ..harmony.engine_calls import CallPiece
from ..harmony.events import Answer, Event, Text, ToolCall
from ..harmony.reader import TurnReader
from ..lane import Render
from .writer import ResponseWriter, text_of

TEXT_DELTAS = ("response.output_text.delta", "response.reasoning_text.delta")
_FRAMING = ("_part.added", "_part.done", "_text.done")
_MAX_WAITING = 4096  # events; past it the item is rewritten, which needs none of them


class Item:
    """An item that holds no Harmony, such as a built-in tool's call. It is only renumbered."""

    def __init__(self, raw: bytes, event: Json, writer: ResponseWriter, reader: TurnReader) -> None:
        self._writer = writer
        self._reader = reader
        self._fields = as_object(event.get("item"))
        self._waiting: list[tuple[bytes, Json]] | None = [(raw, event)]  # None once the item is rewritten

    def event(self, raw: bytes, event: Json) -> bytes:
        self._wait(raw, event)
        return self._release()

    def done(self, raw: bytes, event: Json) -> bytes:
        self._reader.turn.accept_foreign_answer()
        return self.event(raw, event)

    def break_off(self) -> bytes:
        """Its `done` event never came."""
        self._reader.turn.accept_foreign_answer()
        return b""

    def _wait(self, raw: bytes, event: Json) -> None:
        if self._waiting is not None:
            self._waiting.append((raw, event))
            if len(self._waiting) > _MAX_WAITING:
                self._waiting = None

    def _release(self) -> bytes:
        if not self._waiting:
            return b""
        writer, waiting, self._waiting = self._writer, self._waiting, []
        out = [writer.close()] if waiting[0][1].get("type") == "response.output_item.added" else []
        for raw, event in waiting:
            out.append(writer.forward(raw, event))
            if event.get("type") in TEXT_DELTAS:
                writer.record(as_text(event.get("delta")))
        return b"".join(out)


class TextItem(Item):
    """A message, or reasoning."""

    def __init__(
        self, raw: bytes, event: Json, writer: ResponseWriter, reader: TurnReader, kind: Text, keep: bool
    ) -> None:
        super().__init__(raw, event, writer, reader)
        self.kind = kind
        self._read = ""  # text whose events wait
        self._made: list[Event] = []  # what the turn has made of it so far
        self._streamed = self._as_it_came = False
        if not keep:
            self._waiting = None

    def delta(self, raw: bytes, event: Json, text: str) -> tuple[bytes, list[Event]]:
        """What goes out, and the turn events that the text gave."""
        reader, kind = self._reader, self.kind
        self._streamed = True
        if kind is Answer:
            reader.read("", text)
        else:
            reader.read(text, "")
        events = reader.turn.take()
        if self._waiting == [] and events == [kind(text)]:
            self._writer.record(text)
            out = self._writer.forward(raw, event)
            self._as_it_came = out is raw
            return out, events
        self._wait(raw, event)
        self._read += text
        self._as_it_came = False
        return self._settle(events, reader.wavering), events

    def fast_path(self, kind: Text) -> Render | bool:
        if self._waiting is None:
            return partial(self._writer.text, kind)
        return self._as_it_came and self._writer.passed

    def event(self, raw: bytes, event: Json) -> bytes:
        kind = as_text(event.get("type"))
        if kind.startswith("response.refusal"):
            self._reader.turn.accept_foreign_answer()
        self._wait(raw, event)
        return b"" if self._read or (kind.endswith(_FRAMING) and "summary" not in kind) else self._release()

    def done(self, raw: bytes, event: Json) -> bytes:
        item, reader = as_object(event.get("item")), self._reader
        if not self._streamed and (text := text_of(item)):
            self._waiting = None
            reader.read(*(("", text) if self.kind is Answer else (text, "")))
        if any("refusal" in as_object(part) for part in item.get("content") or ()):
            reader.turn.accept_foreign_answer()
        out = self.break_off()
        if self._waiting is None or (self._streamed and text_of(item) != self._writer.sent_text):
            return out
        self._wait(raw, event)
        return out + self._release()

    def break_off(self) -> bytes:
        self._reader.flush()
        events = self._reader.turn.take()
        return self._settle(events, wavering=False) if events or self._read else b""

    def _settle(self, events: list[Event], wavering: bool) -> bytes:
        self._made += events
        if self._waiting is not None:
            made = [event.text for event in self._made if isinstance(event, self.kind)]
            if len(made) == len(self._made) and "".join(made) == self._read:
                self._read, self._made = "", []
                return self._release()
            if wavering and len(self._waiting) < 32:
                return b""
        events, self._read, self._made, self._waiting = self._made, "", [], None
        return self._writer.write(events)


class CallItem(Item):
    """A function call. None of it goes out before it is known to be whole."""

    def __init__(self, raw: bytes, event: Json, writer: ResponseWriter, reader: TurnReader, index: int) -> None:
        super().__init__(raw, event, writer, reader)
        self._index = index
        self._arguments = bytearray()

    def event(self, raw: bytes, event: Json) -> bytes:
        if event.get("type") == "response.function_call_arguments.delta":
            self._arguments += as_text(event.get("delta")).encode(errors="surrogatepass")
            if len(self._arguments) > (limit := self._reader.turn.settings.max_arguments_bytes):
                raise LimitExceeded("a tool call's arguments", f"max_arguments_bytes={limit}")
        self._wait(raw, event)
        return b""

    def done(self, raw: bytes, event: Json) -> bytes:
        item, streamed = as_object(event.get("item")), self._arguments.decode(errors="surrogatepass")
        announced, self._fields = self._fields.get("name"), {**self._fields, **item}
        events = self._feed(streamed or text_of(item))
        same = ToolCall(as_text(announced), streamed, as_text(item.get("call_id")), self._index)
        if self._waiting is None or events != [same] or (item.get("name"), text_of(item)) != (announced, streamed):
            return self._writer.write(events)
        self._wait(raw, event)
        return self._release()

    def break_off(self) -> bytes:
        return self._writer.write(self._feed(self._arguments.decode(errors="surrogatepass")))

    def _feed(self, arguments: str) -> list[Event]:
        id, name = (as_text(self._fields.get(key)) for key in ("call_id", "name"))
        self._writer.item_ids[id] = as_text(self._fields.get("id"))
        self._reader.read("", "", [CallPiece(self._index, id, name, arguments, whole=True)])
        return self._reader.turn.take()
