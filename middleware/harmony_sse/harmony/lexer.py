"""Cuts raw text into text and markers. A quoted marker is text."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from .events import Text
from .markers import MARKER, PARTIAL_MARKER
from .quotes import QUOTE_MARKS, Quotes, Scanner

if TYPE_CHECKING:
    from .router import Router

# Each quote that never closes costs one more pass over the held text, so only a few are tried.
_MAX_UNCLOSED = 8


class TextReader(Protocol):
    """One way to read the text of a field."""

    @property
    def router(self) -> Router | None:
        """Set once the text has proved to hold Harmony."""

    @property
    def flowing(self) -> Text | None:
        """Where text with no marker in it would go at once, if anywhere."""

    def feed(self, text: str) -> None: ...

    def flush(self) -> None:
        """Place the text that was held in case more followed."""


class Listener(Protocol):
    @property
    def flowing(self) -> Text | None: ...
    def text(self, text: str) -> None: ...
    def marker(self, marker: str) -> None: ...
    def quotes(self) -> Quotes | None: ...


class Lexer:
    __slots__ = ("_ahead", "_held", "_held_size", "_last", "_limit", "_listener", "_unclosed")

    def __init__(self, listener: Listener, limit: int) -> None:
        self._listener = listener
        self._limit = limit
        self._last = ""  # the character before the held text
        self._held: list[str] = []  # starts with a marker, or with what may become one
        self._held_size = 0
        self._ahead: list[Scanner] = []  # quotes that were open at that marker
        self._unclosed = 0

    @property
    def flowing(self) -> Text | None:
        """Where text with no marker in it would go at once, if anywhere."""
        return None if self._held else self._listener.flowing

    def feed(self, text: str) -> None:
        if self._held:
            self._held.append(text)
            self._held_size += len(text)
            undecided = self._ahead and not any(quote.watch(text, 0, len(text)) for quote in self._ahead)
            if not undecided or self._held_size >= self._limit:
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
        self._ahead = []
        return text

    def _text(self, text: str) -> None:
        if text:
            self._last = text[-1]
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
                self._last, at = "", found.end()
                self._listener.marker(found[0])
        end = len(text) if last else PARTIAL_MARKER.start(text, at)
        self._text(text[at:end])
        self._hold(text[end:])

    def _hold(self, text: str) -> None:
        if text:
            self._held, self._held_size = [text], len(text)

    def _quoted_until(self, text: str, start: int, end: int, last: bool) -> int | None:
        """Where the quoted text that begins with this marker ends: `start` if it is real, None if unknown."""
        quotes = self._listener.quotes()
        if quotes is None:
            return start
        if self._last and self._last in QUOTE_MARKS:
            if end == len(text) and not last:
                return None
            if text.startswith(self._last, end):
                return end
        horizon = min(len(text), start + self._limit)
        open_quotes = quotes.open_before_marker() if self._unclosed < _MAX_UNCLOSED else []
        verdicts = [quote.watch(text, start, horizon) for quote in open_quotes]
        # The first to close, as that is the one that is seen first when text comes in pieces.
        if closes := [verdict.at for verdict in verdicts if verdict and verdict.closed]:
            return self._whole_markers(text, max(min(closes), end))
        undecided = [quote for quote, verdict in zip(open_quotes, verdicts, strict=True) if verdict is None]
        if undecided:
            if horizon - start >= self._limit:
                # As a real marker it could end a call in the middle of a long string.
                return self._whole_markers(text, max(horizon, end))
            if not last:
                self._ahead = undecided
                return None
            if any(quote.pause() for quote in undecided):
                return len(text)
            self._unclosed += 1
        quotes.forget()
        return start

    @staticmethod
    def _whole_markers(text: str, until: int) -> int:
        """`until`, moved back so that it cuts no marker in two."""
        return PARTIAL_MARKER.start(text[max(until - 16, 0) : until]) + max(until - 16, 0)
