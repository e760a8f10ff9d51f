"""Most events of a stream differ from the one before only in their text. This learns a template for them.

A template has to be proved. The event is rebuilt with a probe in each slot, and the source and the sink
run that through their own reading and writing. So the general path stays the definition.
"""

from __future__ import annotations

import re

from ..base.codec import dumps, load_object
from ..base.sse import data_of
from ..harmony.events import Answer, Event, Reasoning, Text
from .choice import Choice
from .facts import Output
from .parts import Render, Sink, Source
from .templates import BATCH, NUMBER, UNREADABLE, Flow, Numbered, Splice, Template, Twice, WithIds, decode_text

PROBE_NUMBER = 1_000_000_007
_PROBE = "\x00probe\x01"
_PROBE_IDS = [1, 0, 7]

_MAX_ENVELOPE = 2048  # bytes
_MAX_EVENT = _MAX_ENVELOPE + 2 * 12 * BATCH  # escaped and sent twice, a character takes up to 24 bytes
_MAX_PAUSE = 1000  # events
_TEXT = re.compile(rb'"(?:content|reasoning|reasoning_content|text|delta)"\s*:\s*("(?:[^"\\]++|\\.)++")')
_IDS = re.compile(rb'token_ids"\s*:\s*(\[[\d,\s]+\])')

Span = tuple[int, int]


class FastPath:
    """Keeps the template for a stream's present envelope, and learns a new one when that changes."""

    __slots__ = ("_is_allowed", "_kind", "_pause", "_skip", "_template")

    def __init__(self, max_event_bytes: int) -> None:
        self._is_allowed = max_event_bytes >= _MAX_EVENT  # a template does not measure its events
        self._template: Template | None = None
        self._skip = 0  # events to let by before learning again
        self._pause = 0
        self._kind: type | None = None  # of the events that those two are about

    def leave(self) -> None:
        """Call before the general path touches the choice."""
        if self._template:
            self._template.catch_up()

    def enter(self, output: Output, events: list[Event], source: Source, choice: Choice, sink: Sink) -> Splice | None:
        """The splice for the events after `output`, of which the general path has just made `events`."""
        if events and type(events[0]) is not self._kind:
            self._kind = type(events[0])
            self._skip = 0
            self._pause = 0
        if self._skip:
            self._skip -= 1
            return None
        delta = output.delta
        field: Text = Answer if delta.content else Reasoning
        text = delta.content or delta.reasoning
        kind = choice.reader.flowing(field)
        if kind is None or events != [kind(text)]:
            return None
        may_hold_the_role = choice.reader.deltas < 2  # which the next events must not
        if may_hold_the_role or len(output.raw) > _MAX_ENVELOPE or not self._is_allowed:
            return None
        template = self._template_for(
            output.raw, text, Flow(source, choice, choice.reader, field, kind, sink.style), sink
        )
        if template is None:
            return None
        template.follow(output.raw)
        return template.splice

    def _template_for(self, raw: bytes, text: str, flow: Flow, sink: Sink) -> Template | None:
        known = self._template
        if known and known.flow == flow and known.fits(raw):
            return known
        if known and known.was_used:
            self._pause = 0
        else:
            # Where no two events are alike, as with logprobs, learning must not cost more than it saves.
            self._skip = self._pause
            self._pause = min(self._pause * 4 + 1, _MAX_PAUSE)
        self._template = _learn(raw, text, flow, sink)
        return self._template


def _learn(raw: bytes, text: str, flow: Flow, sink: Sink) -> Template | None:
    has_ids = flow.choice.reader.tokens is not None
    texts = _spans_of(text, raw)
    probes = dict.fromkeys(texts, dumps(_PROBE))
    other = (_IDS if has_ids else NUMBER).search(raw)
    if other:
        probes[other.span(1)] = dumps(_PROBE_IDS if has_ids else PROBE_NUMBER)
    spans = sorted(probes)
    if not texts or len(spans) > 2:
        return None
    has_other_last = other is not None and other.span(1) == spans[-1]
    if has_ids and not has_other_last:
        return None
    parts = _around(spans, raw)
    probe = b"".join(part + probes[span] for part, span in zip(parts, spans, strict=False)) + parts[-1]
    render = _prove(probe, flow, sink, _PROBE_IDS if has_ids else [])
    if render is None:
        return None
    if has_ids:
        return WithIds(parts, flow, render)
    if other:
        return Numbered(parts, flow, render, is_text_first=has_other_last)
    return Twice(parts, flow, render) if len(texts) == 2 else Template(parts, flow, render)


def _spans_of(text: str, raw: bytes) -> list[Span]:
    try:
        return [found.span(1) for found in _TEXT.finditer(raw) if decode_text(found[1]) == text]
    except UNREADABLE:
        return []


def _around(spans: list[Span], raw: bytes) -> list[bytes]:
    starts = [0, *(end for _, end in spans)]
    ends = [*(start for start, _ in spans), len(raw)]
    return [raw[start:end] for start, end in zip(starts, ends, strict=True)]


def _prove(raw: bytes, flow: Flow, sink: Sink, ids: list[int]) -> Render | None:
    """A template is right only where the general path would act on nothing but what its slots hold."""
    probe = flow.source.probe(raw, load_object(data_of(raw) or b"") or {})
    if probe is None:
        return None
    delta = probe.delta
    texts = ("", _PROBE) if flow.field is Answer else (_PROBE, "")
    if (delta.reasoning, delta.content) != texts or list(delta.ids) != ids:
        return None
    return sink.fast_path(probe, flow.kind(_PROBE))
