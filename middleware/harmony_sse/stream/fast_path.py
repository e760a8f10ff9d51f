"""Most events differ from the one before only in their text and a few values. This keeps their template."""

from __future__ import annotations

from ..base.codec import loads
from ..harmony.events import Answer, Destination, Event, HeldArguments, Reasoning
from .choice import Choice
from .facts import Output
from .protocols import Sink, Source
from .slots import Kind, Layout, Pattern, Shape, Slot, SlotFinder
from .template import MAX_VALUES, Flow, Splice, Template

_MAX_PAUSE = 1000  # events
_MAX_ENVELOPE = 2048  # bytes


class FastPath:
    """Keeps the template for a stream's present envelope, and learns a new one when that changes."""

    __slots__ = ("_is_allowed", "_kind", "_pause", "_skip", "_template")

    def __init__(self, max_event_bytes: int) -> None:
        self._is_allowed = max_event_bytes >= MAX_VALUES  # a batch of text, however it is escaped, takes less
        self._template: Template | None = None
        self._skip = 0  # events to let by before learning again
        self._pause = 0
        self._kind: Destination | None = None  # of the events that those two are about

    def leave(self) -> bytes:
        """Call before the general path touches the choice. Returns an event that it must take first."""
        template = self._template
        if template is None:
            return b""
        template.catch_up()
        return template.take_waiting()

    def enter(self, output: Output, events: list[Event], source: Source, choice: Choice, sink: Sink) -> Splice | None:
        """The splice for the events after `output`, of which the general path has just made `events`."""
        if not self._is_allowed:
            return None
        kind = choice.reader.destination_of(output.delta)
        if kind is None or events != _plain_events(kind, output.delta.text):
            return None
        if kind is not self._kind:
            self._start_afresh(kind)
        if self._skip:
            self._skip -= 1
            return None
        flow = Flow(source, choice, choice.reader, kind, sink.style)
        template = self._template_for(output, events, flow, sink)
        if template is None:
            return None
        template.follow(output.raw)
        return template.splice

    def _start_afresh(self, kind: Destination) -> None:
        """Reasoning that had no template says nothing about the answer."""
        self._kind = kind
        self._skip = 0
        self._pause = 0

    def _template_for(self, output: Output, events: list[Event], flow: Flow, sink: Sink) -> Template | None:
        known = self._template
        if known and known.flow == flow and known.layout.fits(output.raw):
            return known
        if known and known.was_used:
            self._pause = 0
        else:
            # Where no two events are alike, learning must not cost more than it saves.
            self._skip = self._pause
            self._pause = min(self._pause * 4 + 1, _MAX_PAUSE)
        self._template = template_of(output, events, flow, sink)
        return self._template


def _plain_events(kind: Destination, text: str) -> list[Event]:
    if kind is HeldArguments:
        return []
    return [Answer(text) if kind is Answer else Reasoning(text)]


def template_of(output: Output, events: list[Event], flow: Flow, sink: Sink) -> Template | None:
    is_tapped = flow.choice.reader.tokens is not None
    if bool(output.delta.ids) != is_tapped or len(output.raw) > MAX_VALUES:
        return None
    finder = flow.source.finder_for(output)
    shortcut = sink.fast_path(output, events) if finder else None
    if finder is None or shortcut is None:
        return None
    try:
        shape = _find_shape(output, shortcut.rewritten, finder, needs_ids=is_tapped and not flow.source.numbers_tokens)
    except ValueError:
        return None
    return Template(shape, output.delta, flow, shortcut) if shape else None


def _find_shape(output: Output, rewritten: bytes, finder: SlotFinder, *, needs_ids: bool) -> Shape | None:
    text = output.delta.text
    slots = finder.slots_in(output.raw, text)
    if not _are_enough(slots, output, needs_ids):
        return None
    copied = finder.slots_in(rewritten, text)
    if not _are_copies(copied, rewritten, slots, output.raw):
        return None
    return Shape(Layout(output.raw, slots), Pattern.of(rewritten, copied, slots) if rewritten else None)


def _are_copies(copied: list[Slot], rewritten: bytes, slots: list[Slot], raw: bytes) -> bool:
    """Whether the general path has left those values as they were. It respells the logprobs of /v1/completions."""
    originals = {slot.key: raw[slot.start : slot.end] for slot in slots}
    others = (slot for slot in copied if slot.kind is not Kind.TEXT)
    return all(loads(rewritten[slot.start : slot.end]) == loads(originals.get(slot.key, b"")) for slot in others)


def _are_enough(slots: list[Slot], output: Output, needs_ids: bool) -> bool:
    """Whether all that the general path has read is in a slot, and each slot has one meaning."""
    keys = [slot.key for slot in slots if slot.kind is not Kind.TEXT]
    kinds = [slot.kind for slot in slots]
    envelope = len(output.raw) - sum(slot.end - slot.start for slot in slots)
    if len(set(keys)) < len(keys) or kinds.count(Kind.IDS) > 1 or envelope > _MAX_ENVELOPE:
        return False
    if needs_ids and Kind.IDS not in kinds:
        return False
    return Kind.TEXT in kinds if output.delta.text else needs_ids
