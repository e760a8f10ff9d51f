"""Reads a header as a bag of words."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

from ..markers import (
    CHANNEL,
    CHANNELS,
    CONSTRAIN,
    HEADER_MARKERS,
    HEADER_WORDS,
    MARKER,
    MARKERS,
    OTHER_ROLES,
    PATIENCE,
    START,
)
from ..tools import NAMESPACE, Tools

# A marker, and the text up to the next one.
Segment = tuple[str, str]

_WORDS = "|".join(HEADER_WORDS)
# Header words can be glued together, as they are where markers were lost.
_KNOWN = re.compile(rf"(?:{_WORDS})(?=(?:{_WORDS})*(?:to=|\W|\Z))")
_MISSPELT = re.compile(r"(?i:analysis|commentary|final)|(?i:analy|commen)[a-z]*|(?i:fina)[a-z]?\b")
_SPACE = re.compile(r"\s*")
_NAME = re.compile(r"[^\s{]*")
_STRAY = re.compile(r"\{.*|[^\s{]+", re.DOTALL)
_CONTENT_TYPE = re.compile(r"[A-Za-z][\w+/-]{0,31}\s*(?=\{|\Z)", re.ASCII)
_BEFORE_ARGUMENTS = re.compile(r"\s*(?:json|code)?\s*(?:\{|\Z)")
_OPENING_WORD = re.compile(rf"{_WORDS}|(?:to=|functions[./])[^\s<{{]*")
_OPENING_WORDS = (*HEADER_WORDS, "to=", "functions.", "functions/")
_SURE_RECIPIENT = re.compile(r"to=functions[./]")

# Stray words beyond either limit are prose, and not a damaged header word.
_MAX_STRAY_WORDS = 2
_MAX_STRAY_CHARS = 24

# "name" is a tool's name directly after a marker, and "mention" one in its namespace anywhere else.
# "junk" is glued to the end of a channel, or is a channel in the place of a content type.
_Kind = Literal["role", "channel", "type", "to", "name", "mention", "stray", "junk"]


class _Word(NamedTuple):
    kind: _Kind
    value: str
    start: int
    end: int


class _Part(NamedTuple):
    """A segment, with its text cut into words."""

    marker: str
    text: str
    words: list[_Word]


@dataclass(frozen=True, slots=True)
class Header:
    channel: str | None = None
    recipient: str | None = None  # a clean tool name
    other_role: bool = False  # it is not the assistant that speaks
    irregular: bool = False
    prose: str = ""  # what stands in the header, and is no part of the body
    body: str = ""  # what stands in the header, but belongs after <|message|>

    @property
    def begins_answer(self) -> bool:
        return self.channel == "final" and not self.recipient


# Nearly every header is one of these, which need no reading.
_USUAL: dict[tuple[Segment, ...], Header] = {
    (*role, (CHANNEL, channel)): Header(channel) for channel in CHANNELS for role in ((), ((START, "assistant"),))
}


def read_header(segments: Sequence[Segment], tools: Tools, *, closed: bool, after_call: bool) -> Header:
    """`closed` says that <|message|> came. Without it, the body begins inside the segments."""
    is_usual = closed and not after_call and tools.names.isdisjoint(HEADER_WORDS)
    if is_usual and (usual := _USUAL.get(tuple(segments))):
        return usual
    parts = [_Part(marker, text, _split_words(marker, text, tools)) for marker, text in segments]
    parts = _without_channels_as_types(parts)
    other_role = _is_other_role(parts, after_call)
    if closed:
        return _read_closed(parts, tools, other_role)
    return _read_open(parts, tools, other_role)


def _without_channels_as_types(parts: list[_Part]) -> list[_Part]:
    """A channel directly after <|constrain|> counts only where no other is named."""
    changed = [_with_channel_as_junk(part) if part.marker == CONSTRAIN else part for part in parts]
    return changed if _values(_all_words(changed), "channel") else parts


def _with_channel_as_junk(part: _Part) -> _Part:
    if not part.words or part.words[0].kind != "channel":
        return part
    first, *others = part.words
    return part._replace(words=[first._replace(kind="junk"), *others])


# A header that <|message|> closed


def _read_closed(parts: list[_Part], tools: Tools, other_role: bool) -> Header:
    words = _all_words(parts)
    strays = _values(words, "stray")
    has_prose = len(strays) > _MAX_STRAY_WORDS or sum(map(len, strays)) > _MAX_STRAY_CHARS
    if has_prose or _has_a_short_body(parts):
        parts = [_with_mentions_as_prose(part) for part in parts]
        words = _all_words(parts)
        has_prose = has_prose or len(_values(words, "stray")) > len(strays)
    return Header(
        channel=_channel_meant(_closed_channel(parts, has_prose), words, tools),
        recipient=_recipient(words, tools),
        other_role=other_role,
        irregular=not _is_well_formed(parts) or _has_damaged_recipient(words, tools),
        prose=_closed_prose(parts) if has_prose else "",
        body=next((stray for stray in strays if stray.startswith("{")), ""),
    )


def _has_a_short_body(parts: list[_Part]) -> bool:
    """Whether stray words stand before another channel's marker, as a message with no <|message|> does."""
    return any(_values(part.words, "stray") and later.marker == CHANNEL for part, later in pairwise(parts))


