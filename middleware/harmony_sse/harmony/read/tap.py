"""Reads a turn from the token ids that an engine sends beside its deltas, for as long as they pass their check.

The ids are not used before they have shown a header. Until then, and once they have failed, the
engine's deltas are read, and the turn goes on from where the ids left it.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...base.errors import LimitExceeded
from ...repairs import Repair
from ..call import Call
from ..events import Answer, CallDelta, Delta, Destination, HeldArguments, Reasoning, Text
from ..grammar.router import Router
from ..markers import END, HEADER_IDS, MARKER_OF, PATIENCE
from ..turn import Turn
from .engine_text import EngineText
from .id_check import EngineField, IdCheck, Spelling, field_of
from .tokens import TokenReader, Vocabulary


class TapReader:
    def __init__(self, turn: Turn, vocabulary: Vocabulary, *, raw: bool, tokens: TokenReader | None = None) -> None:
        """`tokens` has read the turn so far, where this generation continues it."""
        self.tokens = tokens  # set once the ids have shown a header
        self._turn = turn
        self._expects_raw = raw
        self._vocabulary = vocabulary
        self._check = IdCheck(vocabulary, raw=raw)
        self._unproven: list[int] = []
        self._has_text = False
        # What the engine itself made of the ids.
        self._answer_size = 0
        self._calls: list[Call] = []
        self._latest_call: CallDelta | None = None

    def destination_of(self, delta: Delta) -> Destination | None:
        """Where more deltas like this plain one would go at once, if they had their own ids."""
        if not self.tokens or self.tokens.is_mid_character or self._check.deltas:
            return None
        kind = self.tokens.router.destination
        if not delta.content and not delta.reasoning:
            return kind if kind is HeldArguments else None
        # White space alone does not show that the engine has begun a field, so the next text may yet have to wait.
        return kind if field_of(delta) is self._check.field else None

    def read(self, delta: Delta, text: EngineText) -> bool:
        """Returns whether the ids are still trusted. If not, `text` has been given all that it needs to go on."""
        if self.tokens and self._check.agrees(delta):
            self._answer_size += len(delta.content)
            self.tokens.feed(delta.ids)
            return True
        if not self._check.check(delta):
            self.hand_over(text)
            return False
        if self._check.is_waiting and (self.tokens or not delta.has_text):
            return True
        return self._release(text)

    def flush(self, text: EngineText) -> None:
        self._release(text)
        has_markers = not MARKER_OF.keys().isdisjoint(self._unproven)
        if has_markers and not self._has_text:
            self._start(text)  # text with no header, of which the engine made nothing

    def finish(self, *, natural: bool) -> None:
        if not self.tokens:
            return
        turn = self._turn
        self.tokens.finish(natural=natural)
        is_raw = self._check.spelling is Spelling.RAW
        if is_raw and not self._expects_raw:
            turn.repairs.add(Repair.LEAKED_HARMONY)
        if is_raw or turn.is_stopped:
            return
        engine_made = (self._answer_size, [call.name for call in self._calls])
        if engine_made != (turn.answer_size, turn.names):
            turn.repairs.add(Repair.TAPPED)
        has_result = turn.answered or turn.has_call or turn.has_fallback
        has_ended_cleanly = natural and self.tokens.ends_in_terminator
        if has_ended_cleanly and not has_result:
            self._fall_back_on_engine_calls()

    def _release(self, text: EngineText) -> bool:
        ids, deltas = self._check.release()
        if not self.tokens:
            self._unproven += ids
            if HEADER_IDS.isdisjoint(ids):
                return self._read_unproven(deltas, text)
            self._start(text)
        elif ids:
            self.tokens.feed(ids)
        for delta in deltas:
            self._answer_size += len(delta.content)
            self._note_calls(delta.calls)
        return True

    def _read_unproven(self, deltas: list[Delta], text: EngineText) -> bool:
        """Once the engine's text has been used, it stays the truth."""
        for delta in deltas:
            self._has_text |= delta.has_text
            text.read(delta)
        is_too_long = len(self._unproven) > self._turn.settings.max_held_chars + PATIENCE
        text_was_used = self._turn.has_events or text.has_calls
        return not text_was_used and not is_too_long

    def _start(self, text: EngineText) -> None:
        text.forget()
        self._turn.stop_keeping_text()
        self.tokens = TokenReader(Router(self._turn, exact=True), self._vocabulary)
        self.tokens.feed(self._unproven)
        self._unproven = []

    def _note_calls(self, deltas: Sequence[CallDelta]) -> None:
        settings = self._turn.settings
        for delta in deltas:
            if self._begins_a_call(delta) and len(self._calls) <= settings.max_calls:
                self._calls.append(Call(delta.name, delta.id, delta.extra, parsed=True))
                self._latest_call = delta
            call = self._calls[-1]
            call.extend(delta.arguments)
            if call.size > settings.max_arguments_bytes:
                raise LimitExceeded("a tool call's arguments", f"max_arguments_bytes={settings.max_arguments_bytes}")

    def _begins_a_call(self, delta: CallDelta) -> bool:
        latest = self._latest_call
        if latest is None or delta.whole:
            return True
        return bool(delta.name) and (delta.index, delta.name) != (latest.index, latest.name)

    def _fall_back_on_engine_calls(self) -> None:
        for call in self._calls:
            name = self._turn.tools.clean(call.name)
            if name and END not in call.name:
                call.rename(name)
                self._turn.fall_back_on_call(call)

    def hand_over(self, text: EngineText) -> None:
        """The ids are trusted no longer, and those that wait are dropped."""
        spelling = self._check.spelling
        if self.tokens and spelling in (Spelling.RAW, Spelling.STRIPPED):
            text.continue_raw(self.tokens.router, stripped=spelling is Spelling.STRIPPED)
        elif self.tokens:
            self._hand_over_parsed(self.tokens.router, text)
        for delta in self._check.deltas:
            text.read(delta)

    def _hand_over_parsed(self, router: Router, text: EngineText) -> None:
        """What the router holds of the present message goes where the engine had put it."""
        turn = self._turn
        router.drop_header()
        call = router.give_up_call()
        held = router.give_up_text() if self._check.is_in_step else ""
        if call and not call.has_gone_out:
            turn.forget_call(call)
        router.finish(natural=False, suspect=True)
        turn.separate()
        text.continue_parsed()
        if held:
            kind: Text = Answer if self._check.field is EngineField.CONTENT else Reasoning
            turn.say_message(kind, held)
            turn.separate()
        if call:
            self._hand_over_call(call, text)

    def _hand_over_call(self, call: Call, text: EngineText) -> None:
        first = self._latest_call
        arguments = self._engine_arguments(call)
        if not call.has_gone_out:
            if first and arguments is not None:
                so_far = CallDelta(first.index, first.id, first.name, arguments, first.extra)
                text.read(Delta(calls=[so_far]))
        elif first and arguments == call.arguments:
            text.adopt_call(call, first)
        else:
            self._turn.cut_call(call)  # the client has other arguments than the engine's
            self._turn.end()

    def _engine_arguments(self, call: Call) -> str | None:
        """What the engine has sent of the open call's arguments. None if it has not begun that call."""
        earlier_calls = len(self._turn.names)
        if call.has_gone_out:
            earlier_calls -= 1
        if len(self._calls) <= earlier_calls:
            return None
        return self._calls[-1].arguments
