"""The fast path. All of it is here.

Most events of a stream differ from the one before only in their text. Once the general path has
passed an event's text straight through, a lane compares the next events' bytes around the text
with that event's, and writes them with no parsing of the rest. The text that it has passed is
given to the reader in batches, so the reader's state is always what the general path would have.

A lane is only as good as its proof: it is built by running a probe, which is the event with
another text in it, through the general path's own reading and writing.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

import msgspec

from ..codec import dumps
from ..harmony.events import Answer, Event, Reasoning, Text
from ..harmony.reader import TurnReader
from ..harmony.tokens import Vocabulary
from .pieces import Piece
from .sink import Render, Sink

_BATCH = 1024  # characters
_MAX_EVENT = 2048  # bytes; larger events are not worth learning
_PROBE, _PROBE_IDS = "\x00probe\x01", [1, 0, 7]
_TEXT = re.compile(rb'"(?:content|reasoning|reasoning_content|text)"\s*:\s*("(?:[^"\\]++|\\.)++")')
_IDS = re.compile(rb'token_ids"\s*:\s*(\[[\d,\s]+\])')
_decode_text = msgspec.json.Decoder(str).decode
_decode_ids = msgspec.json.Decoder(list[int]).decode
_UNREADABLE = (msgspec.DecodeError, ValueError)


class _Lane:
    """Events of the form: head, text, then perhaps middle and a second slot, then tail."""

    __slots__ = (
        "bytes_of", "count", "end", "field", "head", "hit", "ids", "kind", "middle", "reader", "render", "splice",
        "start", "tail", "text",
    )  # fmt: skip

    def __init__(self, parts: list[bytes], reader: TurnReader, field: Text, kind: Text, render: Render | None) -> None:
        self.head, self.middle, self.tail = parts[0], parts[1], parts[-1]
        self.start, self.end = len(self.head), -len(self.tail)
        self.reader, self.field, self.kind, self.render = reader, field, kind, render
        self.text, self.count, self.hit = "", 0, False
        self.ids: list[int] = []
        self.splice = self._single if len(parts) == 2 else self._twin
        if reader.tokens:
            self.bytes_of, self.splice = reader.tokens.vocabulary.bytes_of.__getitem__, self._tapped

    def fits(self, raw: bytes) -> bool:
        return raw.startswith(self.head) and raw.endswith(self.tail)

    def _single(self, raw: bytes) -> bytes | None:
        if not (raw.startswith(self.head) and raw.endswith(self.tail)):
            return None
        try:
            text = _decode_text(raw[self.start : self.end])
        except _UNREADABLE:
            return None
        if not text or len(raw) > _MAX_EVENT or 10 in raw[self.start : self.end]:
            return None
        if "<" in text and ("<|" in text or text[-1] == "<"):
            return None
        self.count += 1
        self.text += text
        if len(self.text) > _BATCH:
            self.catch_up()
        return self.render(text) if self.render else raw

    def _twin(self, raw: bytes) -> bytes | None:
        """The same text in `reasoning` and in `reasoning_content`."""
        first, _, second = raw[self.start : self.end].partition(self.middle)
        if first != second or not self.fits(raw) or (out := self._single(self.head + first + self.tail)) is None:
            return None
        return out if self.render else raw

    def _tapped(self, raw: bytes) -> bytes | None:
        if not (raw.startswith(self.head) and raw.endswith(self.tail)) or len(raw) > _MAX_EVENT:
            return None
        slots = raw[self.start : self.end]
        first, _, second = slots.rpartition(self.middle)
        try:
            text, ids = _decode_text(first), _decode_ids(second)
        except _UNREADABLE:
            return None
        # The ids are the truth. Where the engine agrees with them, they are whole characters and no marker.
        data = self.bytes_of(ids[0]) if len(ids) == 1 else b"".join(map(self.bytes_of, ids))
        if not text or data != text.encode() or 10 in slots or not self.render:
            return None
        self.count += 1
        self.text += text
        self.ids += ids
        if len(self.ids) > _BATCH // 8:
            self.catch_up()
        return self.render(text)

    def catch_up(self) -> None:
        if self.count:
            reader, text = self.reader, self.text
            reader.read(*(("", text) if self.field is Answer else (text, "")), ids=self.ids)
            reader.turn.events.clear()  # they have gone out
            reader.deltas += self.count - 1
            self.text, self.count, self.ids, self.hit = "", 0, [], True


class Lanes:
    """Keeps the lane for the current envelope, and learns a new one when that changes."""

    __slots__ = ("_lane", "_pause", "_skip")

    def __init__(self) -> None:
        self._lane: _Lane | None = None
        self._pause = self._skip = 0

    def leave(self) -> None:
        if self._lane:
            self._lane.catch_up()

    def enter(
        self,
        piece: Piece,
        events: Sequence[Event],
        reader: TurnReader,
        sink: Sink,
        parse: Callable[[bytes], Piece | None],
    ) -> Callable[[bytes], bytes | None] | None:
        """The function for the events after `piece`, which the general path has just written."""
        if self._skip:
            self._skip -= 1
            return None
        field: Text = Answer if piece.content else Reasoning
        kind, text = reader.flowing(field), piece.content or piece.reasoning
        if not kind or piece.finish or piece.calls or events != [kind(text)] or len(piece.raw) > _MAX_EVENT:
            return None
        if reader.deltas < 2:
            return None  # the first event may hold the role, which the next must not
        lane = self._lane
        if lane and (lane.reader, lane.field, lane.kind) == (reader, field, kind) and lane.fits(piece.raw):
            return lane.splice
        # Where no two events are alike, as with logprobs, learning must not cost more than it saves.
        if lane and lane.hit:
            self._pause = 0
        else:
            self._skip, self._pause = self._pause, min(self._pause * 4 + 1, 1000)
        self._lane = lane = _learn(piece, text, reader, field, kind, sink, parse)
        return lane.splice if lane else None


def _learn(
    piece: Piece,
    text: str,
    reader: TurnReader,
    field: Text,
    kind: Text,
    sink: Sink,
    parse: Callable[[bytes], Piece | None],
) -> _Lane | None:
    raw = piece.raw
    vocabulary: Vocabulary | None = reader.tokens.vocabulary if reader.tokens else None
    try:
        slots = [found.span(1) for found in _TEXT.finditer(raw) if _decode_text(found[1]) == text]
    except _UNREADABLE:
        return None
    fillings = [dumps(_PROBE)] * len(slots)
    if vocabulary:
        if len(slots) != 1 or not (found := _IDS.search(raw, slots[0][1])):
            return None
        slots, fillings = [*slots, found.span(1)], [*fillings, dumps(_PROBE_IDS)]
    if not 1 <= len(slots) <= 2:
        return None
    edges = [0, *(edge for slot in slots for edge in slot), len(raw)]
    parts = [raw[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
    probe = parse(b"".join(part + filling for part, filling in zip(parts, [*fillings, b""], strict=True)))
    if not probe or (probe.reasoning, probe.content) != (("", _PROBE) if field is Answer else (_PROBE, "")):
        return None
    if list(probe.ids) != (_PROBE_IDS if vocabulary else []):
        return None
    render = sink.fast_path(probe, kind(_PROBE))
    return _Lane(parts, reader, field, kind, None if render is True else render) if render else None
