"""Token ids through the router. They are exact: only a control token is a marker."""

from __future__ import annotations

import re
from array import array
from codecs import utf_8_decode
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from ...base.errors import LimitExceeded
from ..contract import Due
from ..events import Reasoning
from ..grammar.header import Header
from ..grammar.router import Router
from ..markers import (
    ASSISTANT_ID,
    AT_MARKERS,
    CHANNEL,
    CONSTRAIN,
    END,
    FIRST_SPECIAL_ID,
    ID_OF,
    MARKER,
    MARKER_OF,
    MESSAGE,
    START,
    TERMINATOR_IDS,
)
from ..tools import Tools

TURN_START = (ID_OF[START], ASSISTANT_ID)
NEXT_MESSAGE = (ID_OF[END], *TURN_START)
NO_TEXT = b"\xff"  # a byte that no text holds
_CONTINUATION_BYTES = frozenset(bytes([byte]) for byte in range(0x80, 0xC0))  # of UTF-8
_MAX_NUMBERED_BYTES = 16 << 20
_ZERO_WIDTH_SPACE = "\u200b"


@dataclass(frozen=True, slots=True)
class Vocabulary:
    bytes_of: Mapping[int, bytes]  # a control token maps to NO_TEXT
    encode: Callable[[str], list[int]]  # marker-like text stays ordinary tokens

    def decode(self, ids: Sequence[int]) -> bytes:
        return b"".join(map(self.bytes_of.__getitem__, ids))

    def spell(self, ids: Sequence[int]) -> bytes:
        """With the markers as text."""
        return b"".join([MARKER_OF[id].encode() if id in MARKER_OF else self.bytes_of[id] for id in ids])

    def read(self, text: str) -> list[int]:
        """Every marker in the text is a real one."""
        ids: list[int] = []
        for piece in filter(None, AT_MARKERS.split(text)):
            ids += [ID_OF[piece]] if piece in ID_OF else self.encode(piece)
        return ids

    def as_prompt(self, ids: Sequence[int]) -> str:
        """For an engine that takes text, and would make a real marker of one that is only spelled."""
        pieces = []
        for is_marker, run in groupby(ids, MARKER_OF.__contains__):
            text = self.spell(list(run)).decode(errors="replace")
            pieces.append(text if is_marker else MARKER.sub(_parted, text))
        return "".join(pieces)

    def header(self, channel: str) -> list[int]:
        return [ID_OF[CHANNEL], *self.encode(channel), ID_OF[MESSAGE]]

    def call_header(self, name: str) -> list[int]:
        words = [*self.encode(f"commentary to=functions.{name} "), ID_OF[CONSTRAIN], *self.encode("json")]
        return [ID_OF[CHANNEL], *words, ID_OF[MESSAGE]]

    def header_for(self, due: Due, tools: Tools) -> list[int]:
        """With several tools to choose from, the model is left to write the name."""
        if len(due.tools) > 1:
            return [ID_OF[CHANNEL], *self.encode("commentary to=functions.")]
        return self.call_header(tools.as_shown(*due.tools)) if due.tools else self.header("final")


def _parted(marker: re.Match[str]) -> str:
    return f"<{_ZERO_WIDTH_SPACE}{marker[0][1:]}"


class Numbering:
    """A vocabulary for an engine that deals in text. Each text that it meets in one request is a token."""

    def __init__(self) -> None:
        self._id_of = {b"assistant": ASSISTANT_ID}
        self._bytes_of = {ASSISTANT_ID: b"assistant", **dict.fromkeys(MARKER_OF, NO_TEXT)}
        self._size = 0
        self.vocabulary = Vocabulary(self._bytes_of, self._encode)

    def _encode(self, text: str) -> list[int]:
        data = text.encode(errors="replace")
        return [self._id_of.get(data) or self._add(data)]

    def _add(self, data: bytes) -> int:
        id = len(self._id_of)
        self._size += len(data)
        if id >= ASSISTANT_ID or self._size > _MAX_NUMBERED_BYTES:
            raise LimitExceeded("the text of a prompt and its turn", "more than a whole context holds")
        self._id_of[data] = id
        self._bytes_of[id] = data
        return id


