"""Reads a turn from an engine's own deltas: two text fields, and the calls that it has parsed."""

from __future__ import annotations

import re

from .call import Call
from .delta import CallDelta, Delta
from .engine_calls import EngineCalls
from .events import Answer, Flowing, HeldArguments, Reasoning
from .fields import Content, Field
from .router import Router
from .turn import Turn


class EngineText:
    __slots__ = ("_calls", "_content", "_expected", "_in_reasoning", "_is_gathering", "_reasoning", "_turn")

    def __init__(self, turn: Turn, expected: Content) -> None:
        self._turn = turn
        self._expected = expected  # until the engine shows more of itself
        self._in_reasoning = False
        self._is_gathering = False  # the last delta was part of a call that will go out whole
        self._reasoning: Field | None = None
        self._content: Field | None = None
        self._calls: EngineCalls | None = None

    @property
    def has_calls(self) -> bool:
        return self._calls is not None

    @property
    def is_undecided(self) -> bool:
        """Whether text is held that will most likely go out unchanged."""
        return not self._is_gathering and any(field.is_undecided for field in self._fields())

    @property
    def is_in_reasoning(self) -> bool:
        """Whether that is the field that the engine last wrote."""
        return self._in_reasoning

    @property
    def doubtful(self) -> re.Pattern[str] | None:
        return self._content.doubtful if self._content else None

    @property
    def routers(self) -> list[Router]:
        return [field.router for field in self._fields() if field.router]

    def flowing(self, delta: Delta) -> Flowing | None:
        """What more plain deltas like this one would become, if that is certain."""
        if delta.calls:
            return HeldArguments if self._calls and self._calls.holds(delta.calls[0]) else None
        field = self._content if delta.content else self._reasoning
        return field.flowing if field and delta.has_text else None

    def read(self, delta: Delta) -> None:
        self._is_gathering = bool(delta.calls) and delta.is_plain and not self._turn.tools.streams
        if self._calls and (delta.reasoning.strip() or delta.content.strip()):
            self._calls.before_text()
        if delta.ids and self._expected is Content.ANY_SPELLING:
            self._expected = Content.MAYBE_RAW
        if delta.reasoning:
            self._read_reasoning(delta.reasoning)
        if delta.content:
            self._read_content(delta.content)
        for call in delta.calls:
            is_unordered = call.whole and bool(delta.content)
            self._engine_calls(is_unordered=is_unordered).feed(call)

    def flush(self) -> None:
        """Place the text that was held in case more followed."""
        for field in self._fields():
            field.flush()
        if self._calls:
            self._calls.flush()

    def finish_calls(self, *, suspect: bool) -> None:
        if self._calls:
            self._calls.finish(suspect=suspect)

    def forget(self) -> None:
        """Token ids take over from the beginning, before any of this text has gone out."""
        self._reasoning = None
        self._content = None

    def continue_raw(self, router: Router, *, stripped: bool) -> None:
        """The content carries on from token ids, which `router` has read."""
        self._content = Field.continuing(router, stripped=stripped)

    def continue_parsed(self) -> None:
        self._expected = Content.PARSED

    def adopt_call(self, call: Call, first: CallDelta) -> None:
        self._engine_calls(is_unordered=False).adopt(call, first)

    def _fields(self) -> list[Field]:
        return [field for field in (self._reasoning, self._content) if field]

    def _read_reasoning(self, text: str) -> None:
        if self._reasoning is None:
            self._reasoning = Field(self._turn, Reasoning, Content.PARSED)
            if self._expected is not Content.RAW:
                self._expected = Content.PARSED
        self._in_reasoning = True
        self._reasoning.feed(text)

    def _read_content(self, text: str) -> None:
        if self._in_reasoning:
            self._leave_reasoning()
        if self._content is None:
            self._content = Field(self._turn, Answer, self._expected)
        self._content.feed(text)

    def _leave_reasoning(self) -> None:
        self._in_reasoning = False
        if self._reasoning and self._reasoning.is_undecided:
            self._reasoning.flush()
        if not self._turn.answered:
            self._turn.go_on()

    def _engine_calls(self, *, is_unordered: bool) -> EngineCalls:
        """`is_unordered`: the call stands beside content in an unstreamed message, so no end comes before it."""
        if self._calls is None:
            self._end_text()
            self._calls = EngineCalls(self._turn)
            if is_unordered and self._content and self._content.router:
                self._turn.go_on()
        return self._calls

    def _end_text(self) -> None:
        """The engine delivers the next message itself, so what was undecided here was reasoning."""
        self.flush()
        for router in self.routers:
            call = router.open_call
            if call and not call.is_complete:
                router.give_up_call()  # it is the start of the call that the engine has parsed
                self._turn.forget_call(call)
            router.finish(natural=False, suspect=True)
