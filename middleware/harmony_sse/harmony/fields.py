"""One text field of an engine's reply. How it opens decides how the rest is read."""

from __future__ import annotations

import re
from enum import Enum, auto

from ..repairs import Repair
from .events import Answer, Flowing, Reasoning, Text
from .header import opens_with_header
from .late_final import DOUBTFUL, LateFinal
from .lexer import Lexer, TextReader
from .markers import CHANNELS
from .parsed_answer import HeadlessAnswer, ParsedAnswer
from .parsed_reasoning import ParsedReasoning
from .router import Router
from .spellings import Stripped, Tagged, as_lost_call, opens_with_bare_call, spelling_of
from .turn import Turn

_SOON = 32  # characters
_HEADLESS_OPENINGS = (" to=", "…", " …")  # how real turns with no opening header begin


class Content(Enum):
    """What is known of a field before its text comes."""

    PARSED = auto()  # the engine has shown that it parses, by sending reasoning
    MAYBE_RAW = auto()  # it has not
    ANY_SPELLING = auto()  # it has not, and has sent no ids, and the model is gpt-oss by its name
    RAW = auto()  # no engine has parsed it, however it opens


class _Opening(Enum):
    UNKNOWN = auto()  # it is too early to say
    HEADER = auto()
    STRIPPED = auto()
    TAGS = auto()
    PLAIN = auto()


_OPENING_OF = {"stripped": _Opening.STRIPPED, "tags": _Opening.TAGS, "plain": _Opening.PLAIN, None: _Opening.UNKNOWN}


class Field:
    __slots__ = ("_content", "_kind", "_opening", "_reader", "_turn")

    def __init__(self, turn: Turn, kind: Text, content: Content, reader: TextReader | None = None) -> None:
        self._turn = turn
        self._kind = kind
        self._content = content
        self._opening = ""
        self._reader = reader

    @classmethod
    def continuing(cls, router: Router, *, stripped: bool) -> Field:
        """Raw content that goes on where `router` is."""
        router.watch_quotes()
        reader = Stripped(router, at_start=False) if stripped else _Raw(router)
        return cls(router.turn, Answer, Content.RAW, reader)

    @property
    def router(self) -> Router | None:
        """Set once the field has proved to hold Harmony."""
        return self._reader.router if self._reader else None

    @property
    def flowing(self) -> Flowing | None:
        return self._reader.flowing if self._reader else None

    @property
    def doubtful(self) -> re.Pattern[str] | None:
        """What finds the text that would not flow, though it has no marker."""
        return DOUBTFUL if isinstance(self._reader, LateFinal) else None

    @property
    def is_undecided(self) -> bool:
        """Whether text is held that will most likely go out unchanged."""
        if self._reader is None:
            return bool(self._opening)
        if self._reader.router or self._reader.flowing:
            return False
        return not isinstance(self._reader, Tagged)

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

    def _decide(self, *, last: bool) -> None:
        text = self._opening
        if self._kind is Answer and (with_markers := as_lost_call(text, self._turn.tools)):
            self._turn.repairs.add(Repair.STRIPPED_MARKERS)
            text = with_markers
        opening = self._how_it_opens(text, last)
        if opening is _Opening.UNKNOWN and not last:
            return
        self._opening = ""
        self._reader = self._reader_for(opening)
        self._reader.feed(text)

    def _how_it_opens(self, text: str, last: bool) -> _Opening:
        """The same for every chunking: a rule gives way to a later one only once it cannot apply."""
        may_be_headless = self._content is not Content.PARSED
        if may_be_headless and text.startswith(_HEADLESS_OPENINGS):
            return _Opening.HEADER
        if self._kind is Answer and opens_with_bare_call(text, self._turn.tools):
            return _Opening.STRIPPED
        header = opens_with_header(text)
        spelling = self._spelling(text, header, last)
        if spelling in (_Opening.STRIPPED, _Opening.TAGS):
            return spelling
        if header:
            return _Opening.HEADER
        return _Opening.UNKNOWN if header is None else spelling

    def _spelling(self, text: str, header: bool | None, last: bool) -> _Opening:
        if self._content not in (Content.RAW, Content.ANY_SPELLING):
            return _Opening.PLAIN
        spelling = spelling_of(text, last=last)
        begins_in_a_header = self._content is Content.RAW and header is False and text.startswith(CHANNELS)
        if begins_in_a_header and spelling == "plain":
            return _opening_at_channel(text, last)
        return _OPENING_OF[spelling]

    def _reader_for(self, opening: _Opening) -> TextReader:
        turn = self._turn
        if opening is _Opening.STRIPPED:
            return Stripped(Router(turn), at_start=True)
        if opening is _Opening.TAGS:
            return Tagged(turn, Field(turn, Answer, Content.PARSED))
        if self._content is Content.RAW:
            return _Raw(Router(turn))
        if opening is _Opening.HEADER:
            turn.repairs.add(Repair.LEAKED_HARMONY)
            return _Raw(Router(turn, reasoning_field=self._kind is Reasoning))
        if self._kind is Reasoning:
            return ParsedReasoning(turn)
        if self._content is Content.PARSED:
            return ParsedAnswer(turn)
        answer = HeadlessAnswer(turn)
        return LateFinal(turn, answer) if self._content is Content.ANY_SPELLING else answer


def _opening_at_channel(text: str, last: bool) -> _Opening:
    """In raw output a channel's name is no prose. The text is stripped, unless a marker soon follows."""
    front = text[:_SOON]
    if "<|" in front:
        return _Opening.PLAIN
    if len(front) < _SOON and not last:
        return _Opening.UNKNOWN
    return _Opening.STRIPPED


class _Raw(Lexer):
    __slots__ = ("router",)

    def __init__(self, router: Router) -> None:
        super().__init__(router, router.turn.settings.max_held_chars)
        self.router = router
