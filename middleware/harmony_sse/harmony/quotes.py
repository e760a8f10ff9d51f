"""Whether a body is, at its present end, inside a code span, a code fence or a JSON string.

A scanner reads each character once. To learn whether an open quote will ever close, the lexer
reads ahead with a copy of the scanner.
"""

from __future__ import annotations

import copy
import re
from typing import Literal, NamedTuple

QUOTE_MARKS = "\"'`"
Style = Literal["reasoning", "answer", "arguments"]

_BATCH = 1024  # scanning many characters at once costs far less than scanning each delta
_LONGEST_RUN = 64  # longer runs of backticks count as this long
_SHORTEST_FENCE = 3
_STRUCTURE = re.compile(r'["{}\[\]]')
_STRING_BODY = re.compile(r'(?:[^"\\]++|\\.)*+', re.DOTALL)
_MARKDOWN = re.compile(r"[`~\n](?:(?<=`)`*+|(?<=~)~*+|)")  # a run, or a line end; opening with a set is far faster
_RUN = re.compile("[`~]")
_VISIBLE = re.compile(r"\S")
_AFTER_A_STRING = ",:]})<"


class QuoteEnd(NamedTuple):
    closed: bool  # False: the quote broke off, as a code span does at the end of its line
    at: int


class JsonScanner:
    def __init__(self) -> None:
        self.open = False  # inside a string
        self.seen = 0
        self.value_end: int | None = None  # just past the bracket that closed the first value
        self._depth = 0
        self._escaped = False  # the last text ended in a backslash, which takes the next character

    def scan(self, text: str) -> None:
        at = 0
        while at < len(text):
            if self.open:
                ending = self._read_string(text, at, len(text))
                at = ending.at if ending else len(text)
            elif found := _STRUCTURE.search(text, at):
                at = found.end()
                if found[0] == '"':
                    self.open = True
                elif found[0] in "{[":
                    self._depth += 1
                else:
                    self._close_bracket(self.seen + at)
            else:
                break
        self.seen += len(text)

    def watch(self, text: str, start: int, end: int) -> QuoteEnd | None:
        """Read on until the open string closes."""
        return self._read_string(text, start, end)

    def _close_bracket(self, end: int) -> None:
        self._depth -= 1
        if self._depth == 0 and self.value_end is None:
            self.value_end = end

    def _read_string(self, text: str, start: int, end: int) -> QuoteEnd | None:
        if start >= end:
            return None
        if self._escaped:
            start += 1
        body = _STRING_BODY.match(text, start, end)
        at = body.end() if body else end
        self._escaped = at < end and text[at] == "\\"
        if at >= end or self._escaped:
            return None
        self.open = False
        return QuoteEnd(closed=True, at=at + 1)

    def pause(self) -> bool:
        """A marker or the end of the turn comes next. Returns whether that closed the quote."""
        return False

    def forget(self) -> None:
        self.open = False
        self._escaped = False


class ArgumentsScanner(JsonScanner):
    """A model may break off inside a string and start the call again. Then the next quote mark closes nothing."""

    def __init__(self) -> None:
        super().__init__()
        self._has_quote = False  # the string seems to have closed

    def watch(self, text: str, start: int, end: int) -> QuoteEnd | None:
        if not self._has_quote:
            ending = super().watch(text, start, end)
            if ending is None:
                return None
            self._has_quote = True
            start = ending.at
        following = _VISIBLE.search(text, start, end)
        if not following:
            return None
        return QuoteEnd(closed=following[0] in _AFTER_A_STRING, at=start)

    def pause(self) -> bool:
        return self._has_quote


