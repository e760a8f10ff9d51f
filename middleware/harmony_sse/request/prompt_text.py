"""Text to token ids, in steps so short that no other stream notices.

The Harmony library holds the GIL while it encodes, and its cost is the square of the longest run of one
class of characters. So text is cut where the tokenizer would cut it anyway, which gives the same ids.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from ..harmony.tokens import Vocabulary

_PIECE = 512  # characters, and on to the next cut
_MAX_PIECE_BYTES = 4096  # as one run, about 10 ms
_LONG_PIECE_BYTES = 2 * _PIECE
_MAX_LONG_PIECES_COST = 60 * _MAX_PIECE_BYTES**2
_MAX_CHARS_A_TOKEN = 16  # on average; prose has four
# Before a space, between a word and punctuation other than an apostrophe, and between a letter and a digit.
_CUT = re.compile(r"(?<=\S)(?= )|(?<=[^\W_])(?=[\n!-&(-/:-@\[-`{-~、。，])|(?<=[a-zA-Z])(?=[0-9])")


class Unrenderable(ValueError):
    """The prompt is left to the engine: it holds what only the engine knows, or would cost too much."""


class PromptText:
    """The ids of a prompt as it grows. Raises Unrenderable once it cannot fit the context."""

    def __init__(self, vocabulary: Vocabulary, context: int) -> None:
        self.ids: list[int] = []
        self._vocabulary = vocabulary
        self._context = context
        self._chars = 0
        self._cost = 0

    def add_ids(self, ids: Iterable[int]) -> None:
        self.ids += ids
        if len(self.ids) >= self._context:
            raise Unrenderable("context")

    def add_text(self, text: str) -> None:
        """Marker-like text stays ordinary tokens."""
        for piece in self._pieces(text):
            self.add_ids(self._vocabulary.encode(piece))

    def check(self, text: str) -> None:
        """For text that the library is about to encode by itself."""
        for _ in self._pieces(text):
            pass

    def _pieces(self, text: str) -> Iterator[str]:
        self._chars += len(text)
        if self._chars > self._context * _MAX_CHARS_A_TOKEN:
            raise Unrenderable("context")
        start = 0
        while start < len(text):
            horizon = start + _MAX_PIECE_BYTES + 1
            cut = _CUT.search(text, start + _PIECE, horizon)
            piece = text[start : cut.start() if cut else horizon]
            self._charge(len(piece.encode(errors="replace")))
            yield piece
            start += len(piece)

    def _charge(self, size: int) -> None:
        if size > _LONG_PIECE_BYTES:
            self._cost += size**2
        if size > _MAX_PIECE_BYTES or self._cost > _MAX_LONG_PIECES_COST:
            raise Unrenderable("a long run of one kind of character")
