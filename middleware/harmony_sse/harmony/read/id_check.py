"""Token ids are the truth only while they prove to be whole, so every step of a turn is checked.

Two things end the trust:

    text that the ids do not hold       an inner layer has changed it, or the ids are not this model's
    a new field with no header for it   some engines leave out the ids of headers

Ids wait while either could still turn out, so that nothing goes out that the engine's text would take back.

Engines leave out headers, lag behind, join messages and trim them. So an engine's text is looked for
inside one stretch between two markers, or as several whole stretches, and white space never counts.
"""

from __future__ import annotations

import re
from codecs import utf_8_decode
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from ...base.codec import loads
from ...base.errors import LimitExceeded
from ..events import CallDelta, Delta
from ..markers import (
    AT_MARKERS,
    CALL,
    CHANNEL,
    END,
    FIRST_SPECIAL_ID,
    ID_OF,
    MARKER,
    MARKER_OF,
    MESSAGE,
    PATIENCE,
    START,
)
from ..tools import is_complete
from .tokens import Vocabulary

_UP_TO_LAST_BODY = re.compile(rf"\A.*{re.escape(MESSAGE)}", re.DOTALL)
_MAX_CHARS = 4 << 20  # more than a whole context; past it the text is forgotten
_PLAIN_FINAL = (END, START, "assistant", CHANNEL, "final", MESSAGE)


class EngineField(Enum):
    REASONING = auto()
    CONTENT = auto()
    CALL = auto()


class Spelling(Enum):
    """What the engine's content is."""

    UNKNOWN = auto()
    PARSED = auto()
    RAW = auto()
    STRIPPED = auto()  # raw, less its markers