def _with_mentions_as_prose(part: _Part) -> _Part:
    """Reasoning speaks of tools that it does not call."""
    if not _values(part.words, "stray"):
        return part
    return part._replace(words=[word._replace(kind="stray") if word.kind == "mention" else word for word in part.words])


def _closed_channel(parts: list[_Part], has_prose: bool) -> str | None:
    """The last channel that is named."""
    channel = None
    for part in parts:
        prose_start = _first_stray(part) if has_prose else len(part.text)
        for word in part.words:
            # In "analysis of the final step", `final` is prose, and must not make reasoning the answer.
            is_prose = channel is not None and word.start > prose_start
            if word.kind == "channel" and not is_prose:
                channel = word.value
    return channel


def _closed_prose(parts: list[_Part]) -> str:
    prose = ""
    for part in parts:
        prose = _join(prose, part.text[_first_stray(part) :])
    return prose


def _first_stray(part: _Part) -> int:
    """Where the first stray word begins; the text's length where there is none."""
    return next((word.start for word in part.words if word.kind == "stray"), len(part.text))


def _is_well_formed(parts: list[_Part]) -> bool:
    markers = {part.marker for part in parts}
    if len(markers) < len(parts):
        return False
    kinds = [word.kind for word in _all_words(parts)]
    if any(kind in ("name", "mention", "stray", "junk") for kind in kinds):
        return False
    if kinds.count("channel") != 1 or kinds.count("to") > 1:
        return False
    return any(_has_proper_channel(part) for part in parts)


def _has_proper_channel(part: _Part) -> bool:
    """Whether a channel is named after its own marker, and spelt correctly."""
    if part.marker != CHANNEL:
        return False
    return any(word.kind == "channel" and word.value == part.text[word.start : word.end] for word in part.words)


# A header that runs into its body


def _read_open(parts: list[_Part], tools: Tools, other_role: bool) -> Header:
    words: list[_Word] = []
    prose = ""
    body = ""
    for part in parts:
        leading = list(_leading_words(part))
        words += leading
        has_label = any(word.kind in ("channel", "to", "name", "mention") for word in leading)
        if has_label and part.marker != CONSTRAIN:
            # The header goes on, so the text before this part was not the body.
            prose = _join(prose, body)
            body = ""
        body_start = leading[-1].end if leading else 0
        body += part.text[body_start:].removeprefix(" ")

    recipient = _recipient(words, tools)
    if recipient and "{" in body:
        arguments_start = body.index("{")
        prose = _join(prose, body[:arguments_start])
        body = body[arguments_start:]

    channels = _values(words, "channel")
    return Header(
        channel=_channel_meant(channels[-1] if channels else None, words, tools),
        recipient=recipient,
        other_role=other_role,
        irregular=_has_damaged_recipient(words, tools),
        prose=prose,
        body=body,
    )


def _leading_words(part: _Part) -> Iterator[_Word]:
    """The header words before a body."""
    channel = None
    for word in part.words:
        if _begins_body(word, part.text, channel):
            return
        yield word
        if word.kind == "channel":
            channel = word.value
        elif word.kind == "to" and channel == "final":
            channel = "commentary"  # it is a call, so a content type may follow


def _begins_body(word: _Word, text: str, channel: str | None) -> bool:
    """Prose may begin with header words too, so few of them count after a channel."""
    if word.kind == "stray":
        return True
    if word.kind == "mention" and not _BEFORE_ARGUMENTS.match(text, word.end):
        return True
    if channel is None:
        return False
    if channel == "final":
        return word.kind != "to"
    if word.kind == "junk":
        return any(char.isalnum() for char in word.value)
    if word.kind in ("role", "channel"):
        return word.value != channel
    if word.kind == "type":
        following = text[word.end :].lstrip()
        return following[:1] not in ("", "{")
    return False


