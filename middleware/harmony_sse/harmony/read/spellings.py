"""Harmony as some providers respell it: with its markers stripped, or with tags around the reasoning."""

from __future__ import annotations

import re
from typing import Literal

from ...repairs import Repair
from ..events import Answer, Reasoning
from ..grammar.lexer import Lexer
from ..grammar.router import Router
from ..markers import CHANNEL, CHANNELS, MESSAGE, PATIENCE, START, Suffixes
from ..quotes import QUOTE_MARKS, Quotes
from ..tools import Tools
from ..turn import Turn
from .parsed_text import TextReader

_TAGS = {"<think>": "</think>", "<reasoning>": "</reasoning>"}
_PARTIAL_CLOSE = Suffixes(_TAGS.values())
_HEADERS = (*(f"assistant{channel}" for channel in CHANNELS), "assistant to=", "assistantto=", "commentary to=")
_HEADER = re.compile("|".join(_HEADERS))
_PARTIAL_HEADER = Suffixes(_HEADERS)
_AFTER_CHANNEL = (" to=", " json{", "json{", " code{", "code{")
_LOOKAHEAD = max(map(len, _AFTER_CHANNEL))
_SURE_OPENINGS = (*(f"assistant{channel}" for channel in CHANNELS), "commentary to=")
_OPENINGS = (*_TAGS, *_SURE_OPENINGS, "analysis", "final")
# `final`, and then what no word or file name goes on with: bold text, a heading, a table or a number.
_FINAL = re.compile(r"final(?:\*\*|#{1,6} |\| |\d{1,30}(?:[.,]\d{1,30}){0,6}\s)")
_FINAL_SO_FAR = re.compile(r"final(?:\*|#{1,6}|\||\d[\d.,]{0,220})")
_OPENING_QUOTES = ('"', "'", "“", "‘")
_BARE_CALL = re.compile(r"\s*(?:assistant\s*)?(?:(?:analysis|commentary)\s*)?to=(functions\.[^{<\n]+)\{")
_LOST_CALL = re.compile(r"\s*assistant(?: ?(?:commentary|json|code))+ ?(?=\{)")
_LATE_WORD = "assistantfinal"
_FRONTS = "|".join(_LATE_WORD[:size] for size in range(1, len(_LATE_WORD) + 1))
_STOPS = ".!?…。！？"
_CLOSERS = "\"')”’*"
_AFTER_A_SENTENCE = rf"(?:(?<=[{_STOPS}])|(?<=[{_STOPS}][{_CLOSERS}]))"
# What follows the word is the answer, unless it goes on as code or prose about that word would.
_LATE_HEADER = re.compile(rf"{_AFTER_A_SENTENCE}{_LATE_WORD}(?=[^\s_.,;:)=])")
_PARTIAL_LATE_HEADER = re.compile(rf"{_AFTER_A_SENTENCE}(?:{_FRONTS})\Z")
_LOOK_BEHIND = 2

# For a piece of text on its own, where what came before it is not known.
DOUBTFUL = re.compile(rf"{_LATE_WORD}|(?<![^{_STOPS}{_CLOSERS}])(?:{_FRONTS})\Z")


def spelling_of(text: str, *, last: bool = True) -> Literal["stripped", "tags", "plain"] | None:
    """How an answer that opens with `text` is spelled. None: too early to say, unless the text is the `last`."""
    if text.startswith(tuple(_TAGS)):
        return "tags"
    if _opens_stripped(text, last):
        return "stripped"
    may_become_one = any(word.startswith(text) for word in _OPENINGS) or _FINAL_SO_FAR.fullmatch(text)
    return None if may_become_one and not last else "plain"


def _opens_stripped(text: str, last: bool) -> bool:
    if text.startswith(_SURE_OPENINGS):
        return True
    if text.startswith("analysis"):
        return _opens_a_sentence(text.removeprefix("analysis")[:1])
    front = text[:PATIENCE]
    if last:
        front += " "  # the end of the text ends a heading's mark or a number, as a space does
    return bool(_FINAL.match(front))


def _opens_a_sentence(char: str) -> bool:
    if char.isalnum():
        return not char.islower()
    return char in _OPENING_QUOTES


def opens_with_bare_call(text: str, tools: Tools) -> bool:
    """Whether the text opens with the header of a declared call, less every marker, and then its arguments."""
    found = _BARE_CALL.match(text, 0, PATIENCE)
    return found is not None and tools.declares(tools.clean(found[1]))


def as_lost_call(text: str, tools: Tools) -> str | None:
    """The text with its markers, where it opens with header words that name no tool, glued to a JSON object."""
    found = _LOST_CALL.match(text, 0, PATIENCE)
    if found is None or not tools.expects_calls:
        return None
    return f"{CHANNEL}commentary{MESSAGE}{text[found.end() :]}"


