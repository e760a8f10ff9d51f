"""Most events differ from the one before only in their text and a few values. This keeps their template."""

from __future__ import annotations

from ..base.codec import loads
from ..harmony.events import Answer, Destination, Event, Reasoning
from ..harmony.turn import Phase
from .choice import Choice
from .facts import Output
from .generation import KeepAlive
from .protocols import FastFilter, FastSink, FastSource, Setup, Shortcut, Sink, Source
from .slots import Kind, Layout, Pattern, Slot
from .template import MAX_VALUES, Flow, Splice, Template

_MAX_PAUSE = 1000  # events
_MAX_FIXED_BYTES = 2048  # of an event, outside its slots


class FastPath:
    """Keeps the template for a stream's present events, and learns a new one when they change.

    A template is made of an event that the general path has just taken, so that path stays the definition.
    """

    def __init__(self, source: FastSource, sink: FastSink, keep_alive: KeepAlive) -> None:
        self._source = source
        self._sink = sink
        self._keep_alive = keep_alive
        self._template: Template | None = None
        self._skip = 0  # events to let by before learning again
        self._pause = 0
        self._kind: Destination | None = None  # of the events that those two are about

    @classmethod
    def if_possible(cls, setup: Setup, source: Source, sink: Sink, keep_alive: KeepAlive) -> FastPath | None:
        has_room = setup.settings.max_event_bytes >= MAX_VALUES  # a batch of text, however it is escaped, takes less
        if not has_room or setup.options.choices > 1:
            return None
        return cls(source, sink, keep_alive) if isinstance(source, FastSource) and isinstance(sink, FastSink) else None

    def leave(self) -> bytes:
        """Call before the general path touches the choice. Returns an event that it must take first."""
        template = self._template
        if template is None:
            return b""
        template.catch_up()
        return template.take_waiting()

    def enter(self, output: Output, events: list[Event], choice: Choice) -> Splice | None:
        """The splice for the events after `output`, of which the general path has just made `events`."""
        if not events and choice.turn.phase is not Phase.CALLING:  # only arguments give none
            return None
        kind = choice.reader.destination_of(output.delta)
        event = _plain_event(kind, output.delta.text)
        if kind is None or events != ([event] if event else []):
            return None
        if kind is not self._kind:  # reasoning that had no template says nothing about the answer
            self._kind = kind
            self._skip = 0
            self._pause = 0
        if self._skip:
            self._skip -= 1
            return None
        flow = Flow(self._source, choice, choice.reader, kind, self._sink.style)
        template = self._template_for(output, event, flow)
        if template is None:
            return None
        template.follow(output.raw)
        return template.splice

    def _template_for(self, output: Output, event: Reasoning | Answer | None, flow: Flow) -> Template | None:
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
            self._template = self._learn(output, event, flow) if _may_be_learnt(output, flow.choice) else None
        except ValueError:
            self._template = None
        return self._template

    def _learn(self, output: Output, event: Reasoning | Answer | None, flow: Flow) -> Template | None:
        """Raises ValueError where the bytes are no JSON."""
        finder = self._source.finder_for(output)
        shortcut = self._sink.shortcut(output, event) if finder else None
        if finder is None or shortcut is None:
            return None
        if shortcut == Shortcut():
            shortcut = Shortcut(render=lambda text: self._keep_alive.unless(b""))
        rewritten = shortcut.rewritten
        slots = finder.slots_in(output.raw, output.delta.text)
        copied = finder.slots_in(rewritten, output.delta.text)
        needs_ids = bool(output.delta.ids) and not self._source.numbers_tokens
        if not _are_enough(slots, output, needs_ids) or not _are_copies(copied, rewritten, slots, output.raw):
            return None
        pattern = Pattern.of(rewritten, copied, slots) if rewritten else None
        return Template(Layout(output.raw, slots), pattern, output.delta, flow, shortcut)


def _plain_event(kind: Destination | None, text: str) -> Reasoning | Answer | None:
    if kind is Answer:
        return Answer(text)
    return Reasoning(text) if kind is Reasoning else None


def _may_be_learnt(output: Output, choice: Choice) -> bool:
    is_tapped = choice.reader.tokens is not None
    has_fast_filters = all(isinstance(rule, FastFilter) for rule in choice.filters)
    return has_fast_filters and bool(output.delta.ids) == is_tapped and len(output.raw) <= MAX_VALUES


def _are_copies(copied: list[Slot], rewritten: bytes, slots: list[Slot], raw: bytes) -> bool:
    """Whether the general path has left those values as they were. It respells the logprobs of /v1/completions."""
    originals = {slot.key: raw[slot.start : slot.end] for slot in slots}
    others = (slot for slot in copied if slot.kind is not Kind.TEXT)
    return all(loads(rewritten[slot.start : slot.end]) == loads(originals.get(slot.key, b"")) for slot in others)


def _are_enough(slots: list[Slot], output: Output, needs_ids: bool) -> bool:
    """Whether all that the general path has read is in a slot, and each slot has one meaning."""
    keys = [slot.key for slot in slots if slot.kind is not Kind.TEXT]
    kinds = [slot.kind for slot in slots]
    fixed = len(output.raw) - sum(slot.end - slot.start for slot in slots)
    if len(set(keys)) < len(keys) or kinds.count(Kind.IDS) > 1 or fixed > _MAX_FIXED_BYTES:
        return False
    if needs_ids and Kind.IDS not in kinds:
        return False
    return Kind.TEXT in kinds if output.delta.text else needs_ids
