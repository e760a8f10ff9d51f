"""Reasoning and content that an engine has parsed. They stay as they are, unless Harmony turns up in them."""

from __future__ import annotations

import re
from typing import Protocol

from ...repairs import Repair
from ..events import Answer, Reasoning
from ..grammar.header import Header, Segment, opens_with_header, read_header
from ..grammar.lexer import Lexer
from ..grammar.router import Router
from ..markers import CHANNEL, END, MARKER, MARKER_ROOM, MESSAGE, PATIENCE, START, TERMINATORS, Suffixes
from ..quotes import Quotes
from ..tools import Tools
from ..turn import Turn

_TERMINATOR_AT_END = Suffixes(TERMINATORS, whole=True)
_BOUNDARY = f"{END}{START}assistant"
_OPEN_HEADER = re.compile(r"(?= ?to=|<\|channel\|>)(?:[^<\n]|<\|(?:channel|constrain)\|>)+")
_WHOLE_HEADER = re.compile(_OPEN_HEADER.pattern + re.escape(MESSAGE))
_TEXT_AFTER_THE_END = re.compile(r"<\|(?:call|return)\|>(?:\s|<\|(?:end|call|return|endoftext)\|>)*+.")


class TextReader(Protocol):
    """One way to read the text of a field."""

    @property
    def router(self) -> Router | None:
        """Set once the text has proved to hold Harmony."""

    @property
    def is_holding(self) -> bool:
        """Whether some text has no place yet."""

    def feed(self, text: str) -> None: ...

    def flush(self) -> None:
        """Place the text that was held in case more followed."""


class ParsedAnswer:
    """Only a terminator at its very end is removed."""

    router: Router | None = None

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._held = ""
        turn.begin_text(Answer)

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def feed(self, text: str) -> None:
        if self._held or "<" in text:
            text = self._held + text
            at = _TERMINATOR_AT_END.start(text)
            self._held = text[at:]
            text = text[:at]
        self._turn.say(Answer, text)

    def take_held(self) -> str:
        held = self._held
        self._held = ""
        return held

    def flush(self) -> None:
        held = self.take_held()
        if held not in TERMINATORS:
            self._turn.say(Answer, held)
            return
        self._turn.repairs.add(Repair.TRAILING_TERMINATOR)
        if not self._turn.has_call:
            self._turn.seal(maybe_preamble=held == END)


class HeadlessAnswer:
    """From an engine that has sent no reasoning, it may be a raw turn whose first header the model left out.

    A boundary between two messages is the sign of that, and so is the header of a declared call. But an answer
    may also mention either, so all that follows it waits for the end of the turn.
    """

    def __init__(self, turn: Turn) -> None:
        self.router: Router | None = None
        self._turn = turn
        self._answer = ParsedAnswer(turn)
        self._search = _BoundarySearch(turn.tools)
        self._lexer = Lexer(self._search, turn.settings.max_held_chars)
        self._rest: Lexer | ParsedAnswer | None = None  # reads all the rest, once it is decided

    @property
    def is_holding(self) -> bool:
        if self._rest:
            return self._rest.is_holding
        return bool(self._search.size) or self._lexer.is_holding or self._answer.is_holding

    def feed(self, text: str) -> None:
        if self._rest:
            self._rest.feed(text)
            return
        self._lexer.feed(text)
        search = self._search
        if search.size > self._turn.settings.max_held_chars or search.lacks_a_header:
            self._decide()
        elif self._turn.answer_size or not search.size:
            self._answer.feed(search.take_opening())

    def flush(self) -> None:
        if not self._rest:
            self._lexer.flush()
            self._decide()
        reader = self._rest or self._answer
        reader.flush()

    def _decide(self) -> None:
        unread = self._lexer.take_held()
        opening = self._answer.take_held() + self._search.take_opening()
        rest = self._search.take_rest() + unread
        if not _is_raw(rest, self._turn.tools):
            self._rest = self._answer
            self._answer.feed(opening + rest)
            return
        if self._turn.answer_size:
            # Its start has gone out as the answer, and cannot be taken back.
            self._turn.say(Answer, _without_terminator(opening))
            opening = ""
        self._turn.repairs.add(Repair.LEAKED_HARMONY)
        self.router = Router(self._turn)
        self._rest = Lexer(self.router, self._turn.settings.max_held_chars)
        self._rest.feed(opening + rest)


class _BoundarySearch:
    """Splits text into its opening, and the rest from the first unquoted boundary on."""

    def __init__(self, tools: Tools) -> None:
        self._tools = tools
        self.size = 0  # of the rest
        self._opening: list[str] = []
        self._rest: list[str] = []
        self._front = ""  # of the rest: enough to hold a header
        self._quotes = Quotes("answer")

    @property
    def lacks_a_header(self) -> bool:
        return len(self._front) == PATIENCE and not _has_header(self._front, self._tools)

    def quotes(self) -> Quotes | None:
        is_past_boundary = self._front.startswith(_BOUNDARY) or _opens_with_a_call(self._front, self._tools)
        return None if is_past_boundary else self._quotes

    def text(self, text: str) -> None:
        self._quotes.add(text)
        self._add(text)

    def marker(self, marker: str) -> None:
        self._add(marker)
        may_begin_one = marker == END or (marker == CHANNEL and self._tools.offered)
        if may_begin_one and not self._rest:
            self._opening.pop()  # the marker itself, which may begin a boundary
            self._extend_rest(marker)

    def take_opening(self) -> str:
        opening = "".join(self._opening)
        self._opening = []
        return opening

    def take_rest(self) -> str:
        rest = "".join(self._rest)
        self._rest = []
        self._front = ""
        self.size = 0
        return rest

    def _add(self, text: str) -> None:
        if self._rest and self._may_be_boundary(self._front + text[:PATIENCE]):
            self._extend_rest(text)
            return
        if self._rest:
            self._opening.append(self.take_rest())
        self._opening.append(text)

    def _may_be_boundary(self, front: str) -> bool:
        if not front.startswith(CHANNEL):
            return front.startswith(_BOUNDARY) or _BOUNDARY.startswith(front)
        is_open = len(front) < PATIENCE and _OPEN_HEADER.fullmatch(front) is not None
        return is_open or _opens_with_a_call(front, self._tools)

    def _extend_rest(self, text: str) -> None:
        self._rest.append(text)
        self._front = (self._front + text[:PATIENCE])[:PATIENCE]
        self.size += len(text)


