"""Most events of a stream differ from the one before only in their text and a few values. This learns their template.

It learns from what the general path has just made of a real event, so that path stays the definition.
"""

from __future__ import annotations

from ..base.codec import loads
from ..harmony.events import Answer, Event, Flowing, HeldArguments, Reasoning
from .choice import Choice
from .facts import Output, Skipped
from .header_template import HeaderTemplate
from .parts import Sink, Source
from .slots import Kind, Layout, Pattern, Slot
from .templates import MAX_VALUES, Flow, Splice, Template

_MAX_ENVELOPE = 2048  # bytes
_MAX_PAUSE = 1000  # events


class FastPath:
    """Keeps the template for a stream's present envelope, and learns a new one when that changes."""

    __slots__ = ("_header", "_is_allowed", "_kind", "_pause", "_skip", "_template")

    def __init__(self, max_event_bytes: int) -> None:
        self._is_allowed = max_event_bytes >= MAX_VALUES  # a batch of text, however it is escaped, takes less
        self._template: Template | None = None
        self._header: HeaderTemplate | None = None
        self._skip = 0  # events to let by before learning again
        self._pause = 0
        self._kind: Flowing | None = None  # of the events that those two are about

    def take_header(self) -> Skipped | None:
        """Call before the general path touches the choice. It has to take these tokens of a header first."""
        header = self._header
        self._header = None
        return header.gathered() if header else None

    def leave(self) -> bytes:
        """Call next. Returns an event that the general path has to take first, if any."""
        template = self._template
        if template is None:
            return b""
        template.catch_up()
        return template.take_waiting()

    def enter(self, output: Output, events: list[Event], source: Source, choice: Choice, sink: Sink) -> Splice | None:
        """The splice for the events after `output`, of which the general path has just made `events`."""
        if not self._is_allowed:
            return None
        if not events and (marker := choice.reader.marker_before_header(output.delta)):
            self._header = _learn_header(output, marker, source, choice, sink)
            return self._header.splice if self._header else None
        kind = choice.reader.flowing(output.delta)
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

    def _start_afresh(self, kind: Flowing) -> None:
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
        try:
            self._template = _learn(output, events, flow, sink)
        except ValueError:
            self._template = None
        return self._template


def _plain_events(kind: Flowing, text: str) -> list[Event]:
    if kind is HeldArguments:
        return []
    return [Answer(text) if kind is Answer else Reasoning(text)]


def _learn(output: Output, events: list[Event], flow: Flow, sink: Sink) -> Template | None:
    finder = flow.source.finder_for(output) if len(output.raw) <= MAX_VALUES else None
    shortcut = sink.fast_path(output, events) if finder else None
    if finder is None or shortcut is None:
        return None
    text = output.delta.text
    slots = finder.slots_in(output.raw, text)
    if not _are_enough(slots, output, flow):
        return None
    layout = Layout(output.raw, slots)
    rewritten = shortcut.rewritten
    copied = finder.slots_in(rewritten, text)
    if not _are_copies(copied, rewritten, slots, output.raw):
        return None
    pattern = Pattern.of(rewritten, copied, layout) if rewritten else None
    return Template(layout, output.delta, flow, shortcut, pattern)


def _learn_header(output: Output, marker: str, source: Source, choice: Choice, sink: Sink) -> HeaderTemplate | None:
    finder = source.finder_for(output) if len(output.raw) <= _MAX_ENVELOPE else None
    shortcut = sink.fast_path(output, []) if finder else None
    if finder is None or shortcut is None or shortcut.render is None:
        return None
    try:
        slots = finder.slots_in(output.raw, output.delta.text)
    except ValueError:
        return None
    tokens = choice.reader.tokens
    if [slot.kind for slot in slots] != [Kind.IDS if tokens else Kind.TEXT]:
        return None
    vocabulary = tokens.vocabulary if tokens else None
    return HeaderTemplate(Layout(output.raw, slots), output, marker, vocabulary, shortcut.render)


def _are_copies(copied: list[Slot], rewritten: bytes, slots: list[Slot], raw: bytes) -> bool:
    """Whether the general path has left those values as they were. It respells the logprobs of /v1/completions."""
    originals = {slot.key: raw[slot.start : slot.end] for slot in slots}
    others = (slot for slot in copied if slot.kind is not Kind.TEXT)
    return all(loads(rewritten[slot.start : slot.end]) == loads(originals.get(slot.key, b"")) for slot in others)


def _are_enough(slots: list[Slot], output: Output, flow: Flow) -> bool:
    """Whether all that the general path has read is in a slot, and each slot has one meaning."""
    keys = [slot.key for slot in slots if slot.kind is not Kind.TEXT]
    kinds = [slot.kind for slot in slots]
    envelope = len(output.raw) - sum(slot.end - slot.start for slot in slots)
    if len(set(keys)) < len(keys) or kinds.count(Kind.IDS) > 1 or envelope > _MAX_ENVELOPE:
        return False
    is_tapped = flow.choice.reader.tokens is not None
    needs_ids = is_tapped and not flow.source.numbers_tokens
    if bool(output.delta.ids) != is_tapped or (needs_ids and Kind.IDS not in kinds):
        return False
    return Kind.TEXT in kinds if output.delta.text else needs_ids
