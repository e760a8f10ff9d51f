"""Token ids are the truth only while they prove to be whole, so every step of a turn is checked.

Two things end the trust:

    text that the ids do not hold       an inner layer has changed it, or the ids are not this model's
    a new field with no header for it   some engines leave out the ids of headers

Ids wait while either could still turn out, so that nothing goes out that the engine's text would take back.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from enum import Enum, auto

from ..base.codec import loads
from ..base.errors import LimitExceeded
from .delta import CallDelta, Delta
from .markers import FIRST_SPECIAL_ID, MARKER, MESSAGE, PATIENCE
from .tokens import Vocabulary
from .tools import is_complete
from .unmatched import Match, UnmatchedText, squeeze

_UP_TO_LAST_BODY = re.compile(rf"\A.*{re.escape(MESSAGE)}", re.DOTALL)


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


class Probation:
    __slots__ = (
        "_has_fallen_silent", "_ids", "_name", "_unmatched", "_vocabulary", "deltas", "field", "is_in_step", "spelling",
    )  # fmt: skip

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
