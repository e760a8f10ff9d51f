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

    @property
    def has_met_a_demand(self) -> bool:
        """Whether a filter has asked for something as it caught up, which only the general path can do."""
        return self._template is not None and self._template.has_met_a_demand

    def leave(self) -> None:
        """Call before the general path touches the choice."""
        if self._template:
            self._template.catch_up()

    def enter(self, output: Output, events: list[Event], source: Source, choice: Choice, sink: Sink) -> Splice | None:
        """The splice for the events after `output`, of which the general path has just made `events`."""
        if events and type(events[0]) is not self._kind:
            self._start_afresh(type(events[0]))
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
        flow = Flow(source, choice, choice.reader, field, kind, sink.style)
        template = self._template_for(output.raw, text, flow, sink)
        if template is None:
            return None
        template.follow(output.raw)
        return template.splice

    def _start_afresh(self, kind: type) -> None:
        """Reasoning that had no template says nothing about the answer."""
        self._kind = kind
        self._skip = 0
        self._pause = 0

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
    """A template has a slot for the text, and may have one more: for the text again, the ids or a number."""
    texts = _spans_of(text, raw)
    if not texts:
        return None
    if flow.choice.reader.tokens is not None:
        return _learn_with_ids(raw, texts, flow, sink)
    probes = dict.fromkeys(texts, dumps(_PROBE))
    number = NUMBER.search(raw)
    if number:
        probes[number.span(1)] = dumps(PROBE_NUMBER)
    if len(probes) > 2:
        return None
    render = _prove(_filled(raw, probes), flow, sink, [])
    if render is None:
        return None
    parts = _around(sorted(probes), raw)
    if number:
        return Numbered(parts, flow, render, is_text_first=texts[0] < number.span(1))
    return Twice(parts, flow, render) if len(texts) == 2 else Template(parts, flow, render)


def _learn_with_ids(raw: bytes, texts: list[Span], flow: Flow, sink: Sink) -> Template | None:
    ids = _IDS.search(raw)
    if ids is None or len(texts) > 1 or ids.span(1) < texts[0]:
        return None
    probes = {texts[0]: dumps(_PROBE), ids.span(1): dumps(_PROBE_IDS)}
    render = _prove(_filled(raw, probes), flow, sink, _PROBE_IDS)
    return WithIds(_around(sorted(probes), raw), flow, render) if render else None


def _filled(raw: bytes, probes: dict[Span, bytes]) -> bytes:
    for start, end in sorted(probes, reverse=True):
        raw = raw[:start] + probes[start, end] + raw[end:]
    return raw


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
