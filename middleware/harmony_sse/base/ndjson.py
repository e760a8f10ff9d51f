"""Newline-delimited JSON as bytes. A line is to such a stream what an event is to SSE."""

from __future__ import annotations

from codecs import BOM_UTF8

from .codec import Json, dumps, load_object
from .errors import LimitExceeded

# Some clients end a line at these too, as httpx does.
_OTHER_LINE_ENDS = {char.encode(): b"\\u%04x" % ord(char) for char in "\x85\u2028\u2029"}


class LineFramer:
    """Cuts a byte stream into its lines that are not blank, each with its end."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.buffer = bytearray()  # the unfinished line

    def feed(self, data: bytes) -> list[bytes]:
        """The lines that `data` completes. Call `check` once they are dealt with."""
        *whole, rest = data.split(b"\n")
        if whole and self.buffer:
            whole[0] = bytes(self.buffer) + whole[0]
            self.buffer.clear()
        self.buffer += rest
        lines = (line.removeprefix(BOM_UTF8) for line in whole)
        return [line + b"\n" for line in lines if line.strip()]

    def check(self, line: bytes | bytearray) -> None:
        """Refuse a line, or the unfinished one, that is over the limit."""
        if len(line) > self._limit:
            raise LimitExceeded("a line of NDJSON", f"max_event_bytes={self._limit}")

    def finish(self) -> bytes:
        """A last line counts without its end, if it is whole."""
        line = bytes(self.buffer).removeprefix(BOM_UTF8)
        self.buffer.clear()
        try:
            return b"" if load_object(line) is None else line + b"\n"
        except LimitExceeded:
            return b""


def line_of(payload: Json) -> bytes:
    return on_one_line(payload) + b"\n"


def on_one_line(value: Json | str) -> bytes:
    data = dumps(value)
    if not data.isascii():
        for char, escape in _OTHER_LINE_ENDS.items():
            data = data.replace(char, escape)
    return data


def lines_in(body: bytes) -> list[bytes]:
    """Of a whole stream."""
    return LineFramer(len(body) + 1).feed(body + b"\n")
