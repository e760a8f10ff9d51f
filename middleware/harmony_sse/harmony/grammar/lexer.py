"""Cuts raw text into text and markers. A quoted marker is text."""

from __future__ import annotations

from typing import Protocol

from ..markers import MARKER, MARKER_ROOM, PARTIAL_MARKER
from ..quotes import QUOTE_MARKS, Quotes, Scanner

# Each quote that never closes costs one more pass over the held text, so only a few are tried.
_MAX_UNCLOSED = 8


class Listener(Protocol):
    def text(self, text: str) -> None: ...
    def marker(self, marker: str) -> None: ...
    def quotes(self) -> Quotes | None: ...


class Lexer:
    def __init__(self, listener: Listener, limit: int) -> None:
        self._listener = listener
        self._limit = limit
        self._last_char = ""  # before the held text
        self._held: list[str] = []  # starts with a marker, or with what may become one
        self._held_size = 0
        self._open_quotes: list[Scanner] = []  # at that marker; they read ahead to find their end
        self._unclosed = 0  # quotes that were still open when the text ended

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def feed(self, text: str) -> None:
        if self._held:
            self._held.append(text)
            self._held_size += len(text)
            if not self._quotes_stay_open(text) or self._held_size >= self._limit:
                self._split(self.take_held(), last=False)
        elif "<" in text:
            self._split(text, last=False)
        else:
            self._text(text)

    def flush(self) -> None:
        """No more text follows."""
        self._split(self.take_held(), last=True)

    def take_held(self) -> str:
        text = "".join(self._held)
        self._held = []
        self._open_quotes = []
        return text

    def _quotes_stay_open(self, text: str) -> bool:
        """Reads ahead through `text`. Returns whether the held marker still waits for a quote to end."""
        for quote in self._open_quotes:
            if quote.watch(text, 0, len(text)):
                return False
        return bool(self._open_quotes)

    def _text(self, text: str) -> None:
        if text:
            self._last_char = text[-1]
            self._listener.text(text)

    def _split(self, text: str, last: bool) -> None:
        at = 0
        while found := MARKER.search(text, at):
            self._text(text[at : found.start()])
            at = found.start()
            until = self._quoted_until(text, at, found.end(), last)
            if until is None:
                self._hold(text[at:])
                return
            if until > at:
                self._text(text[at:until])
                at = until
            else:
                at = found.end()
                self._last_char = ""
                self._listener.marker(found[0])
        end = len(text) if last else PARTIAL_MARKER.start(text, at)
        self._text(text[at:end])
        self._hold(text[end:])

    def _hold(self, text: str) -> None:
        if text:
            self._held = [text]
            self._held_size = len(text)

    def _quoted_until(self, text: str, start: int, end: int, last: bool) -> int | None:
        """Where the quoted text that begins with this marker ends: `start` if it is real, None if unknown."""
        quotes = self._listener.quotes()
        if quotes is None:
            return start
        if self._last_char and self._last_char in QUOTE_MARKS:
            # A marker is quoted if it stands between two of the same mark.
            if end == len(text) and not last:
                return None
            if text.startswith(self._last_char, end):
                return end
        until = self._read_ahead(quotes, text, start, end, last)
        if until == start:
            quotes.forget()
        return until

    def _read_ahead(self, quotes: Quotes, text: str, start: int, end: int, last: bool) -> int | None:
        """As `_quoted_until`, by whether a quote that is open at the marker goes on to close."""
        if self._unclosed >= _MAX_UNCLOSED:
            return start
        horizon = min(len(text), start + self._limit)
        closes_at, undecided = _watch(quotes.open_before_marker(), text, start, horizon)
        if closes_at is not None:
            return _before_cut_marker(text, max(closes_at, end))
        if not undecided:
            return start
        if horizon - start >= self._limit:
            # As a real marker it could end a call in the middle of a long string.
            return _before_cut_marker(text, max(horizon, end))
        if not last:
            self._open_quotes = undecided
            return None
        if any(quote.pause() for quote in undecided):
            return len(text)
        self._unclosed += 1
        return start


def _watch(quotes: list[Scanner], text: str, start: int, end: int) -> tuple[int | None, list[Scanner]]:
    """Where the first of the quotes closes, if any does, and those that have neither closed nor broken off."""
    closings: list[int] = []
    undecided: list[Scanner] = []
    for quote in quotes:
        ending = quote.watch(text, start, end)
        if ending is None:
            undecided.append(quote)
        elif ending.closed:
            closings.append(ending.at)
    # The first to close, as that is the one that is seen first when text comes in chunks.
    return min(closings, default=None), undecided


def _before_cut_marker(text: str, until: int) -> int:
    """`until`, moved back so that it cuts no marker in two."""
    start = max(until - MARKER_ROOM, 0)
    return start + PARTIAL_MARKER.start(text[start:until])
