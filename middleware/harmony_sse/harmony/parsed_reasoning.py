"""Reasoning that an engine has parsed. It is searched only for an unquoted `final` header."""

from __future__ import annotations

from ..repairs import Repair
from .events import Flowing, Reasoning
from .header import Header, Segment, opens_with_header, read_header
from .lexer import Lexer
from .markers import END, MARKER_ROOM, MESSAGE, PATIENCE, START, TERMINATORS
from .quotes import Quotes
from .router import Router
from .turn import Turn


class ParsedReasoning:
    __slots__ = ("_lexer", "_search")

    def __init__(self, turn: Turn) -> None:
        self._search = _Search(turn)
        self._lexer = Lexer(self._search, turn.settings.max_held_chars)
        turn.begin_text(Reasoning)

    @property
    def router(self) -> Router | None:
        return self._search.router

    @property
    def flowing(self) -> Flowing | None:
        return self._lexer.flowing

    def feed(self, text: str) -> None:
        self._lexer.feed(text)

    def flush(self) -> None:
        self._lexer.flush()
        self._search.give_up()


class _Search:
    """Holds markers while they may be a `final` header, and hands over to a router once they are."""

    __slots__ = ("_before", "_candidate", "_quotes", "_turn", "router")

    def __init__(self, turn: Turn) -> None:
        self.router: Router | None = None
        self._turn = turn
        self._candidate: list[Segment] = []
        self._before = " "  # the last two characters of reasoning
        self._quotes = Quotes("answer")  # a transcript in a fence must not start the answer either

    @property
    def flowing(self) -> Flowing | None:
        if self.router:
            return self.router.flowing
        return Reasoning if self._turn.takes_text and not self._candidate else None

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
