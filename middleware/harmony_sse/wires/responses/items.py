"""The upstream's output items: each is forwarded while the turn agrees with it, and rewritten from there on."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial

from ...base.codec import Json, as_object, as_objects, as_text
from ...base.errors import LimitExceeded
from ...harmony.delta import CallDelta, Delta
from ...harmony.events import Answer, Event, Text, ToolCall
from ...harmony.reader import TurnReader
from ...harmony.tools import is_complete
from ...pipeline.fast_path import Render
from .writer import OutputItem, ResponseWriter, text_of

_FRAMING = ("_part.added", "_part.done", "_text.done")
_GROUNDWORK = ("web_search_call", "file_search_call", "code_interpreter_call", "mcp_list_tools")
_MAX_WAITING = 4096  # events; past it the item that holds them up is rewritten, which needs none of its own
_MAX_WAVERING = 32

_Action = Callable[[], bytes]


class _Slot:
    __slots__ = ("action", "owner")

    def __init__(self, owner: Item | None, action: _Action | None = None) -> None:
        self.owner = owner
        self.action = action  # None while it is undecided


class Outbox:
    """Keeps the upstream's order, although some events wait and items may overlap."""

    def __init__(self, writer: ResponseWriter) -> None:
        self.writer = writer
        self.slots: deque[_Slot] = deque()

    def then(self, action: _Action) -> None:
        self.slots.append(_Slot(None, action))

    def write(self, events: list[Event], like: OutputItem | None = None) -> None:
        if events or like:
            self.then(partial(self.writer.write, events, like))

    def drain(self) -> bytes:
        slots, out = self.slots, []
        while slots:
            if slots[0].action is None and slots[0].owner and len(slots) > _MAX_WAITING:
                slots[0].owner.rewrite()
            if (action := slots[0].action) is None:
                break
            slots.popleft()
            out.append(action())
        return b"".join(out)


class Item:
    """An item that holds no Harmony, such as a built-in tool's call. It is only renumbered."""

    def __init__(self, fields: Json, outbox: Outbox, reader: TurnReader) -> None:
        self.out = OutputItem(fields)
        self.rewritten = False
        self._outbox = outbox
        self._reader = reader
        self._waiting: list[tuple[_Slot, bytes, Json]] = []

    def event(self, raw: bytes, event: Json) -> None:
        self.wait(raw, event)
        self._approve()

    def done(self, raw: bytes, event: Json) -> None:
        self.move_on()
        self.event(raw, event)

    def move_on(self) -> None:
        """Another item begins. This one's `done` event may still come."""
        self._reader.turn.note_other_output(is_answer=self.out.fields.get("type") not in _GROUNDWORK)

    def break_off(self) -> None:
        """Its `done` event never came."""
        self.move_on()
        self._approve()

    def wait(self, raw: bytes, event: Json) -> None:
        if not self.rewritten:
            self._waiting.append((slot := _Slot(self), raw, event))
            self._outbox.slots.append(slot)

    def rewrite(self) -> None:
        for slot, _, _ in self._waiting:
            slot.action = lambda: b""
        self._waiting, self.rewritten = [], True

    def _approve(self) -> None:
        for slot, raw, event in self._waiting:
            slot.action = partial(self._outbox.writer.forward, raw, event, self.out)
        self._waiting = []