class TokenReader:
    def __init__(self, router: Router, vocabulary: Vocabulary) -> None:
        self.router = router
        self.vocabulary = vocabulary
        self._ids = array("I")  # the turn so far, for a resume
        self._boundary = 0  # where the last body ended
        self._reasoning_end = 0  # where the last reasoning has
        self._partial = b""  # a character that is split across tokens
        self._reasoning_count = 0

    @property
    def is_mid_character(self) -> bool:
        return bool(self._partial)

    @property
    def ends_in_terminator(self) -> bool:
        return bool(self._ids) and self._ids[-1] in TERMINATOR_IDS

    def feed(self, ids: Sequence[int]) -> None:
        offset = len(self._ids)
        self._ids.extend(ids)
        start = 0
        if max(ids) >= FIRST_SPECIAL_ID:
            for at, token in enumerate(ids):
                if token >= FIRST_SPECIAL_ID:
                    self._text(ids[start:at], offset + at, last=True)
                    self._marker(token, offset + at)
                    start = at + 1
        self._text(ids[start:], len(self._ids), last=False)

    def take_reasoning_count(self) -> int:
        """The tokens of reasoning since the last call."""
        count = self._reasoning_count
        self._reasoning_count = 0
        return count

    def finish(self, *, natural: bool) -> None:
        self._drop_partial_character()
        self._partial = b""  # the model did not write a U+FFFD, so none stands in for it
        closed = self.router.messages
        self.router.finish(natural=natural, suspect=True, exact=True)
        if self.router.messages > closed:
            self._boundary = len(self._ids)

    def close_reasoning(self, repeats: int) -> None:
        """End the open body as `<|end|>` would, and forget the tokens of its last `repeats` bytes."""
        self._drop_partial_character()
        self._partial = b""
        self.router.end_message()
        del self._ids[self._start_of_last(repeats) :]
        self._boundary = len(self._ids)

    def resume_ids(self) -> list[int]:
        """A well-formed start of the turn, from which the model can go on."""
        if self.router.is_in_body:
            end = len(self._ids) - self._tokens_of_partial_character()
            return self._ids[:end].tolist()
        return [*self._closed_messages(), *self._next_header()]

    def reasoning_ids(self) -> list[int]:
        """The turn up to the end of its reasoning, closed, and the start of the next message."""
        ids = self._ids[: self._reasoning_end].tolist()
        return [*ids, *NEXT_MESSAGE] if ids else []

    def rewind(self) -> None:
        """Go back to `resume_ids`, as a resume has begun there."""
        router = self.router
        if router.is_in_body:
            self._drop_partial_character()
            return
        header = self._next_header()
        router.drop_header()
        router.finish(natural=False, suspect=True)
        router.turn.reopen()
        self._ids = array("I", self._closed_messages())
        self._reasoning_end = min(self._reasoning_end, self._boundary)
        self._partial = b""
        router.marker(START)
        router.text("assistant")
        if header:
            self.feed(header)
            router.note_forced_header()

    def _start_of_last(self, size: int) -> int:
        """Where the last `size` bytes of text begin, or a little before. A header stands for one newline."""
        at = len(self._ids)
        in_header = False
        is_mid_character = False
        while size > 0 or in_header or is_mid_character:
            if not at:
                break
            at -= 1
            token = self._ids[at]
            if token == ID_OF[MESSAGE] or token == ID_OF[END]:
                in_header = token == ID_OF[MESSAGE]
                size -= in_header
            elif not in_header:
                data = self.vocabulary.bytes_of[token]
                size -= len(data)
                is_mid_character = data[:1] in _CONTINUATION_BYTES
        return at

    def _closed_messages(self) -> list[int]:
        ids = self._ids[: self._boundary].tolist()
        return [*ids, *NEXT_MESSAGE] if ids else []

    def _next_header(self) -> list[int]:
        """A broken header is kept, repaired, only where it leaves no doubt.

        `final` is forced after reasoning only with no tools offered, as otherwise a call may have been lost.
        """
        turn = self.router.turn
        broken = self.router.broken_header or Header()
        if broken.recipient and turn.tools.declares(broken.recipient):
            return self.vocabulary.call_header(turn.tools.as_shown(broken.recipient))
        if broken.begins_answer or turn.must_answer_next(self.router.held):
            return self.vocabulary.header("final")
        return []

    def _tokens_of_partial_character(self) -> int:
        """Its text has not gone out, so whole tokens of it can be written again."""
        partial = self._partial
        count = 0
        while partial:
            token_bytes = self.vocabulary.bytes_of[self._ids[-1 - count]]
            if not partial.endswith(token_bytes):
                break
            partial = partial.removesuffix(token_bytes)
            count += 1
        return count

    def _drop_partial_character(self) -> None:
        for _ in range(self._tokens_of_partial_character()):
            token = self._ids.pop()
            self._partial = self._partial.removesuffix(self.vocabulary.bytes_of[token])

    def _marker(self, token: int, position: int) -> None:
        closed = self.router.messages
        if marker := MARKER_OF.get(token):
            self.router.marker(marker)
        if self.router.messages > closed:
            self._boundary = position
        turn = self.router.turn
        if marker in (START, CHANNEL) and turn.takes_text and not turn.answered:
            self._reasoning_end = self._boundary  # unlabelled text is known for reasoning only now

    def _text(self, ids: Sequence[int], end: int, *, last: bool) -> None:
        data = self._partial + self.vocabulary.decode(ids) if ids else self._partial
        if data:
            text, used = utf_8_decode(data, "replace", last)
            self._partial = data[used:]
            self.router.text(text)
            if self.router.destination is Reasoning:
                self._reasoning_count += len(ids)
                self._reasoning_end = self._reasoning_end if self._partial else end
