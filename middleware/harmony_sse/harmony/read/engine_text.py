"""Reads a turn from an engine's own deltas: two text fields, and the calls that it has parsed."""

from __future__ import annotations

import re
from enum import Enum, auto

from ...repairs import Repair
from ..call import Call
from ..events import Answer, CallDelta, Delta, Destination, HeldArguments, Reasoning, Text
from ..grammar.header import opens_with_header
from ..grammar.lexer import Lexer
from ..grammar.router import Router
from ..markers import CHANNELS
from ..turn import Turn
from .engine_calls import EngineCalls
from .parsed_text import HeadlessAnswer, ParsedAnswer, ParsedReasoning, TextReader
from .spellings import DOUBTFUL, LateFinal, Stripped, Tagged, as_lost_call, opens_with_bare_call, spelling_of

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
    """One text field of an engine's reply. How it opens decides how the rest is read."""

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
    def is_rewritten(self) -> bool:
        """Whether the field has proved to hold markers or tags, so that its events cannot keep their bytes."""
        return self.router is not None or isinstance(self._reader, Tagged)

    @property
    def is_holding(self) -> bool:
        return self._reader is None or self._reader.is_holding

    @property
    def destination(self) -> Destination | None:
        """Where text with no marker in it would go at once, if anywhere."""
        if self._reader is None or self._reader.is_holding:
            return None
        if router := self._reader.router:
            return router.destination
        return self._kind if self._turn.takes_text else None

    @property
    def doubtful(self) -> re.Pattern[str] | None:
        """What finds the text that would be held, though it has no marker."""
        return DOUBTFUL if isinstance(self._reader, LateFinal) else None

    @property
    def is_undecided(self) -> bool:
        """Whether text is held that will most likely go out unchanged."""
        if self._reader is None:
            return bool(self._opening)
        return not self.is_rewritten and (self._reader.is_holding or not self._turn.takes_text)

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
    def __init__(self, router: Router) -> None:
        super().__init__(router, router.turn.settings.max_held_chars)
        self.router = router


class EngineText:
    def __init__(self, turn: Turn, expected: Content) -> None:
        self._turn = turn
        self._expected = expected  # until the engine shows more of itself
        self._in_reasoning = False
        self._is_gathering = False  # the last delta was part of a call that will go out whole
        self._reasoning: Field | None = None
        self._content: Field | None = None
        self._calls: EngineCalls | None = None

    @property
    def has_calls(self) -> bool:
        return self._calls is not None

    @property
    def is_rewritten(self) -> bool:
        return any(field.is_rewritten for field in (self._reasoning, self._content) if field)

    @property
    def is_undecided(self) -> bool:
        """Whether text is held that will most likely go out unchanged."""
        if self._is_gathering:
            return False
        if self._content and self._content.is_undecided:
            return True
        return self._reasoning is not None and self._reasoning.is_undecided

    @property
    def is_in_reasoning(self) -> bool:
        """Whether that is the field that the engine last wrote."""
        return self._in_reasoning

    @property
    def doubtful(self) -> re.Pattern[str] | None:
        return self._content.doubtful if self._content else None

    @property
    def routers(self) -> list[Router]:
        return [field.router for field in self._fields() if field.router]

    def destination_of(self, delta: Delta) -> Destination | None:
        """What more plain deltas like this one would become, if that is certain."""
        if delta.calls:
            return HeldArguments if self._calls and self._calls.holds(delta.calls[0]) else None
        field = self._content if delta.content else self._reasoning
        return field.destination if field and delta.has_text else None

    def read(self, delta: Delta) -> None:
        self._is_gathering = bool(delta.calls) and delta.is_plain and not self._turn.tools.streams
        if self._calls and (delta.reasoning.strip() or delta.content.strip()):
            self._calls.before_text()
        if delta.ids and self._expected is Content.ANY_SPELLING:
            self._expected = Content.MAYBE_RAW
        if delta.reasoning:
            self._read_reasoning(delta.reasoning)
        if delta.content:
            self._read_content(delta.content)
        for call in delta.calls:
            is_unordered = call.whole and bool(delta.content)
            self._engine_calls(is_unordered=is_unordered).feed(call)

    def flush(self) -> None:
        """Place the text that was held in case more followed."""
        for field in self._fields():
            field.flush()
        if self._calls:
            self._calls.flush()

    def finish_calls(self, *, suspect: bool) -> None:
        if self._calls:
            self._calls.finish(suspect=suspect)

    def forget(self) -> None:
        """Token ids take over from the beginning, before any of this text has gone out."""
        self._reasoning = None
        self._content = None

    def continue_raw(self, router: Router, *, stripped: bool) -> None:
        """The content carries on from token ids, which `router` has read."""
        self._content = Field.continuing(router, stripped=stripped)

    def continue_parsed(self) -> None:
        self._expected = Content.PARSED

    def adopt_call(self, call: Call, first: CallDelta) -> None:
        self._engine_calls(is_unordered=False).adopt(call, first)

    def _fields(self) -> list[Field]:
        return [field for field in (self._reasoning, self._content) if field]

    def _read_reasoning(self, text: str) -> None:
        if self._reasoning is None:
            self._reasoning = Field(self._turn, Reasoning, Content.PARSED)
            if self._expected is not Content.RAW:
                self._expected = Content.PARSED
        self._in_reasoning = True
        self._reasoning.feed(text)

    def _read_content(self, text: str) -> None:
        if self._in_reasoning:
            self._leave_reasoning()
        if self._content is None:
            self._content = Field(self._turn, Answer, self._expected)
        self._content.feed(text)

    def _leave_reasoning(self) -> None:
        self._in_reasoning = False
        if self._reasoning and self._reasoning.is_undecided:
            self._reasoning.flush()
        if not self._turn.answered:
            self._turn.go_on()

    def _engine_calls(self, *, is_unordered: bool) -> EngineCalls:
        """`is_unordered`: the call stands beside content in an unstreamed message, so no end comes before it."""
        if self._calls is None:
            self._end_text()
            self._calls = EngineCalls(self._turn)
            if is_unordered and self._content and self._content.router:
                self._turn.go_on()
        return self._calls

    def _end_text(self) -> None:
        """The engine delivers the next message itself, so what was undecided here was reasoning."""
        self.flush()
        for router in self.routers:
            call = router.open_call
            if call and not call.is_complete:
                router.give_up_call()  # it is the start of the call that the engine has parsed
                self._turn.forget_call(call)
            router.finish(natural=False, suspect=True)
