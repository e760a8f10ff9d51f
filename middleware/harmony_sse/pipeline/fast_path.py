"""Most events differ from the one before only in their text and a few values. This keeps their template."""

from __future__ import annotations

from ..harmony.events import Answer, Event, Flowing, HeldArguments, Reasoning
from .choice import Choice
from .facts import Output
from .learning import template_of
from .parts import Sink, Source
from .templates import MAX_VALUES, Flow, Splice, Template

_MAX_PAUSE = 1000  # events


class FastPath:
    """Keeps the template for a stream's present envelope, and learns a new one when that changes."""

    __slots__ = ("_is_allowed", "_kind", "_pause", "_skip", "_template")

    def __init__(self, max_event_bytes: int) -> None:
        self._is_allowed = max_event_bytes >= MAX_VALUES  # a batch of text, however it is escaped, takes less
        self._template: Template | None = None
        self._skip = 0  # events to let by before learning again
        self._pause = 0
        self._kind: Flowing | None = None  # of the events that those two are about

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
        self._template = template_of(output, events, flow, sink)
        return self._template


def _plain_events(kind: Flowing, text: str) -> list[Event]:
    if kind is HeldArguments:
        return []
    return [Answer(text) if kind is Answer else Reasoning(text)]