def _without_terminator(text: str) -> str:
    at = _TERMINATOR_AT_END.start(text)
    return text[:at] if text[at:] in TERMINATORS else text


def _opens_with_a_call(rest: str, tools: Tools) -> bool:
    header = _WHOLE_HEADER.match(rest, 0, PATIENCE)
    if header is None:
        return False
    words = header[0].removesuffix(MESSAGE)
    segments = list(zip(MARKER.findall(words), MARKER.split(words)[1:], strict=True))
    return tools.declares(read_header(segments, tools, closed=True, after_call=False).recipient)


def _has_header(rest: str, tools: Tools) -> bool:
    if rest.startswith(_BOUNDARY):
        return bool(_WHOLE_HEADER.match(rest, len(_BOUNDARY), PATIENCE))
    return _opens_with_a_call(rest, tools)


def _is_raw(rest: str, tools: Tools) -> bool:
    return _has_header(rest, tools) and not _TEXT_AFTER_THE_END.search(rest)


class ParsedReasoning:
    def __init__(self, turn: Turn) -> None:
        self._search = _FinalSearch(turn)
        self._lexer = Lexer(self._search, turn.settings.max_held_chars)
        turn.begin_text(Reasoning)

    @property
    def router(self) -> Router | None:
        return self._search.router

    @property
    def is_holding(self) -> bool:
        return self._lexer.is_holding or self._search.has_candidate

    def feed(self, text: str) -> None:
        self._lexer.feed(text)

    def flush(self) -> None:
        self._lexer.flush()
        self._search.give_up()


class _FinalSearch:
    """Holds markers while they may be a `final` header, and hands over to a router once they are."""

    def __init__(self, turn: Turn) -> None:
        self.router: Router | None = None
        self._turn = turn
        self._candidate: list[Segment] = []
        self._before = " "  # the last two characters of reasoning
        self._quotes = Quotes("answer")  # a transcript in a fence must not start the answer either

    @property
    def has_candidate(self) -> bool:
        return bool(self._candidate)

    def quotes(self) -> Quotes | None:
        return self.router.quotes() if self.router else self._quotes

    def text(self, text: str) -> None:
        if self.router:
            self.router.text(text)
            return
        self._quotes.add(text)
        if not self._candidate:
            self._say(text)
            return
        marker, words = self._candidate[-1]
        self._candidate[-1] = (marker, words + text)
        if opens_with_header(words + text) is not None:
            self.give_up()

    def marker(self, marker: str) -> None:
        if self.router:
            self.router.marker(marker)
            return
        is_too_long = len(self._candidate) * MARKER_ROOM > PATIENCE
        if self._candidate and (marker in TERMINATORS or is_too_long):
            self.give_up()
            self.marker(marker)
            return
        self._candidate.append((marker, ""))
        if marker == MESSAGE:
            header = self._header(closed=True)
            is_for_the_user = not header.recipient and not header.other_role
            self._settle(is_final=header.channel == "final" and is_for_the_user)

    def give_up(self) -> None:
        """No <|message|> came. A header that follows the end of a message counts all the same."""
        if not self._candidate:
            return
        first_marker, _ = self._candidate[0]
        last_marker, _ = self._candidate[-1]
        begins_a_message = first_marker in (START, END) and last_marker not in TERMINATORS
        header = self._header(closed=False)
        has_answer = header.channel == "final" and bool(header.body)
        self._settle(is_final=begins_a_message and has_answer)

    def _header(self, closed: bool) -> Header:
        return read_header(self._candidate, self._turn.tools, closed=closed, after_call=False)

    def _settle(self, *, is_final: bool) -> None:
        candidate = self._candidate
        self._candidate = []
        if is_final and not self._follows_opening_quote():
            self._begin_answer(candidate)
        else:
            self._say("".join(marker + text for marker, text in candidate))

    def _follows_opening_quote(self) -> bool:
        return self._before[-1] in "\"'" and self._before[0] in " \n\t([{:="

    def _begin_answer(self, header: list[Segment]) -> None:
        self._turn.repairs.add(Repair.ANSWER_IN_REASONING)
        self.router = Router(self._turn, reasoning_field=True)
        for marker, text in header:
            if marker not in TERMINATORS:
                self.router.marker(marker)
            self.router.text(text)

    def _say(self, text: str) -> None:
        self._before = (self._before + text[-2:])[-2:]
        self._turn.say(Reasoning, text)