class IdCheck:
    def __init__(self, vocabulary: Vocabulary, *, raw: bool) -> None:
        """`raw`: the engine's text is known to be Harmony that it has not parsed."""
        self.spelling = Spelling.RAW if raw else Spelling.UNKNOWN
        self.field = EngineField.CONTENT if raw else None  # where the engine last wrote
        self.is_in_step = False  # the engine has written the present body so far
        self.deltas: list[Delta] = []  # those whose ids wait
        self._ids: list[int] = []
        self._has_fallen_silent = False  # the engine's text was waited for in vain
        self._name = ""  # of the engine's latest call
        self._vocabulary = vocabulary
        self._unmatched = UnmatchedText(vocabulary)

    @property
    def is_waiting(self) -> bool:
        """Whether the ids so far have to wait for more of the engine's text."""
        if len(self.deltas) > PATIENCE:
            return False
        unmatched = self._unmatched
        is_ahead_of_engine = self.is_in_step and not unmatched.is_empty
        if unmatched.has_bare_message or is_ahead_of_engine:
            return True
        if self.field in (None, EngineField.CALL) or self._has_fallen_silent:
            return False
        return unmatched.is_in_plain_answer or unmatched.ends_in_call_marker

    def agrees(self, delta: Delta) -> bool:
        """Whether the delta is one step of plain text with just its own ids. If so, it needs no other check."""
        text = delta.content or delta.reasoning
        field = field_of(delta)
        if not text or self.deltas or delta.calls or (delta.content and delta.reasoning):
            return False
        if field is not self.field and not self._begins_a_body(delta):
            return False
        if self._unmatched.is_mid_character or self._vocabulary.decode(delta.ids) != text.encode(errors="replace"):
            return False
        self._unmatched.clear()
        self.field = field
        self.is_in_step = True
        self._note_spelling(delta)
        return True

    def check(self, delta: Delta) -> bool:
        """Adds the delta to those that wait. Returns whether the ids can still be trusted."""
        self.deltas.append(delta)
        self._ids += delta.ids
        self._unmatched.add(delta.ids)
        if delta.has_text and not self._accept_text(delta):
            return False
        if self._unmatched.has_marker or _ends_in_marker(delta.ids):
            self.is_in_step = False
        return True

    def release(self) -> tuple[list[int], list[Delta]]:
        """The ids that have waited, and the deltas that they came with."""
        released = (self._ids, self.deltas)
        if len(self.deltas) > PATIENCE:
            self.is_in_step = False
            self._has_fallen_silent = True
        self._ids = []
        self.deltas = []
        self._unmatched.forget_bare_message()
        return released

    def _begins_a_body(self, delta: Delta) -> bool:
        """Whether it follows a header. Where the engine's first text is content, only `check` can tell its spelling."""
        is_spelling_clear = bool(delta.reasoning) or self.spelling is not Spelling.UNKNOWN
        return self._unmatched.ends_in_header and is_spelling_clear and bool(squeeze(delta.text))

    def _accept_text(self, delta: Delta) -> bool:
        """Returns whether the ids hold all of it."""
        self._note_spelling(delta)
        self._unmatched.cut_at_spelled_markers()
        matches = self._matches(delta)
        if matches:
            self._unmatched.drop_through(max(matches))
            self.is_in_step = True
        return matches is not None

    def _note_spelling(self, delta: Delta) -> None:
        if self.spelling is Spelling.UNKNOWN:
            self.spelling = self._spelling_of(delta)

    def _spelling_of(self, first: Delta) -> Spelling:
        if not first.content:
            return Spelling.PARSED
        content = squeeze(MARKER.sub("", first.content))
        text_of_ids = "".join(self._unmatched.texts())
        if not text_of_ids.startswith(content):
            return Spelling.PARSED
        has_lost_markers = self._unmatched.has_marker and not MARKER.search(first.content)
        if not has_lost_markers:
            return Spelling.RAW
        return Spelling.STRIPPED if content else Spelling.PARSED

    def _matches(self, delta: Delta) -> list[Match] | None:
        """Where each part of the delta stands in the ids. None if one does not."""
        matches: list[Match] = []
        for field, text in ((EngineField.REASONING, delta.reasoning), (EngineField.CONTENT, delta.content)):
            text = squeeze(text)
            if self.spelling is Spelling.PARSED:
                # A parser that gives up adds its last step as raw text, even where it has sent that already.
                text = self._unmatched.without_raw_tail(text)
            if not text:
                continue
            match = self._match_text(field, text, may_skip=bool(matches))
            if match is None:
                return None
            matches.append(match)
        if not delta.calls:
            return matches
        call_matches = self._match_calls(delta.calls)
        return None if call_matches is None else matches + call_matches

    def _match_calls(self, calls: Sequence[CallDelta]) -> list[Match] | None:
        matches: list[Match] = []
        for call in calls:
            if not self._accept_name(call):
                return None
            self.field = EngineField.CALL
            # An engine can glue a call that was abandoned to the real one, markers and all.
            last = _UP_TO_LAST_BODY.sub("", call.arguments)
            if match := self._match_arguments(call.arguments) or self._match_arguments(last):
                matches.append(match)
            elif not self._allows_other_arguments(last):
                return None
        return matches

    def _match_text(self, field: EngineField, text: str, *, may_skip: bool) -> Match | None:
        match = self._unmatched.find(text)
        if match is None:
            return None
        must_follow_on = self.is_in_step and not may_skip
        if field is self.field:
            if must_follow_on and self._leaves_a_hole(match):
                return None
        else:
            lacks_a_header = match.follows_bare_message or (must_follow_on and match.is_at_start)
            if lacks_a_header:
                return None
        self.field = field
        return match

    def _leaves_a_hole(self, match: Match) -> bool:
        """Whether the engine has passed over some text, with no marker to account for that."""
        return not match.is_at_start and not self._unmatched.has_marker

    def _accept_name(self, call: CallDelta) -> bool:
        """Notes the call's name, if it has one. Returns whether the ids account for it."""
        name = squeeze(call.name.partition("<|")[0])
        if not name or name == self._name:
            return True
        self._name = name
        return any(name in text for text in self._unmatched.texts())

    def _match_arguments(self, arguments: str) -> Match | None:
        text = squeeze(arguments)
        if not text:
            return None
        match = self._unmatched.find(text)
        if match and self.is_in_step and self._leaves_a_hole(match):
            return None
        return match

    def _allows_other_arguments(self, arguments: str) -> bool:
        """Engines write JSON again in their own way, and some mend it."""
        text = squeeze(arguments)
        if text in ("", "{}"):
            return True
        if not is_complete(text):
            return False
        written = [_value_of(stretch) for stretch in self._unmatched.texts() if is_complete(stretch)]
        return not written or _value_of(text) in written


