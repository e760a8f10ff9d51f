"""The lines of an SSE stream."""

from __future__ import annotations

import re

from ...harmony.markers import MARKER
from .found import Block, Pasted, Unreadable
from .turns import Turns
from .values import depth_of, parse

_SSE_LINE = re.compile(r"\s*+(data|event|id|retry|):\s?(.*)", re.DOTALL)
_HAS_DATA = re.compile(r"^[ \t]*+data:\s*+(\{|\[DONE\])", re.MULTILINE)


def is_stream(text: str) -> bool:
    first_line = text.lstrip().partition("\n")[0]
    if _SSE_LINE.match(first_line):
        return True
    return bool(_HAS_DATA.search(text)) and not MARKER.search(first_line)


def read_stream(block: Block) -> list[Pasted]:
    reader = _StreamReader()
    for number, line in block.numbered():
        reader.feed(line, number)
    turns = reader.finish()
    if not turns:
        raise Unreadable(f"line {block.first_line}: the stream holds no event")
    return turns


class _StreamReader:
    """Blank lines get lost in pasting, so an event ends where its JSON does."""

    def __init__(self) -> None:
        self._turns = Turns()
        self._data: list[str] = []  # of the unfinished event
        self._depth = 0
        self._first_line = 0

    def feed(self, line: str, number: int) -> None:
        if not line.strip():
            self._end_event()
        elif field := _SSE_LINE.match(line):
            if field[1] == "data":
                self._add_data(field[2].strip(), number)
        elif not self._is_curl_error(line):
            raise Unreadable(f"line {number}: not a line of an SSE stream, which begins with data:, event: or a colon")

    def finish(self) -> list[Pasted]:
        self._end_event()
        return self._turns.finish()

    def _is_curl_error(self, line: str) -> bool:
        """curl reports a cut connection after the last event."""
        return line.startswith("curl: (") and not self._data

    def _add_data(self, data: str, number: int) -> None:
        if not data:
            return
        if not self._data:
            if data == "[DONE]":
                self._turns.add_done()
                return
            self._first_line = number
        self._data.append(data)
        self._depth += depth_of(data)
        if self._depth <= 0:
            self._end_event()

    def _end_event(self) -> None:
        if not self._data:
            return
        payload = parse(Block("\n".join(self._data), self._first_line))
        if not isinstance(payload, dict):
            raise Unreadable(f"line {self._first_line}: the data is not a JSON object")
        self._turns.add_event(payload, self._first_line)
        self._data = []
        self._depth = 0
