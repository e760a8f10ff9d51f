"""The upstream's items on their way out: each is forwarded while the turn agrees with it, and then rewritten."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial

from ...base.codec import Json, as_object, as_objects, as_text
from ...harmony.events import Answer, Event, Reasoning, ToolCall
from .items import ADDED, ItemEvent, OutputItem, Stage, UpstreamItem, text_of
from .writer import ResponseWriter

Action = Callable[[], bytes]

_MAX_WAITING = 4096  # events; past it the item that holds them up is rewritten, which needs none of its own
_FRAMING = ("_part.added", "_part.done", "_text.done", "reasoning.done")
_MAX_UNDECIDED = 32  # events


class Slot:
    """One place in the order."""

    def __init__(self, hurry: Callable[[], None] | None = None) -> None:
        """`hurry` has the slot decided at once."""
        self._hurry = hurry
        self._action: Action | None = None

    @property
    def is_decided(self) -> bool:
        return self._action is not None

    def decide(self, action: Action = bytes) -> None:
        self._action = action
        self._hurry = None

    def hurry(self) -> None:
        if self._hurry:
            self._hurry()

    def run(self) -> bytes:
        return self._action() if self._action else b""


class Outbox:
    """Keeps the upstream's order, although some events wait and items may overlap."""

    def __init__(self) -> None:
        self._slots: deque[Slot] = deque()

    @property
    def is_empty(self) -> bool:
        return not self._slots

    def reserve(self, hurry: Callable[[], None]) -> Slot:
        self._slots.append(Slot(hurry))
        return self._slots[-1]

    def then(self, action: Action) -> None:
        self._slots.append(Slot())
        self._slots[-1].decide(action)

    def drain(self) -> bytes:
        slots = self._slots
        out = []
        while slots:
            if len(slots) > _MAX_WAITING:
                slots[0].hurry()
            if not slots[0].is_decided:
                break
            out.append(slots.popleft().run())
        return b"".join(out)


class RelayedItem:
    """An item that holds no Harmony, such as a built-in tool's call. It is only renumbered."""

    def __init__(self, item: UpstreamItem, outbox: Outbox, writer: ResponseWriter) -> None:
        self.out = OutputItem(item.fields)
        self.is_rewritten = False
        self._outbox = outbox
        self._writer = writer
        self._waiting: list[tuple[Slot, bytes, Json]] = []

    def feed(self, event: ItemEvent, events: list[Event], is_undecided: bool) -> None:
        """`events` are what the turn has made of it."""
        if event.stage is Stage.ADDED:
            made_up = {"type": ADDED, "item": self.out.fields, "output_index": None}
            self._wait(event.raw, event.payload if event.item.is_announced else made_up)
            return
        if event.stage is not Stage.BROKEN_OFF:
            self._wait(event.raw, event.payload)
        self._approve()

    def _begin(self, event: ItemEvent) -> None:
        """For an item that can be rewritten."""
        can_be_forwarded = event.item.is_announced and not self._writer.has_used(self.out.fields)
        if event.is_hidden or not can_be_forwarded:
            self._rewrite()
        self._wait(event.raw, event.payload)

    def _wait(self, raw: bytes, payload: Json) -> None:
        if not self.is_rewritten:
            self._waiting.append((self._outbox.reserve(self._rewrite), raw, payload))

    def _approve(self) -> None:
        for slot, raw, payload in self._waiting:
            slot.decide(partial(self._writer.forward, raw, payload, self.out))
        self._waiting = []

    def _rewrite(self) -> None:
        for slot, _, _ in self._waiting:
            slot.decide()
        self._waiting = []
        self.is_rewritten = True


