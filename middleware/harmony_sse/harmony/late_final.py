"""Content with its markers stripped and no opening word: `We need one line.assistantfinalHoney keeps.`"""

from __future__ import annotations

import re

from .events import Answer, Flowing, Reasoning
from .lexer import TextReader
from .quotes import QUOTE_MARKS, Quotes
from .router import Router
from .spellings import Stripped
from .turn import Turn

_WORD = "assistantfinal"
_FRONTS = "|".join(_WORD[:size] for size in range(1, len(_WORD) + 1))
_STOPS = ".!?…。！？"
_CLOSERS = "\"')”’*"
_AFTER_A_SENTENCE = rf"(?:(?<=[{_STOPS}])|(?<=[{_STOPS}][{_CLOSERS}]))"
# What follows the word is the answer, unless it goes on as code or prose about that word would.
_HEADER = re.compile(rf"{_AFTER_A_SENTENCE}{_WORD}(?=[^\s_.,;:)=])")
_MAY_BECOME_ONE = re.compile(rf"{_AFTER_A_SENTENCE}(?:{_FRONTS})\Z")
_LOOK_BEHIND = 2

# For a piece of text on its own, where what came before it is not known.
DOUBTFUL = re.compile(rf"{_WORD}|(?<![^{_STOPS}{_CLOSERS}])(?:{_FRONTS})\Z")


class LateFinal:
    """Passes text to the reader of the answer, until that word shows it to have been reasoning."""

    __slots__ = ("_before", "_held", "_is_searching", "_quotes", "_reader", "_turn")

    def __init__(self, turn: Turn, answer: TextReader) -> None:
        self._turn = turn
        self._reader = answer
        self._is_searching = True
        self._quotes = Quotes("answer")
        self._before = ""  # the last characters that were passed on
        self._held = ""

    @property
    def router(self) -> Router | None:
        return self._reader.router

    @property
    def flowing(self) -> Flowing | None:
        return None if self._held else self._reader.flowing

    def feed(self, text: str) -> None:
        if self._is_searching:
            self._search(self._before + self._held + text, len(self._before))
        else:
            self._reader.feed(text)

    def flush(self) -> None:
        self._reader.feed(self._held)
        self._held = ""
        self._reader.flush()

    def _search(self, text: str, start: int) -> None:
        """What stands before `start` has been passed on."""
        self._held = ""
        marker_at = text.find("<|")  # from there on, the markers are plainly not stripped
        self._is_searching = marker_at < 0
        scanned = start
        for found in _HEADER.finditer(text, start, len(text) if marker_at < 0 else marker_at + 1):
            self._quotes.add(text[scanned : found.start()])
            scanned = found.start()
            if not self._is_quoted(found):
                self._begin_answer(text[start:scanned], text[scanned:])
                return
        partial = _MAY_BECOME_ONE.search(text, max(len(text) - len(_WORD), start)) if self._is_searching else None
        end = partial.start() if partial else len(text)
        self._quotes.add(text[scanned:end])
        self._before = text[:end][-_LOOK_BEHIND:]
        self._held = text[end:]
        self._reader.feed(text[start:end])

    def _is_quoted(self, word: re.Match[str]) -> bool:
        before = word.string[word.start() - 1]
        is_between_marks = before in QUOTE_MARKS and word.string.startswith(before, word.end())
        return is_between_marks or bool(self._quotes.open_before_marker())

    def _begin_answer(self, reasoning: str, rest: str) -> None:
        turn = self._turn
        self._is_searching = False
        self._reader.flush()
        if turn.answer_size:
            turn.say(Answer, reasoning)  # its start has gone out as the answer, and cannot be taken back
        else:
            turn.say_message(Reasoning, reasoning)
        self._reader = Stripped(Router(turn), at_start=True)
        self._reader.feed(rest)