# Who speaks, and to whom


def _channel_meant(named: str | None, words: list[_Word], tools: Tools) -> str | None:
    """`to=final` is that channel. Only a later `analysis` overrules it, as reasoning must not become the answer."""
    is_final = False
    for word in words:
        if word.kind == "to" and tools.means_final(word.value):
            is_final = True
        elif (word.kind, word.value) == ("channel", "analysis"):
            is_final = False
    return "final" if is_final else named


def _recipient(words: list[_Word], tools: Tools) -> str | None:
    """The last declared tool that is named, or else the last name of any kind."""
    names = [name for _, name in _named_tools(words, tools)]
    declared = [name for name in names if name in tools.names]
    candidates = declared or names
    return candidates[-1] if candidates else None


def _has_damaged_recipient(words: list[_Word], tools: Tools) -> bool:
    """Whether more than its namespace had to be taken off a name, or it is the channel `final`."""
    if any(map(tools.means_final, _values(words, "to"))):
        return True
    named = _named_tools(words, tools)
    return any(NAMESPACE.sub("", written, count=1) not in (name, tools.as_shown(name)) for written, name in named)


def _named_tools(words: list[_Word], tools: Tools) -> Iterator[tuple[str, str]]:
    """Each tool's name as it was written, and as a client should see it."""
    for word in words:
        if word.kind in ("to", "name", "mention") and (name := tools.clean(word.value)):
            yield word.value, name


def _is_other_role(parts: list[_Part], after_call: bool) -> bool:
    speakers = [part.words[0] for part in parts if part.marker == START and part.words]
    if not speakers:
        return False
    speaker = speakers[-1]
    if speaker.kind not in ("stray", "name"):
        return False
    recipients = _values(_all_words(parts), "to")
    if speaker.value in OTHER_ROLES or recipients == ["assistant"]:
        return True
    if speaker.kind == "name":
        return after_call  # there it is the tool's invented result, not a second call
    return bool(NAMESPACE.match(speaker.value))


def _all_words(parts: list[_Part]) -> list[_Word]:
    return [word for part in parts for word in part.words]


def _values(words: list[_Word], kind: _Kind) -> list[str]:
    return [word.value for word in words if word.kind == kind]


def _join(prose: str, more: str) -> str:
    return f"{prose} {more}".strip()


# From text to words


def _split_words(marker: str, text: str, tools: Tools) -> list[_Word]:
    words: list[_Word] = []
    expects_channel = marker != CONSTRAIN  # until a word other than a role has come
    at = _skip_space(text, 0)
    while at < len(text):
        word = _word_at(text, at, tools, is_first=not words, expects_channel=expects_channel)
        if marker == CONSTRAIN and not words and word.kind == "stray" and _CONTENT_TYPE.match(text, at):
            word = word._replace(kind="type")
        words.append(word)
        if word.kind != "role":
            expects_channel = False
        if word.kind == "channel" and (junk := _junk_at(text, word.end, tools)):
            words.append(junk)
        at = _skip_space(text, words[-1].end)
    return words


def _word_at(text: str, at: int, tools: Tools, *, is_first: bool, expects_channel: bool) -> _Word:
    if text.startswith("to=", at):
        return _recipient_at(text, at, tools)
    if is_first and (name := _tool_name_at(text, at, tools)):
        return name
    if known := _KNOWN.match(text, at):
        return _Word(_kind_of(known[0]), known[0], at, known.end())
    if expects_channel and (misspelt := _misspelt_word_at(text, at)):
        return misspelt
    if mention := _mention_at(text, at, tools):
        return mention
    stray = _STRAY.match(text, at)
    end = stray.end() if stray else len(text)
    return _Word("stray", text[at:end], at, end)


def _kind_of(header_word: str) -> _Kind:
    if header_word == "assistant":
        return "role"
    return "channel" if header_word in CHANNELS else "type"


def _recipient_at(text: str, at: int, tools: Tools) -> _Word:
    """After `to=` and a space, only what is plainly a tool's name counts as one."""
    after_sign = at + len("to=")
    start = _skip_space(text, after_sign)
    end = _name_end(text, start, tools)
    name = text[start:end]
    if start == after_sign or NAMESPACE.match(text, start) or name in tools.names:
        return _Word("to", name, at, end)
    return _Word("to", "", at, after_sign)


