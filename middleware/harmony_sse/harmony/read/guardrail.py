"""Allows for a guardrail between the engine and us. It changes deltas, and knows nothing of token ids.

No engine's parser drops the text of a well-formed message. So while every header is well formed, what the ids hold
and the deltas leave out was withheld on purpose. This check stands before the tap, in one of three states:

    WATCHING   a delta goes on only once the engine's own text has all that the ids so far hold
    SHUT       something was left out, so only the deltas are read from here on
    OPEN       nothing was, and the model has gone wrong. What is missing now, the engine's parser has lost
"""

from __future__ import annotations

import re
from codecs import getincrementaldecoder
from collections.abc import Sequence
from contextlib import suppress
from enum import Enum, auto

from ...base.codec import dumps, loads
from ...base.errors import LimitExceeded
from ..events import Delta
from ..markers import END, FIRST_SPECIAL_ID, MARKER, MARKER_OF, MESSAGE, PATIENCE, START, TERMINATORS
from ..tools import is_complete
from .id_check import squeeze
from .tokens import Vocabulary

_WELL_FORMED = re.compile(
    r"<\|start\|>assistant<\|channel\|>(?P<channel>analysis|commentary|final)"
    r"(?: to=(?P<namespace>functions\.)?(?P<name>[^\s<]+))?"
    r"(?: ?<\|constrain\|> ?\w+| json| code)?"
)
_SPELLED = re.compile(f"(?:(?:assistant|analysis|commentary|final)?(?:{MARKER.pattern}))+")
_FIRST_ROLE = f"{START}assistant"  # it stands in the prompt
_MAX_WAITING_CHARS = 32  # of the engine's text; an engine lags by less, and the client must not wait for more
_MAX_WAITING_DELTAS = 16_384
_MAX_PIECES = 256
_MAX_CHARS = 4 << 20  # more than a whole context


class State(Enum):
    WATCHING = auto()
    SHUT = auto()
    OPEN = auto()


