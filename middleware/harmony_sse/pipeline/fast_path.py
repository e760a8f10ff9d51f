"""The fast path. All of it is here.

Most events of a stream differ from the one before only in their text. Once the general path has
passed an event's text straight through, a lane compares the next events' bytes around the text
with that event's, and writes them without parsing the rest. The reader is given the text later, in
batches, so its state is always what the general path would have left.

A lane has to be proved. The event is rebuilt with a probe in place of its text, and the wire
format runs that through the general path's own reading and writing.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

import msgspec

from ..base.codec import dumps
from ..harmony.delta import Delta
from ..harmony.events import Answer, Event, Text
from ..harmony.reader import TurnReader

# The client's bytes for one event, or None where the general path has to take it.
Splice = Callable[[bytes], bytes | None]
# The client's bytes for one event's text, or None for the event as it came.
Render = Callable[[str], bytes | None]
# From a probe, its text's field and where that text goes: a Render, True for "as it came", or False for no lane.
Prove = Callable[[bytes, Text, Text], Render | bool]

PROBE, PROBE_IDS, PROBE_NUMBER = "\x00probe\x01", [1, 0, 7], 1_000_000_007

_BATCH = 512  # characters; a longer text takes the general path
_MAX_ENVELOPE = 2048  # bytes
_MAX_EVENT = _MAX_ENVELOPE + 2 * 12 * _BATCH  # escaped and twinned, a character takes up to 24 bytes
_TEXT = re.compile(rb'"(?:content|reasoning|reasoning_content|text|delta)"\s*:\s*("(?:[^"\\]++|\\.)++")')
_IDS = re.compile(rb'token_ids"\s*:\s*(\[[\d,\s]+\])')
_NUMBER = re.compile(rb'"sequence_number"\s*:\s*(\d{1,15})')
_decode_text = msgspec.json.Decoder(str).decode
_decode_ids = msgspec.json.Decoder(list[int]).decode
_UNREADABLE = (msgspec.DecodeError, ValueError)


class _Lane:
    """For events made of a head, the text, perhaps a middle and a second slot, and a tail."""

    __slots__ = (
        "_bytes_of", "_count", "_head", "_ids", "_middle", "_parts", "_render", "_size", "_tail", "_text", "field",
        "hit", "kind", "number", "reader",
    )  # fmt: skip

    def __init__(self, parts: list[bytes], reader: TurnReader, field: Text, kind: Text, render: Render | None) -> None:
        self.reader, self.field, self.kind, self._render = reader, field, kind, render
        self._parts = parts
        self._head, self._middle, self._tail = parts[0], parts[1], parts[-1]
        self._size = len(self._head) + len(self._tail)
        self._text, self._count, self.hit = "", 0, False
        self._ids: list[int] = []
        self.number = 0  # the sequence number that the next event must have, if events have one
        if reader.tokens:
            self._bytes_of = reader.tokens.vocabulary.bytes_of

    def fits(self, raw: bytes) -> bool:
        return raw.startswith(self._parts[0]) and raw.endswith(self._parts[-1])

    def single(self, raw: bytes) -> bytes | None:
        slot = raw.removeprefix(self._head).removesuffix(self._tail)
        if len(raw) - len(slot) != self._size:
            return None
        try:
            text = _decode_text(slot)
        except _UNREADABLE:
            return None
        if not text or ("<" in text and ("<|" in text or text[-1] == "<")):
            return None
        batch = self._text + text
        if len(batch) > _BATCH:
            return self.single(raw) if self.catch_up() else None
        self._text = batch
        self._count += 1
        render = self._render
        return raw if render is None else render(text) or raw

    def twin(self, raw: bytes) -> bytes | None:
        """The same text in `reasoning` and in `reasoning_content`."""
        front, _, back = raw.partition(self._middle)
        if front.removeprefix(self._head) + self._tail != back:
            return None
        out = self.single(shorter := front + self._tail)
        return raw if out is shorter else out

    def tapped(self, raw: bytes) -> bytes | None:
        """Text, then token ids. Where the two agree, the ids are whole characters and hold no marker."""
        slots = raw.removeprefix(self._head).removesuffix(self._tail)
        first, _, second = slots.rpartition(self._middle)
        if len(raw) - len(slots) != self._size or not self._render:
            return None
        try:
            text, ids = _decode_text(first), _decode_ids(second)
        except _UNREADABLE:
            return None
        data = self._bytes_of[ids[0]] if len(ids) == 1 else b"".join(map(self._bytes_of.__getitem__, ids))
        if not text or data != text.encode():
            return None
        batch = self._text + text
        if len(batch) > _BATCH // 2:  # ids take room too
            return self.tapped(raw) if self.catch_up() else None
        self._text = batch
        self._count += 1
        self._ids += ids
        return self._render(text)

    def text_then_number(self, raw: bytes) -> bytes | None:
        _, middle, tail = self._parts
        self._tail = b"%b%d%b" % (middle, self.number, tail)
        return self._numbered(raw)

    def number_then_text(self, raw: bytes) -> bytes | None:
        head, middle, _ = self._parts
        self._head = b"%b%d%b" % (head, self.number, middle)
        return self._numbered(raw)

    def _numbered(self, raw: bytes) -> bytes | None:
        self._size = len(self._head) + len(self._tail)
        out = self.single(raw)
        self.number += out is not None
        return out

    def catch_up(self) -> bool:
        """Give the reader the text that has gone out. Returns whether there was any."""
        if not self._count:
            return False
        reader, text = self.reader, self._text
        delta = Delta("", text, (), self._ids) if self.field is Answer else Delta(text, "", (), self._ids)
        reader.read(delta, self._count)
        reader.turn.take()
        self._text, self._count, self._ids, self.hit = "", 0, [], True
        return True


class Lanes:
    """Keeps the lane for a stream's present envelope, and learns a new one when that changes."""

    __slots__ = ("_kind", "_lane", "_pause", "_skip", "_splice")

    def __init__(self) -> None:
        self._skip = 0  # events to let by before learning again
        self._pause = 0
        self._kind: type | None = None  # of the events that those two are about
        self._lane: _Lane | None = None
        self._splice: Splice | None = None

    def leave(self) -> None:
        """Call before the general path touches the reader."""
        if self._lane:
            self._lane.catch_up()

    def enter(
        self, raw: bytes, field: Text, text: str, events: Sequence[Event], reader: TurnReader, prove: Prove
    ) -> Splice | None:
        """The function for the events after `raw`, of whose `text` the general path has just made `events`."""
        if events and type(events[0]) is not self._kind:
            self._kind, self._skip, self._pause = type(events[0]), 0, 0
        if self._skip:
            self._skip -= 1
            return None
        kind = reader.flowing(field)
        # The first event may hold the role, which the next must not.
        if not kind or events != [kind(text)] or reader.deltas < 2 or len(raw) > _MAX_ENVELOPE:
            return None
        if reader.turn.settings.max_event_bytes < _MAX_EVENT:
            return None
        lane = self._lane
        if not (lane and (lane.reader, lane.field, lane.kind) == (reader, field, kind) and lane.fits(raw)):
            # Where no two events are alike, as with logprobs, learning must not cost more than it saves.
            if lane and lane.hit:
                self._pause = 0
            else:
                self._skip, self._pause = self._pause, min(self._pause * 4 + 1, 1000)
            lane, self._splice = _learn(raw, text, reader, field, kind, prove) or (None, None)
            self._lane = lane
        if lane and lane.number and (number := _NUMBER.search(raw)):
            lane.number = int(number[1]) + 1
        return self._splice