class MarkdownScanner:
    def __init__(self, fences: bool) -> None:
        self._allows_fences = fences
        self._run = ""  # backticks or tildes whose end has not been seen yet
        self._span = ""  # the run that opened the code span
        self._fence = ""  # the run that opened the fence
        self._line_is_blank = True  # so far
        self._line_opened_fence = False
        self._line_may_close = False  # so far it holds only a run that matches the fence

    @property
    def open(self) -> bool:
        return bool(self._span or self._fence)

    def scan(self, text: str) -> None:
        self._read(text, 0, len(text), watching=False)

    def watch(self, text: str, start: int, end: int) -> QuoteEnd | None:
        """Read on until the open span or fence ends."""
        return self._read(text, start, end, watching=True)

    def pause(self) -> bool:
        """A marker or the end of the turn comes next. Returns whether that closed the quote."""
        was_open = self.open
        self._end_run()
        self._note_visible("<")
        return was_open and not self.open

    def forget(self) -> None:
        self._span = ""
        self._fence = ""

    def _read(self, text: str, at: int, end: int, watching: bool) -> QuoteEnd | None:
        """Each round reads some plain text, and then a token: a run, a line end, or nothing where the text ends."""
        while at < end:
            found = _MARKDOWN.search(text, at, end)
            token = found[0] if found else ""
            token_start = found.start() if found else end
            if self._run or self._line_is_blank or self._line_may_close:
                self._read_plain(text, at, token_start, token)
            if watching and not self.open:
                return QuoteEnd(closed=True, at=at)
            at = token_start + len(token)
            if token != "\n":
                self._run = (self._run + token)[:_LONGEST_RUN]
                continue
            breaks_a_span = bool(self._span)
            self._end_line()
            if watching and not self.open:
                return QuoteEnd(closed=not breaks_a_span, at=token_start)
            at = _skip_plain_lines(text, at, end)
        return None

    def _read_plain(self, text: str, start: int, end: int, next_token: str) -> None:
        """The text before a token, which may be empty."""
        run_goes_on = start == end and next_token[:1] == self._run[:1]
        if not run_goes_on:
            self._end_run()
        if visible := _VISIBLE.search(text, start, end):
            self._note_visible(visible[0])

    def _note_visible(self, char: str) -> None:
        if self._line_may_close and char == "<":  # a marker straight after the closing fence
            self._fence = ""
        self._line_is_blank = False
        self._line_may_close = False

    def _end_line(self) -> None:
        if self._line_may_close:
            self._fence = ""
        self._span = ""
        self._line_is_blank = True
        self._line_opened_fence = False
        self._line_may_close = False

    def _end_run(self) -> None:
        run = self._run
        if not run:
            return
        self._run = ""
        if self._fence:
            self._end_run_in_fence(run)
        elif not self._span:
            self._open_quote(run)
        elif run == self._span:
            self._span = ""
        self._line_is_blank = False

    def _end_run_in_fence(self, run: str) -> None:
        both_are_backticks = run[0] == "`" and self._fence[0] == "`"
        if self._line_opened_fence and both_are_backticks:
            self._fence = ""  # ```this``` was a span
            self._line_may_close = False
        else:
            self._line_may_close = self._line_is_blank and run.startswith(self._fence)

    def _open_quote(self, run: str) -> None:
        if self._allows_fences and self._line_is_blank and len(run) >= _SHORTEST_FENCE:
            self._fence = run
            self._line_opened_fence = True
        elif run[0] == "`":
            self._span = run


def _skip_plain_lines(text: str, at: int, end: int) -> int:
    """Whole lines with no backtick or tilde change nothing."""
    found = _RUN.search(text, at, end)
    plain_end = found.start() if found else end
    last_newline = text.rfind("\n", at, plain_end)
    return max(at, last_newline + 1)


Scanner = JsonScanner | MarkdownScanner


class Quotes:
    """The scanners for one body, chosen by its style and its first character."""

    def __init__(self, style: Style, text: str = "") -> None:
        self._style = style
        self._scanners: list[Scanner] = []
        self._unread = text

    def add(self, text: str) -> None:
        self._unread += text
        if len(self._unread) > _BATCH:
            self._catch_up()

    def open_before_marker(self) -> list[Scanner]:
        """Copies of the scanners that are inside a quote, given that a marker comes next."""
        self._catch_up()
        for scanner in self._scanners:
            scanner.pause()
        return [copy.copy(scanner) for scanner in self._scanners if scanner.open]

    def in_string(self) -> bool:
        self._catch_up()
        return any(isinstance(scanner, JsonScanner) and scanner.open for scanner in self._scanners)

    def forget(self) -> None:
        """The open quotes never closed, so they were none."""
        for scanner in self._scanners:
            scanner.forget()

    def _catch_up(self) -> None:
        text = self._unread
        self._unread = ""
        if not self._scanners and (first := _VISIBLE.search(text)):
            self._scanners = _scanners_for(self._style, first[0])
        for scanner in self._scanners:
            scanner.scan(text)


def _scanners_for(style: Style, first_char: str) -> list[Scanner]:
    is_json = first_char in "{["
    if style == "reasoning":
        return [MarkdownScanner(fences=False)]
    if style == "answer":
        markdown = MarkdownScanner(fences=True)
        return [JsonScanner(), markdown] if is_json else [markdown]
    if is_json:
        # No Markdown, or a backtick in each of two calls would quote the markers between them.
        return [ArgumentsScanner()]
    return [ArgumentsScanner(), MarkdownScanner(fences=False)]
