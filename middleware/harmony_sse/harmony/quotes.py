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
_STRUCTURE = re.compile(r'["{}\[\]]')
_STRING_BODY = re.compile(r'(?:[^"\\]++|\\.)*+', re.DOTALL)
_MARKDOWN = re.compile(r"[`~\n](?:(?<=`)`*+|(?<=~)~*+|)")  # a run, or a line end; opening with a set is far faster
_RUN = re.compile("[`~]")
_INK = re.compile(r"\S")
_AFTER_A_STRING = ",:]})<"


class Verdict(NamedTuple):
    closed: bool  # False: the quote broke off, as a code span does at the end of its line
    at: int


class JsonScanner:
    __slots__ = ("_depth", "_escaped", "open", "seen", "value_end")

    def __init__(self) -> None:
        self.open = False  # inside a string
        self.seen = 0
        self.value_end: int | None = None  # just past the bracket that closed the first value
        self._depth = 0
        self._escaped = False

    def scan(self, text: str) -> None:
        at = 0
        while at < len(text):
            if self.open:
                verdict = self._read_string(text, at, len(text))
                at = verdict.at if verdict else len(text)
            elif found := _STRUCTURE.search(text, at):
                at = found.end()
                if found[0] == '"':
                    self.open = True
                elif found[0] in "{[":
                    self._depth += 1
                else:
                    self._depth -= 1
                    if self._depth == 0 and self.value_end is None:
                        self.value_end = self.seen + at
            else:
                break
        self.seen += len(text)

    def watch(self, text: str, start: int, end: int) -> Verdict | None:
        """Read on until the open string closes."""
        return self._read_string(text, start, end)

    def _read_string(self, text: str, start: int, end: int) -> Verdict | None:
        if start >= end:
            return None
        body = _STRING_BODY.match(text, start + self._escaped, end)
        at = body.end() if body else end
        self._escaped = at < end and text[at] == "\\"
        if at >= end or self._escaped:
            return None
        self.open = False
        return Verdict(True, at + 1)

    def pause(self) -> bool:
        """A marker or the end of the turn comes next. Returns whether that closed the quote."""
        return False

    def forget(self) -> None:
        self.open = self._escaped = False


class ArgumentsScanner(JsonScanner):
    """A model may break off inside a string and start the call again. Then the next quote mark closes nothing."""

    __slots__ = ("_has_quote",)

    def __init__(self) -> None:
        super().__init__()
        self._has_quote = False  # the string seems to have closed

    def watch(self, text: str, start: int, end: int) -> Verdict | None:
        if not self._has_quote:
            verdict = super().watch(text, start, end)
            if verdict is None:
                return None
            self._has_quote = True
            start = verdict.at
        following = _INK.search(text, start, end)
        return Verdict(following[0] in _AFTER_A_STRING, start) if following else None

    def pause(self) -> bool:
        return self._has_quote


class MarkdownScanner:
    __slots__ = ("_blank", "_closing", "_fence", "_fences", "_opening", "_run", "_span")

    def __init__(self, fences: bool) -> None:
        self._fences = fences
        self._run = ""  # backticks or tildes whose end has not been seen yet
        self._span = self._fence = ""  # the run that opened one
        self._blank = True  # only spaces so far on this line
        self._opening = self._closing = False  # this line opened the fence, or may close it

    @property
    def open(self) -> bool:
        return bool(self._span or self._fence)

    def scan(self, text: str) -> None:
        self._read(text, 0, len(text), watching=False)

    def watch(self, text: str, start: int, end: int) -> Verdict | None:
        """Read on until the open span or fence ends."""
        return self._read(text, start, end, watching=True)

    def pause(self) -> bool:
        """A marker or the end of the turn comes next. Returns whether that closed the quote."""
        was_open = self.open
        self._end_run()
        self._ink("<")
        return was_open and not self.open

    def forget(self) -> None:
        self._span = self._fence = ""

    def _read(self, text: str, at: int, end: int, watching: bool) -> Verdict | None:
        while at < end:
            found = _MARKDOWN.search(text, at, end)
            token, start = (found[0], found.start()) if found else ("", end)
            if self._run and (start > at or token[:1] != self._run[0]):
                self._end_run()
            if (self._blank or self._closing) and (ink := _INK.search(text, at, start)):
                self._ink(ink[0])
            if watching and not self.open:
                return Verdict(True, at)
            at = start + len(token)
            if token == "\n":
                broken = bool(self._span)
                self._end_line()
                if watching and not self.open:
                    return Verdict(not broken, start)
                at = _skip_plain_lines(text, at, end)
            else:
                self._run = (self._run + token)[:_LONGEST_RUN]
        return None

    def _ink(self, first: str) -> None:
        if self._closing and first == "<":  # a marker straight after the closing fence
            self._fence = ""
        self._blank = self._closing = False

    def _end_line(self) -> None:
        if self._closing:
            self._fence = ""
        self._span, self._blank, self._opening, self._closing = "", True, False, False

    def _end_run(self) -> None:
        run, self._run = self._run, ""
        if not run:
            return
        if self._fence:
            if self._opening and run[0] == self._fence[0] == "`":
                self._fence = ""  # ```this``` was a span
            self._closing = bool(self._fence) and self._blank and run.startswith(self._fence)
        elif self._span:
            self._span = "" if run == self._span else self._span
        elif self._fences and self._blank and len(run) >= 3:
            self._fence, self._opening = run, True
        elif run[0] == "`":
            self._span = run
        self._blank = False


def _skip_plain_lines(text: str, at: int, end: int) -> int:
    """Whole lines with no backtick or tilde change nothing."""
    found = _RUN.search(text, at, end)
    return max(at, text.rfind("\n", at, found.start() if found else end) + 1)


Scanner = JsonScanner | MarkdownScanner


class Quotes:
    """The scanners for one body, chosen by its style and its first character."""

    __slots__ = ("_scanners", "_style", "_unread")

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
        text, self._unread = self._unread, ""
        if not self._scanners and (first := _INK.search(text)):
            is_json = first[0] in "{[" and self._style != "reasoning"
            if self._style == "arguments":
                self._scanners.append(ArgumentsScanner())
            elif is_json:
                self._scanners.append(JsonScanner())
            # Otherwise a backtick in each of two calls would quote the markers between them.
            if not (is_json and self._style == "arguments"):
                self._scanners.append(MarkdownScanner(fences=self._style == "answer"))
        for scanner in self._scanners:
            scanner.scan(text)