def field_of(delta: Delta) -> EngineField:
    """For a delta that has one text, and no call."""
    return EngineField.CONTENT if delta.content else EngineField.REASONING


def _ends_in_marker(ids: Sequence[int]) -> bool:
    return bool(ids) and ids[-1] >= FIRST_SPECIAL_ID


def _value_of(text: str) -> object:
    try:
        return loads(text.encode(errors="replace"))
    except (ValueError, LimitExceeded):
        return text


class _Kind(Enum):
    TEXT = auto()
    MARKER = auto()
    BARE_MESSAGE = auto()  # a <|message|> with no <|channel|> before it


class _Stretch(NamedTuple):
    text: str
    kind: _Kind


class Match(NamedTuple):
    """Matches are ordered by where they end."""

    stretch: int
    offset: int
    is_at_start: bool  # nothing was passed over
    follows_bare_message: bool


def squeeze(text: str) -> str:
    return "".join(text.split()).replace("\ufffd", "")


class UnmatchedText:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.has_bare_message = False
        self._vocabulary = vocabulary
        self._closed: list[_Stretch] = []  # up to and including the last marker
        self._open: list[str] = []  # the text after it
        self._partial = b""  # a character that is split across tokens
        self._size = 0
        self._has_channel = False

    @property
    def has_marker(self) -> bool:
        return bool(self._closed)

    @property
    def is_empty(self) -> bool:
        return not self._closed and not self._open

    @property
    def is_in_plain_answer(self) -> bool:
        """Whether the text follows a well-formed `final` header, which no engine's parser would drop."""
        if not self._open:
            return False
        return tuple(stretch.text for stretch in self._closed[-len(_PLAIN_FINAL) :]) == _PLAIN_FINAL

    @property
    def ends_in_header(self) -> bool:
        return not self._open and self._closed[-1:] == [(MESSAGE, _Kind.MARKER)]

    @property
    def ends_in_call_marker(self) -> bool:
        return not self._open and bool(self._closed) and self._closed[-1].text == CALL

    @property
    def is_mid_character(self) -> bool:
        return bool(self._partial)

    def texts(self) -> list[str]:
        return [stretch.text for stretch in self._stretches() if stretch.kind is _Kind.TEXT]

    def add(self, ids: Sequence[int]) -> None:
        if self._size > _MAX_CHARS:
            self.clear()
        start = 0
        for at, token in enumerate(ids):
            if token >= FIRST_SPECIAL_ID:
                self._add_text(ids[start:at])
                self._add_marker(MARKER_OF.get(token) or f"<|reserved_{token}|>")
                start = at + 1
        self._add_text(ids[start:])

    def cut_at_spelled_markers(self) -> None:
        """Some engines take them for real ones. Call before `find`, as it moves what that gives."""
        stretches = self._stretches()
        if any(stretch.kind is _Kind.TEXT and MARKER.search(stretch.text) for stretch in stretches):
            self._keep([piece for stretch in stretches for piece in _cut_at_markers(stretch)])

    def find(self, text: str) -> Match | None:
        """Where the engine's text, which must be squeezed and not empty, comes next."""
        stretches = self._stretches()
        if match := _across(stretches, text) or _inside_one(stretches, text):
            return match
        plain = MARKER.sub("", text)
        if plain in ("", text):
            return None
        return _across(stretches, plain) or _inside_one(stretches, plain)

    def without_raw_tail(self, text: str) -> str:
        """The engine's text, less an end that only spells the last ids, marker and all."""
        ends_in_marker = not self._open and bool(self._closed)
        if not ends_in_marker or not text.endswith(self._closed[-1].text):
            return text
        spelled = "".join(stretch.text for stretch in self._closed)
        end = len(text)
        for ours, theirs in zip(reversed(spelled), reversed(text), strict=False):
            if ours != theirs:
                break
            end -= 1
        return text[:end]

    def drop_through(self, match: Match) -> None:
        matched, *stretches = self._stretches()[match.stretch :]
        if rest := matched.text[match.offset :]:
            stretches.insert(0, _Stretch(rest, _Kind.TEXT))
        self._keep(stretches)

    def forget_bare_message(self) -> None:
        self.has_bare_message = False

    def clear(self) -> None:
        self._closed = []
        self._open = []
        self._size = 0
        self.has_bare_message = False

    def _keep(self, stretches: list[_Stretch]) -> None:
        ends_in_text = bool(stretches) and stretches[-1].kind is _Kind.TEXT
        if self._open and ends_in_text:
            last = stretches.pop()
            self._open = [last.text]
        else:
            self._open = []
        self._closed = stretches
        self._size = sum(len(stretch.text) for stretch in self._stretches())
        self.has_bare_message &= any(stretch.kind is _Kind.BARE_MESSAGE for stretch in stretches)

    def _stretches(self) -> list[_Stretch]:
        if not self._open:
            return list(self._closed)
        self._open = ["".join(self._open)]
        return [*self._closed, _Stretch(self._open[0], _Kind.TEXT)]

    def _add_text(self, ids: Sequence[int]) -> None:
        if not ids:
            return
        data = self._partial + self._vocabulary.decode(ids)
        text, used = utf_8_decode(data, "ignore", False)
        self._partial = data[used:]
        if text := squeeze(text):
            self._open.append(text)
            self._size += len(text)

    def _add_marker(self, marker: str) -> None:
        if self._open:
            self._closed.append(_Stretch("".join(self._open), _Kind.TEXT))
        is_bare = marker == MESSAGE and not self._has_channel
        self._closed.append(_Stretch(marker, _Kind.BARE_MESSAGE if is_bare else _Kind.MARKER))
        self._open = []
        self._partial = b""
        self._size += len(marker)
        self.has_bare_message |= is_bare
        if marker in (CHANNEL, MESSAGE):
            self._has_channel = marker == CHANNEL