class RelayedText(RelayedItem):
    """A message, or reasoning."""

    def __init__(self, item: UpstreamItem, outbox: Outbox, writer: ResponseWriter) -> None:
        super().__init__(item, outbox, writer)
        self._kind = item.kind
        self._read = ""  # text whose events wait
        self._made: list[Event] = []  # what the turn has made of it so far

    def feed(self, event: ItemEvent, events: list[Event], is_undecided: bool) -> None:
        match event.stage:
            case Stage.ADDED:
                self._begin(event)
            case Stage.TEXT:
                self._text(event, events, is_undecided)
            case Stage.UNSTREAMED_TEXT:
                self._rewrite()
                self._text(event, events, is_undecided)
            case Stage.OTHER:
                self._other(event)
            case Stage.DONE:
                self._end_text(events)
                self._done(event)
            case Stage.OVERTAKEN | Stage.BROKEN_OFF:
                self._end_text(events)
                self._approve()

    def _text(self, event: ItemEvent, events: list[Event], is_undecided: bool) -> None:
        self._wait(event.raw, event.payload)
        self._read += event.delta.content or event.delta.reasoning
        self._settle(events, is_undecided)

    def _other(self, event: ItemEvent) -> None:
        """The events that frame the text wait for it, as the item may yet turn out to be of another kind."""
        kind = as_text(event.payload.get("type"))
        frames_the_text = kind.endswith(_FRAMING) and "summary" not in kind
        self._wait(event.raw, event.payload)
        if not self._read and not frames_the_text:
            self._approve()

    def _end_text(self, events: list[Event]) -> None:
        if events or self._read:
            self._settle(events, is_undecided=False)

    def _done(self, event: ItemEvent) -> None:
        item = as_object(event.payload.get("item"))
        parts = as_objects(item.get("content"))
        if len(parts) == 1:
            self.out.annotate(as_objects(parts[0].get("annotations")))
        self._wait(event.raw, event.payload)
        # Whether it agrees with the deltas is known only once they have all gone out.
        for slot, raw, payload in self._waiting:
            slot.decide(partial(self._forward_if_true, text_of(item), raw, payload))
        self._waiting = []

    def _forward_if_true(self, text: str, raw: bytes, payload: Json) -> bytes:
        if text == "".join(self.out.texts):
            return self._writer.forward(raw, payload, self.out)
        return self._writer.write([], self.out)

    def _settle(self, events: list[Event], is_undecided: bool) -> None:
        self._made += events
        if not self.is_rewritten and self._is_made_as_read():
            self._read = ""
            self._made = []
            self._approve()
        elif self.is_rewritten or not is_undecided or len(self._waiting) > _MAX_UNDECIDED:
            self._rewrite()

    def _is_made_as_read(self) -> bool:
        texts = [made for made in self._made if isinstance(made, Reasoning | Answer) and type(made) is self._kind]
        return len(texts) == len(self._made) and "".join(made.text for made in texts) == self._read

    def _rewrite(self) -> None:
        super()._rewrite()
        self._outbox.then(partial(self._writer.write, self._made, self.out))
        self._read = ""
        self._made = []


class RelayedCall(RelayedItem):
    """A function call. None of it goes out before it is known to be whole."""

    def feed(self, event: ItemEvent, events: list[Event], is_undecided: bool) -> None:
        if event.stage is Stage.ADDED:
            self._begin(event)
        elif event.stage is Stage.OTHER:
            self._wait(event.raw, event.payload)
        elif event.stage is Stage.DONE and self._is_as_it_came(event, events):
            self._wait(event.raw, event.payload)
            self._approve()
        else:
            self._rewrite()
            self._outbox.then(partial(self._writer.write, events))

    def _is_as_it_came(self, done: ItemEvent, events: list[Event]) -> bool:
        call = events[0] if len(events) == 1 else None
        if self.is_rewritten or not isinstance(call, ToolCall):
            return False
        if not self._writer.shapes.is_right(call):
            return False
        item = as_object(done.payload.get("item"))
        said = {(as_text(fields.get("name")), as_text(fields.get("call_id"))) for fields in (item, self.out.fields)}
        return said == {(call.name, call.id)} and call.arguments == done.item.arguments == text_of(item)


def relayed(item: UpstreamItem, outbox: Outbox, writer: ResponseWriter) -> RelayedItem:
    if item.kind:
        return RelayedText(item, outbox, writer)
    return RelayedCall(item, outbox, writer) if item.is_call else RelayedItem(item, outbox, writer)
