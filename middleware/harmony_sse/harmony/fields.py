"""One text field of an engine's reply. How it opens decides how the rest is read."""

from __future__ import annotations

from typing import Protocol

from ..repairs import Repair
from .events import Answer, Reasoning, Text
from .header import opens_with_header
from .lexer import Lexer
from .markers import CHANNELS, END, TERMINATORS, Suffixes
from .parsed_reasoning import ParsedReasoning
from .router import Router
from .spellings import Stripped, Tagged, spelling_of
from .turn import Turn

_SOON = 32  # characters
_TERMINATOR_AT_END = Suffixes(TERMINATORS, whole=True)


class Reader(Protocol):
    @property
    def flowing(self) -> Text | None:
        """Where text with no marker in it would go at once, if anywhere."""

    def feed(self, text: str) -> None: ...

    def flush(self) -> None:
        """Place the text that was held in case more followed."""


class Field:
    __slots__ = ("_inner", "_kind", "_opening", "_raw", "_reader", "_router", "_turn", "spellings")

    def __init__(self, turn: Turn, kind: Text, *, spellings: bool = False, raw: bool = False) -> None:
        """`raw`: no engine has parsed this text, however it opens."""
        self.spellings = spellings
        self._turn = turn
        self._kind = kind
        self._raw = raw
        self._opening = ""
        self._reader: Reader | None = None
        self._router: Router | None = None
        self._inner: ParsedReasoning | Field | None = None  # may find Harmony further on

    @property
    def router(self) -> Router | None:
        """Set once the field has proved to hold Harmony."""
        return self._inner.router if self._inner else self._router

    @property
    def flowing(self) -> Text | None:
        return self._reader.flowing if self._reader else None

    @property
    def wavering(self) -> bool:
        """Whether text is held that will most likely go out unchanged."""
        if self._reader is None:
            return bool(self._opening)
        return self._reader.flowing is None and self.router is None and not isinstance(self._reader, Tagged)

    def feed(self, text: str) -> None:
        if self._reader:
            self._reader.feed(text)
        else:
            self._opening += text
            self._decide(last=False)

    def flush(self) -> None:
        if self._opening:
            self._decide(last=True)
        if self._reader:
            self._reader.flush()

    def _decide(self, last: bool) -> None:
        turn, text = self._turn, self._opening
        spelling = spelling_of(text) if self.spellings else "plain"
        header = opens_with_header(text)
        if self._raw and self.spellings and header is False and text.startswith(CHANNELS):
            # Raw output begins in a header, so the word is no prose. It is stripped unless a marker soon follows.
            front = text[:_SOON]
            spelling = "plain" if "<|" in front else "stripped" if len(front) == _SOON or last else None
        if spelling == "stripped":
            self._router = Router(turn)
            self._reader = Stripped(self._router)
        elif spelling == "tags":
            self._inner = Field(turn, Answer)
            self._reader = Tagged(turn, self._inner)
        elif (spelling is None or header is None) and not header and not last:
            return
        elif header or self._raw:
            if not self._raw:
                turn.repairs.add(Repair.LEAKED_HARMONY)
            self._router = Router(turn, reasoning_field=self._kind is Reasoning)
            self._reader = Lexer(self._router, turn.settings.max_held_chars)
        elif self._kind is Reasoning:
            self._reader = self._inner = ParsedReasoning(turn)
        else:
            self._reader = _ParsedAnswer(turn)
        self._opening = ""
        self._reader.feed(text)


class _ParsedAnswer:
    """The engine's own answer: only a terminator at its very end is removed."""

    __slots__ = ("_held", "_turn")

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._held = ""
        turn.begin_text(Answer)

    @property
    def flowing(self) -> Text | None:
        return None if self._held or self._turn.called or self._turn.ended else Answer

    def feed(self, text: str) -> None:
        if self._held or "<" in text:
            text = self._held + text
            at = _TERMINATOR_AT_END.start(text)
            text, self._held = text[:at], text[at:]
        self._turn.say(Answer, text)

    def flush(self) -> None:
        held, self._held = self._held, ""
        if held in TERMINATORS:
            self._turn.repairs.add(Repair.TRAILING_TERMINATOR)
            self._turn.sealed |= not self._turn.called
            self._turn.in_preamble = held == END  # which also closes a preamble
        else:
            self._turn.say(Answer, held)
