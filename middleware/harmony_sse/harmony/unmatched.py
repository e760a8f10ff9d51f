"""The text of token ids that the engine's own deltas have not yet repeated.

Engines leave out headers, lag behind, join messages and trim them. So an engine's text is looked for
inside one stretch between two markers, or as several whole stretches, and white space never counts.
"""

from __future__ import annotations

import re
from codecs import utf_8_decode
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from .markers import CALL, CHANNEL, END, FIRST_SPECIAL_ID, ID_OF, MARKER, MARKER_OF, MESSAGE, START
from .tokens import Vocabulary

_MAX_CHARS = 4 << 20  # more than a whole context; past it the text is forgotten
_AT_MARKERS = re.compile(f"({MARKER.pattern})")
_PLAIN_FINAL = (END, START, "assistant", CHANNEL, "final", MESSAGE)


class _Kind(Enum):
    TEXT = auto()
    MARKER = auto()
    BARE_MESSAGE = auto()  # a <|message|> with no <|channel|> before it


class _Stretch(NamedTuple):
    text: str
    kind: _Kind


class Match(NamedTuple):
    """Matches are ordered by where they end."""

    stretch: int
    offset: int
    is_at_start: bool  # nothing was passed over
    follows_bare_message: bool


def squeeze(text: str) -> str:
    return "".join(text.split()).replace("\ufffd", "")


class UnmatchedText:
    __slots__ = ("_closed", "_has_channel", "_open", "_partial", "_size", "_vocabulary", "has_bare_message")

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.has_bare_message = False
        self._vocabulary = vocabulary
        self._closed: list[_Stretch] = []  # up to and including the last marker
        self._open: list[str] = []  # the text after it
        self._partial = b""  # a character that is split across tokens
        self._size = 0
        self._has_channel = False

    @property
    def has_marker(self) -> bool:
        return bool(self._closed)

    @property
    def is_empty(self) -> bool:
        return not self._closed and not self._open

    @property
    def is_in_plain_answer(self) -> bool:
        """Whether the text follows a well-formed `final` header, which no engine's parser would drop."""
        if not self._open:
            return False
        return tuple(stretch.text for stretch in self._closed[-len(_PLAIN_FINAL) :]) == _PLAIN_FINAL

    @property
    def ends_in_header(self) -> bool:
        return not self._open and self._closed[-1:] == [(MESSAGE, _Kind.MARKER)]

    @property
    def ends_in_call_marker(self) -> bool:
        return not self._open and bool(self._closed) and self._closed[-1].text == CALL

    @property
    def is_mid_character(self) -> bool:
        return bool(self._partial)

    def texts(self) -> list[str]:
        return [stretch.text for stretch in self._stretches() if stretch.kind is _Kind.TEXT]

    def add(self, ids: Sequence[int]) -> None:
        if self._size > _MAX_CHARS:
            self.clear()
        start = 0
        for at, token in enumerate(ids):
            if token >= FIRST_SPECIAL_ID:
                self._add_text(ids[start:at])
                self._add_marker(MARKER_OF.get(token) or f"<|reserved_{token}|>")
                start = at + 1
        self._add_text(ids[start:])

    def cut_at_spelled_markers(self) -> None:
        """Some engines take them for real ones. Call before `find`, as it moves what that gives."""
        stretches = self._stretches()
        if any(stretch.kind is _Kind.TEXT and MARKER.search(stretch.text) for stretch in stretches):
            self._keep([piece for stretch in stretches for piece in _cut_at_markers(stretch)])

    def find(self, text: str) -> Match | None:
        """Where the engine's text, which must be squeezed and not empty, comes next."""
        stretches = self._stretches()
        if match := _across(stretches, text) or _inside_one(stretches, text):
            return match
        plain = MARKER.sub("", text)
        if plain in ("", text):
            return None
        return _across(stretches, plain) or _inside_one(stretches, plain)

    def without_raw_tail(self, text: str) -> str:
        """The engine's text, less an end that only spells the last ids, marker and all."""
        ends_in_marker = not self._open and bool(self._closed)
        if not ends_in_marker or not text.endswith(self._closed[-1].text):
            return text
        spelled = "".join(stretch.text for stretch in self._closed)
        end = len(text)
        for ours, theirs in zip(reversed(spelled), reversed(text), strict=False):
            if ours != theirs:
                break
            end -= 1
        return text[:end]

    def drop_through(self, match: Match) -> None:
        matched, *stretches = self._stretches()[match.stretch :]
        if rest := matched.text[match.offset :]:
            stretches.insert(0, _Stretch(rest, _Kind.TEXT))
        self._keep(stretches)

    def forget_bare_message(self) -> None:
        self.has_bare_message = False

    def clear(self) -> None:
        self._closed = []
        self._open = []
        self._size = 0
        self.has_bare_message = False

    def _keep(self, stretches: list[_Stretch]) -> None:
        ends_in_text = bool(stretches) and stretches[-1].kind is _Kind.TEXT
        if self._open and ends_in_text:
            last = stretches.pop()
            self._open = [last.text]
        else:
            self._open = []
        self._closed = stretches
        self._size = sum(len(stretch.text) for stretch in self._stretches())
        self.has_bare_message &= any(stretch.kind is _Kind.BARE_MESSAGE for stretch in stretches)

    def _stretches(self) -> list[_Stretch]:
        if not self._open:
            return list(self._closed)
        self._open = ["".join(self._open)]
        return [*self._closed, _Stretch(self._open[0], _Kind.TEXT)]

    def _add_text(self, ids: Sequence[int]) -> None:
        if not ids:
            return
        data = self._partial + self._vocabulary.decode(ids)
        text, used = utf_8_decode(data, "ignore", False)
        self._partial = data[used:]
        if text := squeeze(text):
            self._open.append(text)
            self._size += len(text)

    def _add_marker(self, marker: str) -> None:
        if self._open:
            self._closed.append(_Stretch("".join(self._open), _Kind.TEXT))
        is_bare = marker == MESSAGE and not self._has_channel
        self._closed.append(_Stretch(marker, _Kind.BARE_MESSAGE if is_bare else _Kind.MARKER))
        self._open = []
        self._partial = b""
        self._size += len(marker)
        self.has_bare_message |= is_bare
        if marker in (CHANNEL, MESSAGE):
            self._has_channel = marker == CHANNEL


