"""Harmony's grammar: from text and markers to messages, and from messages to fields.

The router is in one of three places:

    between messages   text here is unlabelled, unless it turns out to be the front of a header
    in a header        up to <|message|>, the end of the message, or PATIENCE characters
    in a body          reasoning, an answer, a call's arguments, or unlabelled text

Every marker has a meaning in every place, so no input is an error.
"""

from __future__ import annotations

import re

from ..repairs import Repair
from .events import Answer, Reasoning, Text
from .header import Header, Segment, is_cut_word, late_word, opens_with_header, read_header
from .markers import CHANNEL, CONSTRAIN, END_OF_TEXT, MESSAGE, PATIENCE, RETURN, START, TERMINATORS
from .quotes import Quotes, Style
from .tools import is_complete
from .turn import Call, Turn

_HEADER_FRONT = re.compile(r"(?:assistant\s*)?(?<!\w)to=|assistant\s*to=|assistant\s*\Z")
_BARE_CALL_HEADER = re.compile(r"\s*(?:assistant|analysis|commentary|\s)*to=functions[./]")


class Router:
    __slots__ = (
        "_call", "_early", "_fallback", "_first", "_has_text", "_header", "_header_size", "_kind", "_loose",
        "_loose_size", "_quotes", "_reasoning_field", "_unlabelled", "_waiting", "_watch_quotes", "after_call",
        "broken", "messages", "turn",
    )  # fmt: skip

    def __init__(self, turn: Turn, *, exact: bool = False, reasoning_field: bool = False) -> None:
        self.turn = turn
        self.messages = 0  # bodies that had text and were closed
        self.after_call = False  # set by `finish`: a marker closed a call, and no other had begun
        self.broken: Header | None = None  # the last header, if no body came of it
        self._watch_quotes = not exact
        self._reasoning_field = reasoning_field  # the engine called this reasoning: never guess "answer"
        self._first = True
        self._header: list[Segment] | None = None
        self._header_size = 0
        self._early: str | None = None  # text after a <|message|> that may have come one word too early
        self._kind: Text | None = None
        self._call: Call | None = None
        self._fallback = ""  # arguments that stood in the header
        self._unlabelled = False
        self._has_text = False
        self._loose: list[str] = []  # unlabelled text that is still being written
        self._loose_size = 0
        self._waiting = ""  # unlabelled text that was closed, and waits for what follows
        self._quotes: Quotes | None = None
        self._enter("answer")

    @property
    def in_body(self) -> bool:
        return bool(self._kind or self._call or self._unlabelled)

    @property
    def flowing(self) -> Text | None:
        return None if self.turn.ended or self.turn.called or not self._has_text else self._kind

    def quotes(self) -> Quotes | None:
        """The quotes of the body that a marker would interrupt."""
        if self.turn.ended:
            return None
        if self._header is None:
            return self._quotes
        if not any(mark in text for _, text in self._header for mark in "\"'`~"):
            return None
        header = self._read(closed=False)
        style: Style = "answer" if header.channel == "final" else "reasoning"
        return Quotes("arguments" if header.recipient and header.body.startswith("{") else style, header.body)

    def watch_quotes(self) -> None:
        """Text takes over from token ids."""
        self._watch_quotes = True
        style: Style = "arguments" if self._call else "reasoning" if self._kind is Reasoning else "answer"
        self._quotes = Quotes(style, self._call.arguments if self._call else "")

    def text(self, text: str) -> None:
        turn = self.turn
        if turn.ended:
            turn.drop(text)
        elif self._early is not None:
            self._early_text(self._early + text, last=False)
        elif self._header is not None:
            self._header_text(self._header, text)
        elif text:
            if self._quotes:
                self._quotes.add(text)
            self._has_text = True
            if self._kind:
                turn.say(self._kind, text)
            elif self._call:
                turn.extend_call(self._call, text)
            else:
                self._loose_text(text)

    def marker(self, marker: str) -> None:
        self._settle_early()
        if self.turn.ended:
            self.turn.overrun += len(marker)
        elif marker in TERMINATORS:
            self._close(sealed=True)
            self.turn.mid_message = False
            self.turn.ended |= marker in (RETURN, END_OF_TEXT)
        elif self._header is not None:
            self._header_marker(self._header, marker)
        elif not self.in_body:
            self._begin_header(marker)
        elif marker in (START, CHANNEL):
            self.turn.repairs.add(Repair.MISSING_MARKER)
            if self._call and self._call.data.lstrip().startswith(b"{") and not self._call.scanned().value_end:
                self._call = None  # the model broke off in the middle of its arguments
                self.turn.cut_call()
            self._close(sealed=True)
            self.marker(marker)
        else:
            self.turn.repairs.add(Repair.STRAY_MARKER)
            if marker == CONSTRAIN and self._call and not self._call.data:
                # <|message|> came too early: the header goes on.
                name, self._call = self._call.name, None
                self._header, self._header_size = [(CHANNEL, f"to=functions.{name}"), (marker, "")], 0
                self.turn.called = bool(self.turn.names)

    def finish(self, *, natural: bool, suspect: bool, exact: bool = False) -> None:
        """No more comes. `suspect`: there is a sign of a cut. `exact`: no terminator proves one."""
        turn = self.turn
        self._settle_early()
        if self._header is None and not self.in_body:
            self._take_bare_header()
        unfinished_call = self._header is not None and self._read(closed=False).recipient
        if self._header is not None:
            self._open_body(closed=False, cut=True)
        if self._call and (exact or (suspect and not is_complete(self._call.arguments))):
            self._call = None
            turn.cut_call()
        self._close(sealed=False)
        self._place_waiting(as_answer=natural and not turn.answered and not self._reasoning_field)
        self.after_call = bool(turn.names) and turn.sealed and not unfinished_call

    def drop_header(self) -> None:
        """Forget the unfinished header, which is about to be written again."""
        self._early = None
        if self._header is not None:
            self.broken = self._read(closed=False)
            name = self.broken.recipient
            # Cut after "get", the model may have been writing "get_all".
            if name and self._header[-1][1].endswith(name):
                longer = any(other != name and other.startswith(name) for other in self.turn.tools.names)
                self.broken = None if longer else self.broken
            self._header = None
            self._enter("answer")

    def end_message(self) -> None:
        """Close an open body, as the <|end|> that was stripped from the text would have."""
        if self.in_body:
            self._close(sealed=True)

    def yield_to_engine(self) -> None:
        """The engine delivers the next message itself, so what was undecided here was reasoning."""
        if self._call and not is_complete(self._call.arguments):
            self._call = None  # the start of the call that the engine has parsed
        self.finish(natural=False, suspect=True)

    def _read(self, closed: bool) -> Header:
        turn = self.turn
        return read_header(self._header or (), turn.tools, closed=closed, after_call=turn.called)

    def _enter(self, style: Style) -> None:
        self._has_text = False
        self._quotes = Quotes(style) if self._watch_quotes else None

    def _begin_header(self, marker: str) -> None:
        """Split the text since the last message into unlabelled text and the front of this header."""
        text = self._take_loose()
        at = len(text)
        if at <= PATIENCE and (marker in (MESSAGE, CONSTRAIN) or opens_with_header(text + marker)):
            at = 0
        elif marker != START and (front := _HEADER_FRONT.search(text, max(at - PATIENCE, 0))):
            at = front.start()
        self._set_aside(text[:at])
        self._place_waiting(as_answer=False)
        if marker != START and not self._first:
            self.turn.repairs.add(Repair.MISSING_MARKER)
        self._first = False
        self.turn.begin_header()
        self._header = [(START, text[at:])] if text[at:].strip() else []
        self._header_size = len(text) - at
        self._header_marker(self._header, marker)

    def _take_bare_header(self) -> None:
        """A call whose header has lost every marker is still known by its recipient."""
        if self._loose and _BARE_CALL_HEADER.match("".join(self._loose)):
            text = self._take_loose()
            self._begin_header(START)
            self.text(text)

    def _header_text(self, header: list[Segment], text: str) -> None:
        room = max(PATIENCE - self._header_size, 0)
        header[-1] = (header[-1][0], header[-1][1] + text[:room])
        self._header_size += len(text)
        if len(text) > room:
            self._open_body(closed=False)
            self.text(text[room:])

    def _header_marker(self, header: list[Segment], marker: str) -> None:
        if marker == MESSAGE and header and header[-1] in ((CHANNEL, ""), (CONSTRAIN, "")):
            self._early = ""
        elif marker == MESSAGE:
            self._open_body(closed=True)
        elif self._header_size > PATIENCE or (header and self._ends_header(marker)):
            self._close(sealed=True)
            self.marker(marker)
        else:
            header.append((marker, ""))
            self._header_size += len(marker)

    def _early_text(self, text: str, last: bool) -> None:
        """In `<|channel|><|message|>finalIt is`, the word that the header lacks is glued to the body."""
        header = self._header or [(CHANNEL, "")]
        word = late_word(header[-1][0], text)
        self._early = text if word is None and not last else None
        if self._early is None:
            header[-1] = (header[-1][0], word or "")
            self.turn.repairs.add(Repair.MALFORMED_HEADER)
            self._open_body(closed=True)
            self.text(text.removeprefix(word or ""))

    def _settle_early(self) -> None:
        if self._early is not None:
            self._early_text(self._early, last=True)

    def _ends_header(self, marker: str) -> bool:
        """Whether the marker begins the next message, since this one already has its body."""
        if marker == CONSTRAIN or (marker == CHANNEL and not any("{" in t for _, t in self._header or ())):
            return False
        header = self._read(closed=False)
        return bool(header.body.strip() if marker == START else header.recipient)

    def _open_body(self, closed: bool, cut: bool = False) -> None:
        turn, header = self.turn, self._read(closed)
        self._header, self.broken = None, header
        is_call = bool(header.recipient) and (closed or header.body.startswith("{"))
        body = "" if closed else header.body
        if cut and is_cut_word(body) and (header.channel != "final" or body.startswith("<|")):
            body = ""
        if not closed and (body.strip() or not cut):
            turn.repairs.add(Repair.MISSING_MARKER)
        elif header.irregular:
            turn.repairs.add(Repair.MALFORMED_HEADER)
        wanted = is_call and turn.tools.offered and (turn.tools.parallel or not turn.called)
        if header.foreign or (turn.called and not wanted and (closed or body.strip())):
            turn.ended, self.broken = True, None
            turn.repairs.add(Repair.RUN_ON)
            turn.drop(body)
            return
        if header.scraps and not turn.called and not (is_call and header.scraps == header.body):
            turn.message(Reasoning, header.scraps)
        if wanted and header.recipient:
            self._call, self._fallback = turn.begin_call(header.recipient), header.body if closed else ""
            self._enter("arguments")
        else:
            if is_call:
                turn.repairs.add(Repair.CALL_WITHOUT_TOOLS)
            self._open_text(header, labelled=closed or is_call)
        self.text(body if body.strip() or not cut else "")

    def _open_text(self, header: Header, labelled: bool) -> None:
        if header.channel == "final" or (labelled and header.channel == "commentary"):
            self._kind = Answer
        elif labelled and header.channel is None and not header.recipient:
            self._unlabelled = True
        else:
            self._kind = Reasoning
        if self._kind:
            self.turn.begin_text(self._kind, preamble=header.channel == "commentary")
        self._enter("reasoning" if self._kind is Reasoning else "answer")

    def _close(self, sealed: bool) -> None:
        turn = self.turn
        if self._header is None and not self.in_body:
            self._take_bare_header()
        if self._header is not None:
            self._open_body(closed=False, cut=True)
        if self._call:
            if not self._call.data:
                turn.extend_call(self._call, self._fallback)
            turn.routed += (self._call.fingerprint,)
            turn.end_call(self._call)
        if self._call or (self._kind is Answer and self._has_text):
            turn.sealed = sealed
        if self.in_body and (self._has_text or self._call):
            self.messages, self.broken = self.messages + 1, None
        self._set_aside(self._take_loose())
        self._kind, self._call, self._unlabelled, self._first = None, None, False, False
        self._enter("answer")

    def _loose_text(self, text: str) -> None:
        self._loose.append(text)
        self._loose_size += len(text)
        turn = self.turn
        held = self._loose_size + len(self._waiting)
        if held > (PATIENCE if turn.called else turn.settings.max_held_chars):
            text = self._take_loose()
            self._place_waiting(as_answer=False)
            turn.repairs.add(Repair.RUN_ON if turn.called else Repair.UNLABELLED_TEXT)
            self._kind, self._unlabelled = Reasoning, False
            turn.message(Reasoning, text)

    def _take_loose(self) -> str:
        text = "".join(self._loose)
        self._loose, self._loose_size = [], 0
        return text

    def _set_aside(self, text: str) -> None:
        if text.strip() not in ("", "assistant"):
            self._place_waiting(as_answer=False)
            self._waiting = text

    def _place_waiting(self, as_answer: bool) -> None:
        text, self._waiting = self._waiting, ""
        if text:
            turn = self.turn
            if not turn.called:
                turn.repairs.add(Repair.UNLABELLED_TEXT)
            ended, turn.ended = turn.ended, False  # the text was written before the end
            turn.message(Answer if as_answer else Reasoning, text)
            turn.ended |= ended