class Stripped:
    """Puts the markers back into `analysisThey ask…assistantfinalIt is…`."""

    is_holding = True  # any word may begin a header

    def __init__(self, router: Router, *, at_start: bool) -> None:
        self.router = router
        self._lexer = Lexer(router, router.turn.settings.max_held_chars)
        self._held = ""
        self._lacks_role = at_start  # the prompt held it
        router.turn.repairs.add(Repair.STRIPPED_MARKERS)

    def feed(self, text: str) -> None:
        if self._lacks_role:
            self._lacks_role = False
            text = "assistant" + text.lstrip().removeprefix("assistant")
        self._split(self._held + text, last=False)

    def flush(self) -> None:
        self._split(self._held, last=True)
        self._lexer.flush()

    def _split(self, text: str, last: bool) -> None:
        at = 0
        while found := _HEADER.search(text, at):
            self._lexer.feed(text[at : found.start()])
            ahead = text[found.end() : found.end() + _LOOKAHEAD]
            if not last and _header_may_go_on(ahead):
                self._held = text[found.start() :]
                return
            used = self._read_header(found[0], ahead)
            at = found.end() + used
        end = len(text) if last else _PARTIAL_HEADER.start(text, at)
        self._lexer.feed(text[at:end])
        self._held = text[end:]

    def _read_header(self, words: str, ahead: str) -> int:
        """Returns how much of what lies ahead belonged to the header."""
        router = self.router
        quotes = router.quotes()
        if quotes and quotes.in_string():
            self._lexer.feed(words)
            return 0
        self._lexer.flush()
        router.end_message()
        router.marker(START)
        router.marker(CHANNEL)
        router.text(words.removeprefix("assistant"))
        if words.endswith("to=") or ahead.startswith(" to="):
            return 0  # the router finds where the arguments begin
        router.marker(MESSAGE)
        return ahead.index("{") if ahead.startswith(_AFTER_CHANNEL) else 0


def _header_may_go_on(ahead: str) -> bool:
    """Whether more text could turn what follows a channel into a recipient or a content type."""
    return any(word != ahead and word.startswith(ahead) for word in _AFTER_CHANNEL)


class Tagged:
    """Reasoning in one or more pairs of tags, and then the answer."""

    def __init__(self, turn: Turn, answer: TextReader) -> None:
        self._turn = turn
        self._answer = answer
        self._opening_tag = ""  # the one that the text began with
        self._closing_tag = ""  # set while inside a pair
        self._held = ""
        self._answering = False
        turn.repairs.add(Repair.REASONING_TAGS)
        turn.begin_text(Reasoning)

    @property
    def router(self) -> Router | None:
        return self._answer.router

    @property
    def is_holding(self) -> bool:
        return not self._answering or self._answer.is_holding

    def feed(self, text: str) -> None:
        text = self._held + text
        self._held = ""
        if not self._opening_tag:
            self._opening_tag = next(tag for tag in _TAGS if text.startswith(tag))
        tag = self._opening_tag
        at = 0
        while not self._answering:
            if self._closing_tag:
                end = text.find(self._closing_tag, at)
                if end < 0:
                    self._say_all_but_a_partial_tag(text, at)
                    return
                self._turn.say(Reasoning, text[at:end])
                at = end + len(self._closing_tag)
                self._closing_tag = ""
            elif text.startswith(tag, at):
                at += len(tag)
                self._closing_tag = _TAGS[tag]
            elif tag.startswith(text[at : at + len(tag)]):
                self._held = text[at:]  # it may become another opening tag
                return
            else:
                self._answering = True
        self._answer.feed(text[at:])

    def flush(self) -> None:
        held = self._held
        self._held = ""
        if self._closing_tag:
            self._turn.say(Reasoning, held)
        elif held:
            self._answering = True
            self._answer.feed(held)
        self._answer.flush()

    def _say_all_but_a_partial_tag(self, text: str, start: int) -> None:
        end = _PARTIAL_CLOSE.start(text, start)
        self._turn.say(Reasoning, text[start:end])
        self._held = text[end:]


class LateFinal:
    """For stripped text with no opening word, `We need one line.assistantfinalHoney keeps.` It passes text to the
    reader of the answer, until that word shows it to have been reasoning."""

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
    def is_holding(self) -> bool:
        return bool(self._held) or self._reader.is_holding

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
        for found in _LATE_HEADER.finditer(text, start, len(text) if marker_at < 0 else marker_at + 1):
            self._quotes.add(text[scanned : found.start()])
            scanned = found.start()
            if not self._is_quoted(found):
                self._begin_answer(text[start:scanned], text[scanned:])
                return
        partial = (
            _PARTIAL_LATE_HEADER.search(text, max(len(text) - len(_LATE_WORD), start)) if self._is_searching else None
        )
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