class TextItem(Item):
    """A message, or reasoning."""

    def __init__(self, fields: Json, outbox: Outbox, reader: TurnReader, kind: Text) -> None:
        super().__init__(fields, outbox, reader)
        self.kind = kind
        self._read = ""  # text whose events wait
        self._made: list[Event] = []  # what the turn has made of it so far
        self._streamed = False

    def delta(self, raw: bytes, event: Json, text: str) -> list[Event]:
        """Returns the turn events that the text gave."""
        self._reader.read(Delta(content=text) if self.kind is Answer else Delta(reasoning=text))
        events = self._reader.turn.take()
        self.wait(raw, event)
        self._read += text
        self._streamed |= bool(text)
        self._settle(events, self._reader.is_undecided)
        return events

    def fast_path(self, kind: Text, as_it_came: bool) -> Render | bool:
        writer = self._outbox.writer
        if self._outbox.slots or not (self.rewritten or as_it_came):
            return False
        return partial(writer.spliced, kind) if self.rewritten else partial(writer.passed, self.out)

    def event(self, raw: bytes, event: Json) -> None:
        kind = as_text(event.get("type"))
        if kind.startswith("response.refusal"):
            self._reader.turn.note_other_output()
        self.wait(raw, event)
        if not self._read and not (kind.endswith(_FRAMING) and "summary" not in kind):
            self._approve()

    def done(self, raw: bytes, event: Json) -> None:
        item = as_object(event.get("item"))
        text, parts = text_of(item), as_objects(item.get("content"))
        if unstreamed := self._beyond_the_deltas(text):
            self.rewrite()
            self.delta(b"", {}, unstreamed)
        if any("refusal" in part for part in parts):
            self._reader.turn.note_other_output()
        self._flush()
        if len(parts) == 1:
            self.out.annotations = as_objects(parts[0].get("annotations"))
        self.wait(raw, event)
        waiting, self._waiting = self._waiting, []
        # Whether it agrees with the deltas is known only once they have all gone out.
        for slot, raw, event in waiting:
            slot.action = partial(self._forward_if_true, text, raw, event)

    def move_on(self) -> None:
        self._flush()
        self._approve()

    def rewrite(self) -> None:
        super().rewrite()
        self._outbox.write(self._made, self.out)
        self._read, self._made = "", []

    def _beyond_the_deltas(self, text: str) -> str:
        if not self._streamed:
            return text
        known = not self.rewritten and not any(slot.owner is self and slot.action for slot in self._outbox.slots)
        sent = "".join(self.out.texts) + self._read
        return text[len(sent) :] if known and text.startswith(sent) else ""

    def _forward_if_true(self, text: str, raw: bytes, event: Json) -> bytes:
        writer, true = self._outbox.writer, text == "".join(self.out.texts)
        return writer.forward(raw, event, self.out) if true else writer.write([], self.out)

    def _flush(self) -> None:
        self._reader.flush()
        if (events := self._reader.turn.take()) or self._read:
            self._settle(events, wavering=False)

    def _settle(self, events: list[Event], wavering: bool) -> None:
        self._made += events
        made = [event.text for event in self._made if isinstance(event, self.kind)]
        if not self.rewritten and len(made) == len(self._made) and "".join(made) == self._read:
            self._read, self._made = "", []
            self._approve()
        elif self.rewritten or not wavering or len(self._waiting) > _MAX_WAVERING:
            self.rewrite()


class CallItem(Item):
    """A function call. None of it goes out before it is known to be whole."""

    def __init__(self, fields: Json, outbox: Outbox, reader: TurnReader, index: int) -> None:
        super().__init__(fields, outbox, reader)
        self._index = index
        self._arguments = bytearray()

    def event(self, raw: bytes, event: Json) -> None:
        if event.get("type") == "response.function_call_arguments.delta":
            self._arguments += as_text(event.get("delta")).encode(errors="surrogatepass")
            if len(self._arguments) > (limit := self._reader.turn.settings.max_arguments_bytes):
                raise LimitExceeded("a tool call's arguments", f"max_arguments_bytes={limit}")
        self.wait(raw, event)

    def done(self, raw: bytes, event: Json) -> None:
        item, streamed = as_object(event.get("item")), self._arguments.decode(errors="surrogatepass")
        events = self._feed(
            {**self.out.fields, **item}, streamed if is_complete(streamed) else text_of(item) or streamed
        )
        said = {(as_text(fields.get("name")), as_text(fields.get("call_id"))) for fields in (item, self.out.fields)}
        calls = [event for event in events if isinstance(event, ToolCall)]
        same = len(events) == len(calls) == 1 and said == {(calls[0].name, calls[0].id)}
        if same and not self.rewritten and calls[0].arguments == streamed == text_of(item):
            super().event(raw, event)
        else:
            self.rewrite()
            self._outbox.write(events)

    def move_on(self) -> None:
        return

    def break_off(self) -> None:
        self.rewrite()
        self._outbox.write(self._feed(self.out.fields, self._arguments.decode(errors="surrogatepass")))

    def _feed(self, fields: Json, arguments: str) -> list[Event]:
        id, name = as_text(fields.get("call_id")), as_text(fields.get("name"))
        self._reader.read(Delta(calls=[CallDelta(self._index, id, name, arguments, fields, whole=True)]))
        return self._reader.turn.take()