def _learn(
    raw: bytes, text: str, reader: TurnReader, field: Text, kind: Text, prove: Prove
) -> tuple[_Lane, Splice] | None:
    try:
        slots = {found.span(1): dumps(PROBE) for found in _TEXT.finditer(raw) if _decode_text(found[1]) == text}
    except _UNREADABLE:
        return None
    texts = len(slots)
    if other := (_IDS if reader.tokens else _NUMBER).search(raw):
        slots[other.span(1)] = dumps(PROBE_IDS if reader.tokens else PROBE_NUMBER)
    spans = sorted(slots)
    text_first = not other or other.span(1) == spans[-1]
    if not texts or len(spans) > 2 or (reader.tokens and not (other and text_first)):
        return None
    edges = [0, *(edge for span in spans for edge in span), len(raw)]
    parts = [raw[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
    probe = b"".join(part + slots[span] for part, span in zip(parts, spans, strict=False)) + parts[-1]
    if not (render := prove(probe, field, kind)):
        return None
    lane = _Lane(parts, reader, field, kind, None if render is True else render)
    if reader.tokens:
        return lane, lane.tapped
    if other:
        lane.number = 1
        return lane, lane.text_then_number if text_first else lane.number_then_text
    return lane, lane.twin if texts == 2 else lane.single