def _tool_name_at(text: str, at: int, tools: Tools) -> _Word | None:
    end = _name_end(text, at, tools)
    name = text[at:end]
    is_reserved = name in HEADER_WORDS or name in OTHER_ROLES
    if is_reserved or tools.clean(name) not in tools.names:
        return None
    return _Word("name", name, at, end)


def _mention_at(text: str, at: int, tools: Tools) -> _Word | None:
    """A word that ends in `functions.` and a declared name, whatever stands before that."""
    namespace = NAMESPACE.search(text, at, _token_end(text, at))
    if namespace is None:
        return None
    end = _name_end(text, namespace.start(), tools)
    name = text[namespace.start() : end]
    return _Word("mention", name, at, end) if tools.clean(name) in tools.names else None


def _misspelt_word_at(text: str, at: int) -> _Word | None:
    """A misspelt channel, or the role that one is glued to."""
    role_end = at + len("assistant")
    if text.startswith("assistant", at) and _MISSPELT.match(text, role_end):
        return _Word("role", "assistant", at, role_end)
    misspelt = _MISSPELT.match(text, at)
    if not misspelt:
        return None
    initial = text[at].lower()
    channel = next(name for name in CHANNELS if name[0] == initial)
    return _Word("channel", channel, at, misspelt.end())


def _junk_at(text: str, at: int, tools: Tools) -> _Word | None:
    """What is glued to the channel that ends at `at`, unless it is a header word or opens the arguments."""
    next_char = text[at : at + 1]
    if next_char.strip() in ("", "{"):
        return None
    word = _word_at(text, at, tools, is_first=False, expects_channel=False)
    return word._replace(kind="junk") if word.kind == "stray" else None


def _name_end(text: str, at: int, tools: Tools) -> int:
    """A name ends at a space, unless it is a declared name with spaces in it."""
    namespace = NAMESPACE.match(text, at)
    start = namespace.end() if namespace else at
    longest = _token_end(text, start)
    if longest == len(text):
        return longest
    for name in tools.names:
        if " " in name and text.startswith(name, start):
            end = _token_end(text, start + len(name))
            if tools.clean(text[start:end]) == name:
                longest = max(longest, end)
    return longest


def _token_end(text: str, at: int) -> int:
    found = _NAME.match(text, at)
    return found.end() if found else at


def _skip_space(text: str, at: int) -> int:
    found = _SPACE.match(text, at)
    return found.end() if found else at


# Text that may be the beginning of a header


def opens_with_header(text: str) -> bool | None:
    """Whether text begins with a header, whole or with its front eaten. None: too early to say."""
    verdict = _opens_with_header(text[:PATIENCE])
    if verdict is None and len(text) >= PATIENCE:
        return False
    return verdict


def _opens_with_header(text: str) -> bool | None:
    at = _skip_space(text, 0)
    while at < len(text):
        if _SURE_RECIPIENT.match(text, at):
            return _first_line_has_header_marker(text[at:])
        found = MARKER.match(text, at) or _OPENING_WORD.match(text, at)
        if not found:
            return None if _may_become_a_word(text[at:]) else False
        if found[0] in HEADER_MARKERS:
            return True
        at = _skip_space(text, found.end())
    return None


def _first_line_has_header_marker(text: str) -> bool | None:
    """None: it has none so far, and has not ended."""
    line, newline, _ = text.partition("\n")
    if any(marker in line for marker in HEADER_MARKERS):
        return True
    return False if newline else None


def _may_become_a_word(text: str) -> bool:
    return any(word.startswith(text) for word in (*MARKERS, *_OPENING_WORDS))


def is_cut_word(text: str) -> bool:
    """Whether text is what remains of a header word or marker that was cut off."""
    return _may_become_a_word(text.strip())


def late_word(marker: str, body: str) -> str | None:
    """The word for a marker that has none, if it is glued to the front of the body. None: too early to say."""
    candidates = CHANNELS if marker == CHANNEL else ("json",)
    for word in candidates:
        if word.startswith(body):
            return None
        if body.startswith(word):
            next_char = body[len(word)]
            opens_json = next_char in "{["
            opens_sentence = marker == CHANNEL and next_char.isupper()
            return word if opens_json or opens_sentence else ""
    return ""