class _Written:
    """What the ids hold in their well-formed messages, up to the first that is not."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.is_malformed = False
        self.has_answer = False
        self.has_call = False
        self.size = 0  # of the text that is owed
        self._vocabulary = vocabulary
        self._decoder = getincrementaldecoder("utf-8")("ignore")
        self._header: str | None = _FIRST_ROLE  # None in a body
        self._arguments: list[str] | None = None  # of the call that is being written
        self._owed: list[list[str]] = []  # the bodies and tools' names that the engine has yet to send

    @property
    def is_in_header(self) -> bool:
        return self._header is not None

    @property
    def owed(self) -> list[str]:
        return [text for parts in self._owed if (text := "".join(parts))]

    def add(self, ids: Sequence[int]) -> None:
        start = 0
        for at, token in enumerate(ids):
            if token >= FIRST_SPECIAL_ID:
                self._add_text(ids[start:at])
                self._add_marker(MARKER_OF.get(token, ""))
                start = at + 1
        self._add_text(ids[start:])

    def settle(self) -> None:
        """The engine has sent all that was owed."""
        self._owed = [[]]
        self.size = 0

    def _add_text(self, ids: Sequence[int]) -> None:
        if self.is_malformed or not ids:
            return
        text = self._decoder.decode(self._vocabulary.decode(ids))
        if self._header is not None:
            self._header += text
            self.is_malformed = len(self._header) > PATIENCE
        elif self.size <= _MAX_CHARS:
            self._owe(squeeze(text))

    def _add_marker(self, marker: str) -> None:
        if self.is_malformed:
            return
        if self._header is None:
            self._end_body(marker)
        elif marker == MESSAGE or marker in TERMINATORS:
            self._end_header(self._header, marker)
        elif marker == START and self._header == _FIRST_ROLE:
            self._header = marker
        else:
            self._header += marker

    def _end_header(self, text: str, marker: str) -> None:
        header = _WELL_FORMED.fullmatch(text)
        # A guardrail that drops a call's chunks drops the ids of its <|message|> and its arguments with them.
        if header is None or (marker != MESSAGE and not header["name"]):
            self.is_malformed = True
            return
        self.has_answer |= header["channel"] == "final" and not header["name"]
        self.has_call |= bool(header["namespace"])
        self._arguments = None
        if header["name"]:
            self._owed.append([])
            self._owe(header["name"])
            self._arguments = []
        self._owed.append([])
        self._header = None if marker == MESSAGE else ""

    def _end_body(self, marker: str) -> None:
        self._header = ""
        arguments = "".join(self._arguments or ())
        is_abandoned = marker == END and bool(arguments) and not is_complete(arguments)
        self.is_malformed = is_abandoned or marker not in TERMINATORS
        if is_abandoned:
            del self._owed[-2:]  # it is no call, so no engine need send it
            self.has_call = False

    def _owe(self, text: str) -> None:
        self._owed[-1].append(text)
        self.size += len(text)
        if self._arguments is not None:
            self._arguments.append(text)


class GuardrailCheck:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.state = State.WATCHING
        self.has_withheld = False  # known once it is flushed
        self._written = _Written(vocabulary)
        self._sent: list[str] = []  # the engine's text since the two last agreed
        self._sent_size = 0
        self._waiting: list[Delta] = []
        self._waiting_chars = 0

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def may_have_taken_the_result(self, *, tools_are_offered: bool) -> bool:
        """Whether a turn that is empty may be so by a guardrail's decision. Its chunks can be gone, ids and all."""
        if self.state is State.OPEN:
            return False
        return self._written.has_answer or (self._written.has_call and self.has_withheld and tools_are_offered)

    def admit(self, delta: Delta) -> list[Delta]:
        """The deltas that go on now."""
        if self.state is State.OPEN:
            return [delta]
        text = _text_of(delta)
        was_malformed = self._written.is_malformed
        self._written.add(delta.ids)
        if text and self._sent_size <= _MAX_CHARS:
            self._sent.append(text)
            self._sent_size += len(text)
        if self.state is State.SHUT:
            return [delta]
        self._waiting.append(delta)
        self._waiting_chars += len(text)
        # Ids that only add to what is owed cannot settle it, and a long call must not be joined again for each.
        may_be_settled = bool(text) or len(self._waiting) == 1 or self._written.is_malformed != was_malformed
        if may_be_settled and _holds_all("".join(self._sent), self._written.owed):
            return self._agree()
        is_overdue = self._waiting_chars > _MAX_WAITING_CHARS or len(self._waiting) > _MAX_WAITING_DELTAS
        return self.shut() if is_overdue else []

    def shut(self) -> list[Delta]:
        """Returns the deltas that have waited."""
        self.state = State.SHUT
        return self._take_waiting()

    def flush(self) -> list[Delta]:
        """Nothing more comes."""
        if self.state is State.OPEN:
            return []
        self.has_withheld = not _holds_all("".join(self._sent), self._written.owed)
        return self.shut() if self.has_withheld else self._take_waiting()

    def _agree(self) -> list[Delta]:
        written = self._written
        written.settle()
        if written.is_malformed:
            self.state = State.OPEN
        # Where the engine's text is raw, a tool's name comes before the end of its header.
        self._sent = ["".join(self._sent)[-PATIENCE:]] if written.is_in_header else []
        self._sent_size = 0
        return self._take_waiting()

    def _take_waiting(self) -> list[Delta]:
        waiting = self._waiting
        self._waiting = []
        self._waiting_chars = 0
        return waiting


def _text_of(delta: Delta) -> str:
    calls = (call.name + _by_value(call.arguments) if call.name else call.arguments for call in delta.calls)
    return squeeze("".join((delta.reasoning, delta.content, *calls)))


def _holds_all(sent: str, owed: list[str]) -> bool:
    """In any order, as a message has its fields apart. Engines drop spelled markers, and write JSON anew."""
    pieces = [piece for text in owed for piece in _SPELLED.split(text if text in sent else _by_value(text)) if piece]
    if len(pieces) > _MAX_PIECES:
        return False
    for piece in pieces:
        before, found, after = sent.partition(piece)
        if not found:
            return False
        sent = before + after
    return True


def _by_value(text: str) -> str:
    if text.lstrip().startswith("{"):
        with suppress(ValueError, LimitExceeded):
            return squeeze(dumps(loads(text.encode(errors="replace"))).decode())
    return text
