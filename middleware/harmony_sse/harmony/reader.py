"""Reads one turn from whatever the engine sends: text fields, parsed calls or token ids."""

from __future__ import annotations

from collections.abc import Sequence

from ..repairs import Repair
from .engine_calls import CallPiece, EngineCalls
from .events import Answer, Reasoning, Text
from .fields import Field
from .lexer import Lexer
from .markers import CHANNEL, END, HEADER_MARKERS, ID_OF, MARKER_OF, PATIENCE
from .router import Router
from .tokens import TokenReader, Vocabulary
from .turn import Turn

_HEADER_IDS = frozenset(ID_OF[marker] for marker in HEADER_MARKERS)


class TurnReader:
    """One generation's way into a turn. A resume continues it; a retry gets a new one."""

    __slots__ = (
        "_calls", "_content", "_engine_answer", "_engine_calls", "_engine_text", "_in_reasoning", "_lexer", "_raw",
        "_reasoning", "_unproven", "_vocabulary", "deltas", "id_count", "tokens", "turn",
    )  # fmt: skip

    def __init__(
        self, turn: Turn, *, spellings: bool = False, raw: bool = False, vocabulary: Vocabulary | None = None
    ) -> None:
        """`raw`: content comes from /v1/completions. `vocabulary`: token ids were asked for."""
        self.turn = turn
        self.tokens: TokenReader | None = None  # set once the ids have proved to be Harmony
        self.id_count = self.deltas = 0  # in this generation
        self._raw = raw
        self._in_reasoning = False
        self._vocabulary = vocabulary
        self._unproven: list[int] = []
        self._reasoning = Field(turn, Reasoning)
        self._content = Field(turn, Answer, spellings=spellings or raw, raw=raw)
        self._calls: EngineCalls | None = None
        self._lexer: Lexer | None = None  # for a resume that comes back as text
        self._engine_answer = self._engine_text = 0  # what the engine itself made of the ids
        self._engine_calls: tuple[str, ...] = ()

    @property
    def wavering(self) -> bool:
        return not self.tokens and (self._content.wavering or self._reasoning.wavering)

    @property
    def resumable(self) -> bool:
        """Whether the ids of the whole turn are known."""
        return self.tokens is not None and self._lexer is None

    def flowing(self, field: Text) -> Text | None:
        """Where more of the same plain text would go at once, if anywhere."""
        if self.tokens:
            return None if self._lexer or self.tokens.mid_character else self.tokens.router.flowing
        if self._vocabulary:
            return None
        return (self._content if field is Answer else self._reasoning).flowing

    def read(self, reasoning: str, content: str, calls: Sequence[CallPiece] = (), ids: Sequence[int] = ()) -> None:
        has_text = bool(reasoning or content or calls)
        self.deltas += has_text
        if ids:
            self.id_count += len(ids)
        if self._vocabulary and not self.tokens:
            ids = self._prove(self._vocabulary, ids, has_text)
        if self.tokens and not ids and has_text:
            self._ids_have_stopped(self.tokens)
        if self.tokens:
            self._read_tapped(self.tokens, content, calls, ids)
            self._engine_text += len(reasoning) + len(content)
            return
        if reasoning:
            self._content.spellings, self._in_reasoning = False, True
            self._reasoning.feed(reasoning)
        if content:
            if self._in_reasoning:
                self._leave_reasoning()
            self._content.feed(content)
        for piece in calls:
            self._engine_call(piece)
        if self._vocabulary and (self.turn.events or self._calls):
            self._vocabulary, self._unproven = None, []  # the deltas were used, so they stay the truth

    def end_text(self) -> None:
        """The text so far is a whole message, and the engine delivers the next one."""
        for field in (self._reasoning, self._content):
            field.flush()
            if field.router:
                field.router.yield_to_engine()

    def flush(self) -> None:
        """Nothing more comes from this generation. Bodies stay open, as a resume may continue them."""
        if self._vocabulary and not self.deltas and not MARKER_OF.keys().isdisjoint(ids := self._unproven):
            self._start_tap(self._vocabulary).feed(ids)  # text with no header, of which the engine made nothing
        if self._lexer:
            self._lexer.flush()
        self._reasoning.flush()
        self._content.flush()
        if self._calls:
            self._calls.flush()

    def finish(self, *, natural: bool, suspect: bool) -> None:
        turn = self.turn
        if self.tokens and not self._lexer:
            self.tokens.finish(natural)
            if not self._raw and (self._engine_answer, self._engine_calls) != (turn.answer_size, tuple(turn.names)):
                turn.repairs.add(Repair.TAPPED)
        for router in self._routers():
            router.finish(natural=natural, suspect=suspect)
            turn.ended |= router.after_call and not self._calls
        if self._calls:
            self._calls.finish(suspect)

    def abandon(self) -> None:
        """Another generation takes over. It writes an unfinished header or call again."""
        for router in self._routers():
            router.drop_header()
            router.finish(natural=False, suspect=True, exact=True)
        if self._calls:
            self._calls.finish(suspect=True)
        self.turn.reopen()

    def continue_raw(self) -> None:
        """The next generation continues from `tokens.ids`, through /v1/completions."""
        self._raw, self.id_count, self.deltas = True, 0, 0

    def restart_raw(self) -> None:
        """What follows is raw text that begins between two messages."""
        turn = self.turn
        self._reasoning, self._content = Field(turn, Reasoning), Field(turn, Answer, raw=True)
        self.tokens = self._vocabulary = self._calls = self._lexer = None

    def _leave_reasoning(self) -> None:
        self._in_reasoning = False
        if self._reasoning.wavering:
            self._reasoning.flush()
        if not self.turn.answered:
            self.turn.other_field()

    def _routers(self) -> list[Router]:
        routers = (self.tokens and self.tokens.router, self._reasoning.router, self._content.router)
        return [router for router in routers if router]

    def _prove(self, vocabulary: Vocabulary, ids: Sequence[int], has_text: bool) -> Sequence[int]:
        """Ids from another vocabulary, or with the headers left out, must not be trusted."""
        self._content.spellings &= not ids or self._raw
        self._unproven += ids
        if ID_OF[CHANNEL] in ids or (not has_text and not self.deltas and not _HEADER_IDS.isdisjoint(ids)):
            ids = self._unproven
            self._start_tap(vocabulary)
        elif len(self._unproven) > self.turn.settings.max_held_chars + PATIENCE:
            self._vocabulary, self._unproven = None, []
        return ids

    def _ids_have_stopped(self, tokens: TokenReader) -> None:
        """Text with no ids. Where the engine has been in step with them so far, its text takes over."""
        turn = self.turn
        in_step = self._engine_text == turn.text_size and not (self._engine_calls or turn.called)
        if in_step and not self._raw and (tokens.router.flowing or tokens.ids[-1] == ID_OF[END]):
            self.tokens = self._vocabulary = None
            if tokens.router.flowing:
                turn.separate()

    def _start_tap(self, vocabulary: Vocabulary) -> TokenReader:
        turn = self.turn
        self._reasoning, self._content = Field(turn, Reasoning), Field(turn, Answer)
        self._unproven, turn.kept = [], None
        self.tokens = TokenReader(Router(turn, exact=True), vocabulary)
        return self.tokens

    def _read_tapped(self, tokens: TokenReader, content: str, calls: Sequence[CallPiece], ids: Sequence[int]) -> None:
        if self._raw and content and not self.id_count and not self._lexer:
            tokens.router.watch_quotes()
            self._lexer = Lexer(tokens.router, self.turn.settings.max_held_chars)
        if self._lexer:
            self._lexer.feed(content)
        elif ids:
            tokens.feed(ids)
        self._engine_answer += len(content)
        if calls and len(self._engine_calls) <= self.turn.settings.max_calls:
            self._engine_calls += tuple(piece.name for piece in calls if piece.name)

    def _engine_call(self, piece: CallPiece) -> None:
        if self._calls is None:
            self.end_text()
            self._calls = EngineCalls(self.turn)
            if piece.whole and self.deltas == 1 and self._content.router:  # an unstreamed message has no order
                self.turn.other_field()
        self._calls.feed(piece)
