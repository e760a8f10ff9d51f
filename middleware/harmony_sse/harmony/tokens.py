"""Token ids through the router. They are exact: only a control token is a marker."""

from __future__ import annotations

from array import array
from codecs import utf_8_decode
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from .markers import ASSISTANT_ID, CHANNEL, CONSTRAIN, END, FIRST_SPECIAL_ID, ID_OF, MARKER_OF, MESSAGE, START
from .router import Router

NEXT_MESSAGE = (ID_OF[END], ID_OF[START], ASSISTANT_ID)


@dataclass(frozen=True, slots=True)
class Vocabulary:
    bytes_of: Mapping[int, bytes]  # a control token maps to a byte that no text holds
    encode: Callable[[str], list[int]]  # marker-like text stays ordinary tokens


class TokenReader:
    __slots__ = ("_boundary", "_partial", "ids", "router", "vocabulary")

    def __init__(self, router: Router, vocabulary: Vocabulary) -> None:
        self.router = router
        self.vocabulary = vocabulary
        self.ids = array("I")  # the turn so far, for a resume
        self._boundary = 0  # where the last body ended
        self._partial = b""  # a character that is split across tokens

    @property
    def mid_character(self) -> bool:
        return bool(self._partial)

    def feed(self, ids: Sequence[int]) -> None:
        start, offset = 0, len(self.ids)
        self.ids.extend(ids)
        if max(ids) >= FIRST_SPECIAL_ID:
            for at, token in enumerate(ids):
                if token >= FIRST_SPECIAL_ID:
                    self._text(ids[start:at], last=True)
                    start, closed = at + 1, self.router.messages
                    if marker := MARKER_OF.get(token):
                        self.router.marker(marker)
                    if self.router.messages > closed:
                        self._boundary = offset + at
        self._text(ids[start:], last=False)

    def finish(self, natural: bool) -> None:
        self._text((), last=True)
        closed = self.router.messages
        self.router.finish(natural=natural, suspect=True, exact=True)
        if self.router.messages > closed:
            self._boundary = len(self.ids)

    def rewind(self, model_stopped: bool) -> None:
        """Make `ids` a well-formed start of the turn, from which the model can go on."""
        router = self.router
        if router.in_body:
            self._drop_partial_character()
            return
        router.drop_header()
        header = self._repaired_header(model_stopped)
        router.finish(natural=False, suspect=True)
        router.turn.reopen()
        del self.ids[self._boundary :]
        if self.ids:
            self.ids.extend(NEXT_MESSAGE)
        router.marker(START)
        router.text("assistant")
        if header:
            self.feed(header)

    def _repaired_header(self, model_stopped: bool) -> list[int]:
        encode, broken, tools = self.vocabulary.encode, self.router.broken, self.router.turn.tools
        if broken and tools.offered and broken.recipient in tools.names:
            words = [*encode(f"commentary to=functions.{broken.recipient} "), ID_OF[CONSTRAIN], *encode("json")]
        elif model_stopped or (broken and broken.channel == "final" and not broken.recipient):
            words = encode("final")
        else:
            return []
        return [ID_OF[CHANNEL], *words, ID_OF[MESSAGE]]

    def _drop_partial_character(self) -> None:
        """Its text has not gone out, so whole tokens of it can be written again."""
        while self._partial and self._partial.endswith(last := self.vocabulary.bytes_of[self.ids[-1]]):
            self._partial = self._partial.removesuffix(last)
            self.ids.pop()

    def _text(self, ids: Sequence[int], last: bool) -> None:
        data = self._partial + b"".join(map(self.vocabulary.bytes_of.__getitem__, ids))
        if data:
            text, used = utf_8_decode(data, "replace", last)
            self._partial = data[used:]
            self.router.text(text)