def _cut_at_markers(stretch: _Stretch) -> list[_Stretch]:
    if stretch.kind is not _Kind.TEXT:
        return [stretch]
    pieces = filter(None, _AT_MARKERS.split(stretch.text))
    return [_Stretch(piece, _Kind.MARKER if piece in ID_OF else _Kind.TEXT) for piece in pieces]


def _across(stretches: list[_Stretch], text: str) -> Match | None:
    matched = 0  # characters of the text that whole stretches have matched
    first = 0  # the stretch in which the match begins
    for index, stretch in enumerate(stretches):
        if not matched:
            first = index
        start = _start_of_rest(stretch, text, matched)
        if start is not None:
            return _match(stretches, first, start, index, start + len(text) - matched)
        if text.startswith(stretch.text, matched):
            matched += len(stretch.text)
    return None


def _inside_one(stretches: list[_Stretch], text: str) -> Match | None:
    """For a text that opens with a header's word, as "finally" does, and so has led `_across` astray."""
    for index, stretch in enumerate(stretches):
        start = _start_of_rest(stretch, text, 0)
        if start is not None:
            return _match(stretches, index, start, index, start + len(text))
    return None


def _match(stretches: list[_Stretch], first: int, start: int, last: int, end: int) -> Match:
    follows_bare_message = first > 0 and stretches[first - 1].kind is _Kind.BARE_MESSAGE
    return Match(last, end, first == 0 and start == 0, follows_bare_message)


def _start_of_rest(stretch: _Stretch, text: str, matched: int) -> int | None:
    """Where in the stretch the rest of `text` stands. Only its very beginning may pass over other text."""
    if len(text) - matched > len(stretch.text):
        return None
    rest = text[matched:]
    if stretch.text.startswith(rest):
        return 0
    if matched or stretch.kind is not _Kind.TEXT:
        return None
    start = stretch.text.find(rest)
    return None if start < 0 else start
