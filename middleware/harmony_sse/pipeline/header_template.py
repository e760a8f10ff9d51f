"""The events that spell a header, one token each. They give the client nothing, so the choice is given them as one."""

from __future__ import annotations

from ..harmony.markers import MARKER_OF
from ..harmony.open_header import says_nothing
from ..harmony.tokens import Vocabulary
from .facts import Output, Skipped
from .parts import Render
from .slots import UNREADABLE, Layout, read_ids, read_text


class HeaderTemplate:
    __slots__ = ("_count", "_first", "_ids", "_layout", "_marker", "_render", "_text", "_vocabulary")

    def __init__(
        self, layout: Layout, first: Output, marker: str, vocabulary: Vocabulary | None, render: Render
    ) -> None:
        """The general path has taken `first`, whose one slot holds `marker`: as an id, where there is a vocabulary."""
        self._layout = layout
        self._first = first
        self._marker = marker
        self._vocabulary = vocabulary
        self._render = render  # it gives a keep-alive, where one is due
        # What has come since.
        self._text = ""
        self._ids: list[int] = []
        self._count = 0

    def splice(self, raw: bytes) -> bytes | None:
        value = self._layout.inside(raw)
        if value is None:
            return None
        try:
            piece, ids = self._read(value)
        except UNREADABLE:
            return None
        if not piece or not says_nothing(self._marker + self._text + piece):
            return None
        self._text += piece
        self._ids += ids
        self._count += 1
        return self._render("")

    def gathered(self) -> Skipped | None:
        if not self._count:
            return None
        delta = self._first.delta.with_text(self._text, self._ids)
        return Skipped(b"", delta, self._first.choice, False, False, self._count)

    def _read(self, value: bytes) -> tuple[str, list[int]]:
        if self._vocabulary is None:
            return read_text(value), []
        (token,) = read_ids(value)  # several could spell a marker that is none
        return MARKER_OF.get(token) or self._vocabulary.bytes_of[token].decode(), [token]
