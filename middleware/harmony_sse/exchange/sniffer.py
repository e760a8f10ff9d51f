"""For a request to another model: its response is ours only if its first text opens with a Harmony marker."""

from __future__ import annotations

from enum import Enum, auto

from starlette.types import Message

from ..base.codec import Json, as_objects, as_text, load_object
from ..base.errors import Refusal
from ..base.sse import Framer, data_of
from ..harmony.markers import HEADER_MARKERS, PATIENCE
from ..wires.chat.pieces import read_choice
from ..wires.responses.writer import TEXT_DELTAS, text_of
from .inflate import READABLE, Inflater
from .messages import header, is_event_stream

_MAX_HELD = 1 << 20  # bytes; a stream with no text by then is left alone


class Verdict(Enum):
    UNKNOWN = auto()
    OURS = auto()
    NOT_OURS = auto()


class Sniffer:
    """Holds the response until it is known whose it is."""

    def __init__(self, max_body_bytes: int) -> None:
        self.start: Message = {}
        self.is_stream = False
        self.held = bytearray()
        self._max_body_bytes = max_body_bytes
        self._framer = Framer(_MAX_HELD)
        self._text = ""
        self._in_item = False

    @property
    def holds_only_textless_events(self) -> bool:
        return self.is_stream and not (self._text or self._in_item or self._framer.buffer)

    def read(self, message: Message) -> Verdict:
        if message["type"] == "http.response.start":
            return self._start(message)
        data = bytes(message.get("body", b""))
        more = bool(message.get("more_body"))
        self.held += data
        try:
            verdict = self._read_events(data) if self.is_stream else self._read_whole(more)
        except Refusal:
            return Verdict.NOT_OURS
        return Verdict.NOT_OURS if verdict is Verdict.UNKNOWN and not more else verdict

    def take_held(self, *, more: bool) -> Message:
        held = bytes(self.held)
        self.held = bytearray()
        return {"type": "http.response.body", "body": held, "more_body": more}

    def _start(self, message: Message) -> Verdict:
        headers = list(message.get("headers", ()))
        self.start = {**message, "headers": headers}
        self.is_stream = is_event_stream(headers)
        if self.is_stream:
            is_readable = not header(headers, b"content-encoding")
        else:
            is_readable = b"json" in header(headers, b"content-type")
        return Verdict.UNKNOWN if message["status"] == 200 and is_readable else Verdict.NOT_OURS

    def _read_events(self, data: bytes) -> Verdict:
        for event in self._framer.feed(data):
            verdict = self._read_payload(data_of(event) or b"", whole=False)
            if verdict is not Verdict.UNKNOWN:
                return verdict
        return Verdict.NOT_OURS if len(self.held) > _MAX_HELD else Verdict.UNKNOWN

    def _read_whole(self, more: bool) -> Verdict:
        if len(self.held) > self._max_body_bytes:
            return Verdict.NOT_OURS
        if more:
            return Verdict.UNKNOWN
        body = bytes(self.held)
        if header(self.start["headers"], b"content-encoding").lower() in READABLE:
            body = Inflater().feed(body, self._max_body_bytes, "max_body_bytes")
        return self._read_payload(body, whole=True)

    def _read_payload(self, data: bytes, *, whole: bool) -> Verdict:
        payload = load_object(data) or {}
        self._in_item |= payload.get("type") == "response.output_item.added"
        text = _first_text(payload, whole)
        self._text += (text or "")[:PATIENCE]
        opening = self._text.lstrip()
        if opening.startswith(HEADER_MARKERS):
            return Verdict.OURS
        if text is None or len(self._text) >= PATIENCE:
            return Verdict.NOT_OURS
        may_become_a_marker = any(marker.startswith(opening) for marker in HEADER_MARKERS)
        return Verdict.UNKNOWN if may_become_a_marker else Verdict.NOT_OURS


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
