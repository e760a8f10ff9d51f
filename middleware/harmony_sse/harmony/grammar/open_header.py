"""A header while it is being written."""

from __future__ import annotations

from ..markers import CHANNEL, CONSTRAIN, PATIENCE, START
from ..quotes import Quotes, Style
from ..turn import Turn
from .header import Header, Segment, late_word, read_header

_MAY_OPEN_A_QUOTE = "\"'`~"


class OpenHeader:
    def __init__(self, turn: Turn, segments: list[Segment], size: int = 0) -> None:
        self._turn = turn
        self._segments = segments
        self._size = size
        self._early: str | None = None  # text after a <|message|> that may have come one word too early

    @property
    def lacks_a_word(self) -> bool:
        """Whether it ends in a marker that should have a word after it."""
        return bool(self._segments) and self._segments[-1] in ((CHANNEL, ""), (CONSTRAIN, ""))

    @property
    def awaits_late_word(self) -> bool:
        return self._early is not None

    def read(self, *, closed: bool) -> Header:
        return read_header(self._segments, self._turn.tools, closed=closed, after_call=self._turn.has_call)

    def read_unless_cut_in_a_name(self) -> Header | None:
        """Cut after "get", the model may have been writing "get_all"."""
        header = self.read(closed=False)
        name = header.recipient
        if not name:
            return header
        _, last_text = self._segments[-1]
        if not last_text.endswith(name):
            return header
        has_longer = any(other != name and other.startswith(name) for other in self._turn.tools.names)
        return None if has_longer else header

    def quotes(self) -> Quotes | None:
        """The quotes of a body that has begun with no <|message|> before it."""
        if not self._holds_any(_MAY_OPEN_A_QUOTE):
            return None
        header = self.read(closed=False)
        return Quotes(_style_of(header), header.body)

    def add_text(self, text: str) -> str:
        """Returns what does not fit into a header."""
        room = max(PATIENCE - self._size, 0)
        marker, words = self._segments[-1]
        self._segments[-1] = (marker, words + text[:room])
        self._size += len(text)
        return text[room:]

    def add_marker(self, marker: str) -> None:
        self._segments.append((marker, ""))
        self._size += len(marker)

    def is_ended_by(self, marker: str) -> bool:
        """Whether the marker begins the next message, since this one already has its body."""
        if self._size > PATIENCE:
            return True
        if marker == START:
            has_words = any(text.strip() for _, text in self._segments)
            return has_words and bool(self.read(closed=False).body.strip())
        has_arguments = marker == CHANNEL and self._holds_any("{")
        return has_arguments and bool(self.read(closed=False).recipient)

    def await_late_word(self) -> None:
        """In `<|channel|><|message|>finalIt is`, the word that the header lacks is glued to the body."""
        self._early = ""

    def add_early_text(self, text: str, *, last: bool) -> str | None:
        """Returns the start of the body, once it is known whether a header word stands before it."""
        text = (self._early or "") + text
        marker, _ = self._segments[-1]
        word = late_word(marker, text)
        if word is None and not last:
            self._early = text
            return None
        self._early = None
        word = word or ""
        self._segments[-1] = (marker, word)
        return text.removeprefix(word)

    def _holds_any(self, chars: str) -> bool:
        words = "".join([text for _, text in self._segments])
        return any(map(words.__contains__, chars))


def _style_of(header: Header) -> Style:
    if header.recipient and header.body.startswith("{"):
        return "arguments"
    return "answer" if header.channel == "final" else "reasoning"
