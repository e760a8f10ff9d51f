"""Reads one generation into a turn: from its token ids while they can be trusted, and otherwise from its text."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ..events import Delta, Destination, Reasoning
from ..grammar.header import Header
from ..grammar.router import Router
from ..markers import CALL, ID_OF
from ..tools import is_object
from ..turn import Turn
from .engine_text import Content, EngineText
from .guardrail import GuardrailCheck, State
from .tap import TapReader
from .tokens import TokenReader, Vocabulary


class TurnReader:
    def __init__(
        self,
        turn: Turn,
        content: Content,
        vocabulary: Vocabulary | None = None,
        tokens: TokenReader | None = None,
        *,
        may_have_guardrail: bool = False,
    ) -> None:
        """`vocabulary`: token ids were requested. `tokens` has read the turn so far, where a resume continues it."""
        self.turn = turn
        self.deltas = 0  # that had text
        self.id_count = 0
        self._text = EngineText(turn, content)
        self._tap = TapReader(turn, vocabulary, raw=content is Content.RAW, tokens=tokens) if vocabulary else None
        self._guardrail = GuardrailCheck(vocabulary) if vocabulary and may_have_guardrail else None
        if tokens and not vocabulary:
            self._text.continue_raw(tokens.router, stripped=False)

    @property
    def tokens(self) -> TokenReader | None:
        """The ids of the whole turn, where they are known."""
        return self._tap.tokens if self._tap else None

    @property
    def has_withheld(self) -> bool:
        """Whether the ids held text that the deltas left out, and it was taken for a guardrail's doing."""
        return self._guardrail is not None and self._guardrail.has_withheld

    @property
    def may_be_empty(self) -> bool:
        """Whether a guardrail may have taken the turn's answer or call."""
        check = self._guardrail
        return check is not None and check.may_have_taken_the_result(tools_are_offered=self.turn.tools.offered)

    def is_undecided(self) -> bool:
        """Whether text is held that will most likely go out unchanged."""
        return self._text.is_undecided

    @property
    def is_mid_message(self) -> bool:
        return any(router.is_mid_message for router in self._routers())

    @property
    def is_in_reasoning(self) -> bool:
        if routers := self._routers():
            return any(router.destination is Reasoning for router in routers)
        return self.turn.takes_text and self._text.is_in_reasoning

    @property
    def held(self) -> list[str]:
        """The texts that have no place yet. They are reasoning if another generation follows."""
        texts = list(self.turn.unsaid)
        for router in self._routers():
            texts += router.held
        return texts

    @property
    def last_header(self) -> Header:
        """Of the message that has not come to its end, if there is one."""
        return next(filter(None, (router.broken_header for router in self._routers())), Header())

    @property
    def is_rewritten(self) -> bool:
        """Whether the engine's text has proved to hold markers or tags."""
        return self._text.is_rewritten

    @property
    def doubtful(self) -> re.Pattern[str] | None:
        """What finds the text that would be held, though it has no marker."""
        return self._text.doubtful

    def destination_of(self, delta: Delta) -> Destination | None:
        """What more deltas like this one would become, if they had plain text."""
        if not delta.is_plain or (self._guardrail and self._guardrail.is_waiting):
            return None
        return self._tap.destination_of(delta) if self._tap else self._text.destination_of(delta)

    def begin_after(self, header: str, ids: Sequence[int]) -> None:
        """The prompt of this raw generation ends in a header that was written here."""
        self._read(Delta(content=header, ids=ids))
        for router in self._routers():
            router.note_forced_header()
            if router.open_call:
                router.open_call.note_prompted()

    def read(self, delta: Delta, count: int = 1) -> None:
        """`count`: how many of the engine's deltas this one stands for."""
        if delta.has_text:
            self.deltas += count
        self.id_count += len(delta.ids)
        if self._guardrail:
            self._read_past_guardrail(self._guardrail.admit(delta))
        else:
            self._read(delta)

    def distrust_ids(self) -> None:
        """The engine says that it has withheld something, which the ids must not bring back."""
        self._hand_over()
        if self._guardrail:
            self._read_past_guardrail(self._guardrail.shut())

    def close_reasoning(self, repeats: int) -> None:
        """The generation is cancelled there. A resume goes on after it, less its last `repeats` bytes."""
        if self.tokens:
            self.tokens.close_reasoning(repeats)
            return
        self.flush()
        if self.turn.transcript:
            self.turn.transcript.shorten(Reasoning, repeats)

    def close_whole_call(self) -> bool:
        """Where ids never hold the stop token, complete arguments stand for it. Returns whether there were any."""
        tokens = self.tokens
        call = tokens.router.open_call if tokens else None
        if tokens is None or call is None or not is_object(call.arguments):
            return False
        tokens.feed([ID_OF[CALL]])
        return True

    def flush(self) -> None:
        """Nothing more comes from this generation. Bodies stay open, as a resume may continue them."""
        if self._guardrail:
            self._read_past_guardrail(self._guardrail.flush())
        if self._tap:
            self._tap.flush(self._text)
        self._text.flush()

    def finish(self, *, natural: bool, suspect: bool) -> None:
        """Close all that is open. `suspect`: there is a sign of a cut."""
        if self._tap:
            self._tap.finish(natural=natural)
        for router in self._text.routers:
            router.finish(natural=natural, suspect=suspect)
        self._text.finish_calls(suspect=suspect)
        if not self._text.has_calls and any(router.ends_with_a_call for router in self._routers()):
            self.turn.end()

    def abandon(self) -> None:
        """Another generation starts a new message. It writes an unfinished header or call again."""
        for router in self._routers():
            router.drop_header()
            router.finish(natural=False, suspect=True, exact=True)
        self._text.finish_calls(suspect=True)
        self.turn.reopen()

    def read_rest(self, text: str) -> None:
        """The engine's error holds the rest of the turn, as raw text that begins between two messages."""
        self.abandon()
        self._tap = None
        self._guardrail = None
        self._text = EngineText(self.turn, Content.RAW)
        self.read(Delta(content=text))
        self.flush()

    def _read_past_guardrail(self, deltas: list[Delta]) -> None:
        if self._guardrail and self._guardrail.state is State.SHUT:
            self._hand_over()
            self.turn.stop_keeping_text()  # a resume would pass the guardrail by
        for delta in deltas:
            self._read(delta)

    def _hand_over(self) -> None:
        if self._tap:
            self._tap.hand_over(self._text)
            self._tap = None

    def _read(self, delta: Delta) -> None:
        if self._tap is None:
            self._text.read(delta)
        elif not self._tap.read(delta, self._text):
            self._tap = None

    def _routers(self) -> list[Router]:
        tokens = self.tokens
        return [tokens.router, *self._text.routers] if tokens else self._text.routers