def _cut_at_markers(stretch: _Stretch) -> list[_Stretch]:
    if stretch.kind is not _Kind.TEXT:
        return [stretch]
    pieces = filter(None, AT_MARKERS.split(stretch.text))
    return [_Stretch(piece, _Kind.MARKER if piece in ID_OF else _Kind.TEXT) for piece in pieces]


def _across(stretches: list[_Stretch], text: str) -> Match | None:
    matched = 0  # characters of the text that whole stretches have matched
    first = 0  # the stretch in which the match begins
    for index, stretch in enumerate(stretches):
        if not matched:
            first = index
        start = _start_of_rest(stretch, text, matched)
        if start is not None:
            return _match(stretches, first, start, index, start + len(text) - matched)
        if text.startswith(stretch.text, matched):
            matched += len(stretch.text)
    return None


def _inside_one(stretches: list[_Stretch], text: str) -> Match | None:
    """For a text that opens with a header's word, as "finally" does, and so has led `_across` astray."""
    for index, stretch in enumerate(stretches):
        start = _start_of_rest(stretch, text, 0)
        if start is not None:
            return _match(stretches, index, start, index, start + len(text))
    return None


def _match(stretches: list[_Stretch], first: int, start: int, last: int, end: int) -> Match:
    follows_bare_message = first > 0 and stretches[first - 1].kind is _Kind.BARE_MESSAGE
    return Match(last, end, first == 0 and start == 0, follows_bare_message)


def _start_of_rest(stretch: _Stretch, text: str, matched: int) -> int | None:
    """Where in the stretch the rest of `text` stands. Only its very beginning may pass over other text."""
    if len(text) - matched > len(stretch.text):
        return None
    rest = text[matched:]
    if stretch.text.startswith(rest):
        return 0
    if matched or stretch.kind is not _Kind.TEXT:
        return None
    start = stretch.text.find(rest)
    return None if start < 0 else start
