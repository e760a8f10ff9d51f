"""Decides whether the response to a request for another model opens with a Harmony marker."""

from __future__ import annotations

from ..chat.pieces import read_choice
from ..codec import Json, as_objects, as_text, load_object
from ..errors import Refusal
from ..harmony.markers import HEADER_MARKERS, PATIENCE
from ..responses.items import TEXT_DELTAS
from ..responses.writer import text_of
from ..sse import Framer, data_of

_MAX_HELD = 1 << 20  # bytes; a stream with no text by then is left alone
_MAX_REMEMBERED = 1 << 16


class Sniffer:
    def __init__(self) -> None:
        self.claimed: bool | None = None
        self.passed = b""  # the first events that went out before anything was decided
        self.held = bytearray()
        self._framer = Framer(_MAX_HELD)
        self._text = ""
        self._in_item = False

    def feed(self, data: bytes) -> bytes:
        """What can go out whichever way it is decided."""
        self.held += data
        for event in self._framer.feed(data):
            if self.claimed is None:
                self._read(data_of(event) or b"", whole=False)
        if self.claimed is None and len(self.held) > _MAX_HELD:
            self.claimed = False
        if self.claimed is not None or self._text or self._in_item or self._framer.buffer:
            return b""
        out = bytes(self.held)
        self.held.clear()
        if len(self.passed) + len(out) <= _MAX_REMEMBERED:
            self.passed += out
        return out

    def feed_whole(self, body: bytes) -> None:
        self._read(body, whole=True)
        self.claimed = bool(self.claimed)

    def _read(self, data: bytes, whole: bool) -> None:
        try:
            payload = load_object(data) or {}
        except Refusal:
            self.claimed = False
            return
        self._in_item |= payload.get("type") == "response.output_item.added"
        text = _first_text(payload, whole)
        self._text += (text or "")[:PATIENCE]
        opening = self._text.lstrip()
        if opening.startswith(HEADER_MARKERS):
            self.claimed = True
        elif text is None or len(self._text) >= PATIENCE or not any(m.startswith(opening) for m in HEADER_MARKERS):
            self.claimed = False


def _first_text(payload: Json, whole: bool) -> str | None:
    """The payload's text. None where it shows that the response is about something else."""
    if payload.get("type") in TEXT_DELTAS:
        return as_text(payload.get("delta"))
    if as_text(payload.get("type")).endswith((".delta", ".done")):
        return None
    for item in as_objects(payload.get("output")):
        return text_of(item)
    for choice in as_objects(payload.get("choices")):
        piece = read_choice(b"", payload, choice, intact=True, whole=whole)
        return piece.reasoning or piece.content or (None if piece.calls or piece.finish else "")
    return ""
