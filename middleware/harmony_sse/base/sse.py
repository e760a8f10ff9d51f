"""Server-sent events as bytes. Each event keeps its own bytes, so that it can be passed on untouched."""

from __future__ import annotations

import re

from .codec import Json, dumps, load_object
from .errors import LimitExceeded
from .ndjson import lines_in

KEEP_ALIVE = b": keep-alive\n\n"
DONE = b"data: [DONE]\n\n"
_BOM = b"\xef\xbb\xbf"
_CR = ord("\r")  # `in` finds an int faster than it finds bytes
_LF = ord("\n")
_BLANK_LINE = re.compile(rb"(?>\r\n|\n|\r){2}")


class Framer:
    """Cuts a byte stream into events, each with the blank line that ends it."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.buffer = bytearray()  # the unfinished event
        self._at_start = True

    def feed(self, data: bytes) -> list[bytes]:
        """The events that `data` completes. Call `check` once they are dealt with."""
        buffer = self.buffer
        if self._at_start:
            data = bytes(buffer) + data
            buffer.clear()
            if _BOM.startswith(data):
                buffer += data
                return []
            data = data.removeprefix(_BOM)
            self._at_start = False
        if not buffer and _CR not in data:
            is_one_event = data.find(_LF) == len(data) - 2 and data.endswith(b"\n\n")
            if is_one_event:
                return [data]
            *whole, rest = data.split(b"\n\n")
            buffer += rest
            return [event + b"\n\n" for event in whole]
        search_from = max(len(buffer) - 3, 0)  # a blank line can begin in the last three bytes
        buffer += data
        events = []
        start = 0
        for blank in _BLANK_LINE.finditer(buffer, search_from):
            if blank.end() == len(buffer) and buffer.endswith(b"\r\n\r"):
                break  # this stream ends its lines with CRLF, so the LF is on its way
            events.append(bytes(buffer[start : blank.end()]))
            start = blank.end()
        del buffer[:start]
        return events

    def check(self, event: bytes | bytearray) -> None:
        """Refuse an event, or the unfinished one, that is over the limit."""
        if len(event) > self._limit:
            raise LimitExceeded("an SSE event", f"max_event_bytes={self._limit}")

    def finish(self) -> bytes:
        """A last event counts without its blank line, if it is whole."""
        event = bytes(self.buffer).rstrip(b"\r\n") + b"\n\n"
        self.buffer.clear()
        data = data_of(event)
        try:
            is_whole = data is not None and (is_done(data) or load_object(data) is not None)
        except LimitExceeded:
            return b""
        return event if is_whole else b""


def data_of(event: bytes) -> bytes | None:
    """The event's data, or None for a comment."""
    if event.find(_LF) == len(event) - 2 and event.startswith(b"data: ") and event[-1] == _LF and _CR not in event:
        return event[6:-2]
    lines = event.splitlines()
    if len(lines) == 2 and event.startswith(b"data: "):
        return lines[0][6:]
    if len(lines) == 3 and event.startswith(b"event:") and lines[1].startswith(b"data: "):
        return lines[1][6:]
    data = [line[5:].removeprefix(b" ") for line in lines if line.startswith(b"data:")]
    return b"\n".join(data) if data else None


def error_in(event: bytes) -> bytes | None:
    """The text of an error that is marked by SSE's own means: `event: error`, or an `error:` line."""
    for line in event.splitlines():
        name, _, value = line.partition(b":")
        if name == b"error":
            return value.strip()
        if name == b"event" and value.strip() == b"error":
            return data_of(event) or b""
    return None


def is_done(data: bytes) -> bool:
    return len(data) < 16 and data.strip() == b"[DONE]"


def event_of(payload: Json, name: bytes = b"") -> bytes:
    data = b"data: %b\n\n" % dumps(payload)
    return b"event: %b\n%b" % (name, data) if name else data


def events_in(body: bytes) -> list[bytes]:
    """Of a whole stream."""
    return Framer(len(body) + 2).feed(body + b"\n\n")


def payloads_in(body: bytes) -> list[Json]:
    """Of a whole response: SSE, NDJSON or one object."""
    if whole := load_object(body):
        return [whole]
    if body.startswith(b"{"):
        return [load_object(line) or {} for line in lines_in(body)]
    return [load_object(data_of(event) or b"") or {} for event in events_in(body)]
