"""Reads a header as a bag of words."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from .markers import CHANNEL, CHANNELS, CONSTRAIN, HEADER_MARKERS, HEADER_WORDS, MARKER, MARKERS, PATIENCE, START
from .tools import NAMESPACE, Tools

# A marker, and the text up to the next one.
Segment = tuple[str, str]

_WORDS = "|".join(HEADER_WORDS)
# Header words can be glued together, as they are where markers were lost.
_KNOWN = re.compile(rf"(?:{_WORDS})(?=(?:{_WORDS})*(?:to=|\W|\Z))")
_MISSPELT = re.compile(r"(?i:analysis|commentary|final)|(?i:analy|commen)[a-z]*|(?i:fina)[a-z]?\b")
_SPACE = re.compile(r"\s*")
_NAME = re.compile(r"[^\s{]*")
_STRAY = re.compile(r"\{.*|[^\s{]+", re.DOTALL)
_OTHER_ROLES = ("user", "system", "developer", "tool")
_OPENING_WORD = re.compile(rf"{_WORDS}|(?:to=|functions[./])[^\s<{{]*")
_OPENING_WORDS = (*HEADER_WORDS, "to=", "functions.", "functions/")
_SURE_RECIPIENT = re.compile(r"to=functions[./]")


class _Word(NamedTuple):
    # "name" is a tool's name with no `to=`; "junk" is glued to the end of a channel.
    kind: Literal["role", "channel", "type", "to", "name", "stray", "junk"]
    value: str
    start: int
    end: int


@dataclass(slots=True)
class Header:
    channel: str | None = None
    recipient: str | None = None  # a clean tool name
    other_role: bool = False  # it is not the assistant that speaks
    irregular: bool = False
    scraps: str = ""  # prose that is no part of the body
    body: str = ""  # what stands in the header, but belongs after <|message|>
    recipients: list[str] = field(default_factory=list)


def read_header(segments: Sequence[Segment], tools: Tools, *, closed: bool, after_call: bool) -> Header:
    """`closed` says that <|message|> came. Without it, the body begins inside the segments."""
    rows = [list(_words(marker, text, tools)) for marker, text in segments]
    header = Header(other_role=_is_other_role(segments, rows, after_call))
    if closed:
        _read_closed(header, segments, rows, tools)
    else:
        _read_open(header, segments, rows, tools)
    declared = [name for name in header.recipients if name in tools.names]
    header.recipient = next(reversed(declared or header.recipients), None)
    if header.recipient and "{" in header.body and not closed:
        before, brace, after = header.body.partition("{")
        header.scraps, header.body = f"{header.scraps} {before}".strip(), brace + after
    return header


def _read_closed(header: Header, segments: Sequence[Segment], rows: list[list[_Word]], tools: Tools) -> None:
    strays = [word.value for row in rows for word in row if word.kind == "stray"]
    header.body = next((text for text in strays if text.startswith("{")), "")
    prose = len(strays) > 2 or sum(map(len, strays)) > 24
    channels: list[str] = []
    for (marker, text), row in zip(segments, rows, strict=True):
        first_stray = next((word.start for word in row if word.kind == "stray"), len(text))
        for word in row:
            # In "analysis of the final step", `final` is prose, and must not make reasoning the answer.
            if word.kind == "channel" and not (prose and word.start > first_stray and channels):
                channels.append(word.value)
                header.irregular |= marker != CHANNEL or text[word.start : word.end] != word.value
            _note_recipient(header, word, tools)
            header.irregular |= word.kind in ("name", "junk")
        if prose and first_stray < len(text):
            header.scraps = f"{header.scraps} {text[first_stray:]}".strip()
    header.channel = channels[-1] if channels else None
    recipients = sum(word.kind == "to" for row in rows for word in row)
    markers = [marker for marker, _ in segments]
    repeats = len(set(markers)) < len(markers)
    header.irregular |= bool(strays) or len(channels) != 1 or recipients > 1 or repeats


def _read_open(header: Header, segments: Sequence[Segment], rows: list[list[_Word]], tools: Tools) -> None:
    for (marker, text), row in zip(segments, rows, strict=True):
        end, labelled = 0, False
        for word in _leading_words(text, row):
            end = word.end
            if word.kind == "channel":
                header.channel = word.value
            labelled |= word.kind in ("channel", "to", "name")
            _note_recipient(header, word, tools)
        if labelled and marker != CONSTRAIN:
            header.scraps, header.body = f"{header.scraps} {header.body}".strip(), ""
        header.body += text[end:].removeprefix(" ")


def _leading_words(text: str, row: list[_Word]) -> Iterator[_Word]:
    """The header words before a body. Prose may begin with such words too, so few count after a channel."""
    channel = None
    for word in row:
        if word.kind == "stray" or (channel == "final" and word.kind != "to"):
            return
        if word.kind == "junk" and any(char.isalnum() for char in word.value):
            return
        if channel and word.kind in ("role", "channel") and word.value != channel:
            return
        if channel and word.kind == "type" and text[word.end :].strip()[:1] not in ("", "{"):
            return
        channel = word.value if word.kind == "channel" else channel
        channel = "commentary" if word.kind == "to" and channel == "final" else channel
        yield word


def _note_recipient(header: Header, word: _Word, tools: Tools) -> None:
    if word.kind in ("to", "name") and (name := tools.clean(word.value)):
        header.recipients.append(name)
        header.irregular |= name != NAMESPACE.sub("", word.value, count=1)


def _is_other_role(segments: Sequence[Segment], rows: list[list[_Word]], after_call: bool) -> bool:
    speakers = [row[0] for (marker, _), row in zip(segments, rows, strict=True) if marker == START and row]
    if not speakers or speakers[-1].kind not in ("stray", "name"):
        return False
    speaker = speakers[-1]
    recipients = [word.value for row in rows for word in row if word.kind == "to"]
    if speaker.value in _OTHER_ROLES or recipients == ["assistant"]:
        return True
    if speaker.kind == "name":
        return after_call  # there it is the tool's invented result, not a second call
    return bool(NAMESPACE.match(speaker.value))


def _words(marker: str, text: str, tools: Tools) -> Iterator[_Word]:
    at, first, leading = 0, True, marker != CONSTRAIN
    while (at := _skip_space(text, at)) < len(text):
        word = _word(text, at, tools, first, leading)
        yield word
        at, first, leading = word.end, False, leading and word.kind == "role"
        if word.kind == "channel" and text[at : at + 1].strip() not in ("", "{"):
            glued = _word(text, at, tools, first=False, leading=False)
            if glued.kind == "stray":
                yield glued._replace(kind="junk")
                at = glued.end


def _word(text: str, at: int, tools: Tools, first: bool, leading: bool) -> _Word:
    if text.startswith("to=", at):
        start = _skip_space(text, at + 3)
        end = _name_end(text, start, tools)
        if start > at + 3 and not (NAMESPACE.match(text, start) or text[start:end] in tools.names):
            start = end = at + 3
        return _Word("to", text[start:end], at, end)
    if first:
        end = _name_end(text, at, tools)
        name = text[at:end]
        if name not in HEADER_WORDS and name not in _OTHER_ROLES and tools.clean(name) in tools.names:
            return _Word("name", name, at, end)
    if known := _KNOWN.match(text, at):
        value = known[0]
        kind = "role" if value == "assistant" else "channel" if value in CHANNELS else "type"
        return _Word(kind, value, at, known.end())  # type: ignore[arg-type]
    if leading and text.startswith("assistant", at) and _MISSPELT.match(text, at + 9):
        return _Word("role", "assistant", at, at + 9)
    if leading and (misspelt := _MISSPELT.match(text, at)):
        channel = next(name for name in CHANNELS if name[0] == misspelt[0][0].lower())
        return _Word("channel", channel, at, misspelt.end())
    stray = _STRAY.match(text, at)
    end = stray.end() if stray else len(text)
    return _Word("stray", text[at:end], at, end)


def _name_end(text: str, at: int, tools: Tools) -> int:
    """A name ends at a space, unless it is a declared name with spaces in it."""
    namespace = NAMESPACE.match(text, at)
    start = namespace.end() if namespace else at
    ends = [_token_end(text, start)]
    if ends[0] < len(text):
        for name in tools.names:
            if " " in name and text.startswith(name, start):
                end = _token_end(text, start + len(name))
                ends.append(end if tools.clean(text[start:end]) == name else 0)
    return max(ends)


def _token_end(text: str, at: int) -> int:
    found = _NAME.match(text, at)
    return found.end() if found else at


def _skip_space(text: str, at: int) -> int:
    found = _SPACE.match(text, at)
    return found.end() if found else at


def opens_with_header(text: str) -> bool | None:
    """Whether text begins with a header, whole or with its front eaten. None: too early to say."""
    text, at = text[:PATIENCE], 0
    unknown = None if len(text) < PATIENCE else False
    while (at := _skip_space(text, at)) < len(text):
        if _SURE_RECIPIENT.match(text, at):
            line, newline, _ = text[at:].partition("\n")
            return any(marker in line for marker in HEADER_MARKERS) or (False if newline else unknown)
        found = MARKER.match(text, at) or _OPENING_WORD.match(text, at)
        if not found:
            rest = text[at:]
            return unknown if any(word.startswith(rest) for word in (*MARKERS, *_OPENING_WORDS)) else False
        if found[0] in HEADER_MARKERS:
            return True
        at = found.end()
    return unknown


def is_cut_word(text: str) -> bool:
    """Whether text is what remains of a header word or marker that was cut off."""
    return any(word.startswith(text.strip()) for word in (*MARKERS, *_OPENING_WORDS))


def late_word(marker: str, body: str) -> str | None:
    """The word for a marker that has none, if it is glued to the front of the body. None: too early to say."""
    for word in CHANNELS if marker == CHANNEL else ("json",):
        if word.startswith(body):
            return None
        if body.startswith(word):
            after = body[len(word)]
            return word if after in "{[" or (marker == CHANNEL and after.isupper()) else ""
    return ""
