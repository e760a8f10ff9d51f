"""Harmony's grammar: from text and markers to messages.

The router is in one of three places:

    BETWEEN   messages. Text here is unlabelled, unless it turns out to be the front of a header
    HEADER    up to <|message|>, the end of the message, or PATIENCE characters
    BODY      of a message. Its header chooses the kind, and `bodies.py` has the rules for each

Every marker has a meaning in every place, so no input is an error. At most one closed body waits to
learn what follows it.
"""

from __future__ import annotations

import re
from enum import Enum, auto

from ...repairs import Repair
from ..call import Call
from ..events import Answer, Destination, HeldArguments, Reasoning
from ..markers import CALL, CHANNEL, CONSTRAIN, END, END_OF_TEXT, MESSAGE, PATIENCE, RETURN, START, TERMINATORS
from ..quotes import Quotes
from ..turn import Turn
from .bodies import Arguments, Body, Closer, Labelled, Preamble, Sequel, Unlabelled
from .header import Header, is_cut_word, opens_with_header
from .open_header import OpenHeader

_HEADER_FRONT = re.compile(r"(?:assistant\s*)?(?<!\w)to=|assistant\s*to=|assistant\s*\Z")
_BARE_CALL_HEADER = re.compile(r"\s*(?:assistant|analysis|commentary|\s)*to=functions[./]")
_RECIPIENT_AT_END = re.compile(r"\s?to=(\S+)\s?\Z")


class Place(Enum):
    BETWEEN = auto()
    HEADER = auto()
    BODY = auto()


class Router:
    def __init__(self, turn: Turn, *, exact: bool = False, reasoning_field: bool = False) -> None:
        """`exact`: the markers come from token ids, so none is quoted."""
        self.turn = turn
        self.messages = 0  # bodies that had text and were closed
        self.is_mid_message = False  # a header has begun since the last terminator
        self._watches_quotes = not exact
        self._may_answer = not reasoning_field  # what the engine called reasoning is never guessed to be the answer
        self._is_first = True  # the prompt holds the first message's <|start|>
        self._header: OpenHeader | None = None
        self._broken: Header | None = None  # the last header, while no text has come of it
        self._waiting: Body | None = None
        self._has_call_marker = False  # <|call|> has closed the body that waits
        self._body: Body
        self._quotes: Quotes | None
        self._tail: str  # the end of the body
        self._go_between()

    @property
    def place(self) -> Place:
        if self._header:
            return Place.HEADER
        is_between = isinstance(self._body, _Between) and not self._body.has_overflowed
        return Place.BETWEEN if is_between else Place.BODY

    @property
    def is_in_body(self) -> bool:
        """Whether a message is being written, and not text that was invented after the turn."""
        return self.place is Place.BODY and not self.turn.ended

    @property
    def destination(self) -> Destination | None:
        """Where text with no marker in it would go at once, if anywhere."""
        if self.turn.takes_text:
            return self._body.destination
        call = self.open_call
        return HeldArguments if call and not self._waiting and self.turn.holds_arguments(call) else None

    @property
    def held(self) -> list[str]:
        """The unlabelled texts that have no place yet."""
        bodies = (self._waiting, self._body)
        return [body.held for body in bodies if body and body.held.strip()]

    @property
    def open_call(self) -> Call | None:
        return self._body.call if isinstance(self._body, Arguments) else None

    @property
    def broken_header(self) -> Header | None:
        """The last header, if it is unfinished or no text came of it."""
        return self._header.read_unless_cut_in_a_name() if self._header else self._broken

    @property
    def ends_with_a_call(self) -> bool:
        """Whether a marker closed a call, and no header of another has begun."""
        has_begun_another = self._broken is not None and self._broken.recipient is not None
        return bool(self.turn.names) and self.turn.is_sealed and not has_begun_another

    def quotes(self) -> Quotes | None:
        """The quotes of the body that a marker would interrupt."""
        if self.turn.ended:
            return None
        return self._header.quotes() if self._header else self._quotes

    def watch_quotes(self) -> None:
        """Text takes over from token ids."""
        call = self.open_call
        self._watches_quotes = True
        self._quotes = Quotes(self._body.style, call.arguments if call else "")

    def text(self, text: str) -> None:
        if self.turn.ended:
            self.turn.drop(text)
        elif self._header:
            self._header_text(self._header, text)
        elif text:
            self._body_text(text)

    def marker(self, marker: str) -> None:
        self._end_early_text()
        if self.turn.ended:
            self.turn.skip(len(marker))
        elif marker in TERMINATORS:
            self._terminator(marker)
        elif self._header:
            self._header_marker(self._header, marker)
        elif self.place is Place.BETWEEN:
            self._begin_header(marker)
        elif marker in (START, CHANNEL):
            self._header_in_body(marker)
        else:
            self._stray_marker(marker)

    def end_message(self) -> None:
        """Close an open body, as the <|end|> that was stripped from the text would have."""
        if self.place is Place.BODY:
            self._close(Closer.END)

    def finish(self, *, natural: bool, suspect: bool, exact: bool = False) -> None:
        """No more comes. `suspect`: there is a sign of a cut. `exact`: the lack of a terminator proves one."""
        self._end_early_text()
        self._take_bare_header()
        if self._header:
            self._open_body(self._header, closed=False, cut=True)
        call = self.open_call
        if call and _is_cut(call, suspect=suspect, exact=exact):
            self.turn.cut_call(call)
            self._leave_body()
        self._close(Closer.NOTHING)
        self._settle(Sequel.NATURAL_END if natural else Sequel.CUT)

    def note_forced_header(self) -> None:
        """The header that was just read stood in a resume's prompt, so the model has not chosen an empty answer."""
        if self._body.is_empty and isinstance(self._body, Labelled):
            self._enter(Labelled(self.turn, Answer))

    def drop_header(self) -> None:
        """Forget the unfinished header, which is about to be written again."""
        self._broken = self.broken_header
        self._header = None

    def give_up_call(self) -> Call | None:
        """Leave the open call, for the engine's own reading of it."""
        call = self.open_call
        if call:
            self._go_between()
        return call

    def give_up_text(self) -> str:
        """Leave the unlabelled text that is being written, for the engine's own reading of it."""
        text = self._body.held
        if text:
            self._settle(Sequel.MESSAGE)
            self._go_between()
        return text

    # Between messages

    @property
    def _is_cleanly_between(self) -> bool:
        """Whether no text has come since the last message."""
        return self._body.is_empty and isinstance(self._body, _Between)

    def _go_between(self) -> None:
        self._enter(_Between(self.turn, may_answer=self._may_answer))

    def _begin_header(self, marker: str, front: str = "") -> None:
        """`front`: words of this header that stood at the end of the last body."""
        front = self._take_header_front(marker) + front
        self._close_body(Closer.HEADER)
        self._settle(Sequel.MESSAGE)
        if self.turn.ended:
            self.turn.skip(len(marker))
            return
        if marker != START and not self._is_first:
            self.turn.repairs.add(Repair.MISSING_MARKER)
        self._is_first = False
        self.is_mid_message = True
        self.turn.begin_header()
        segments = [(START, front)] if front.strip() else []
        self._header = OpenHeader(self.turn, segments, len(front))
        self._header_marker(self._header, marker)

    def _take_header_front(self, marker: str) -> str:
        """The end of the text since the last message, as far as it belongs to the header that `marker` is in."""
        text = self._body.held
        front = text[_header_start(text, marker) :]
        self._body.take_back(front)
        return front

    def _take_bare_header(self) -> None:
        """A call whose header has lost every marker is still known by its recipient."""
        body = self._body
        if isinstance(body, _Between) and not body.is_empty and _BARE_CALL_HEADER.match(body.held):
            text = body.take()
            self._begin_header(START)
            self.text(text)

    # In a header

    def _header_text(self, header: OpenHeader, text: str) -> None:
        if header.awaits_late_word:
            self._early_text(header, text, last=False)
        elif rest := header.add_text(text):
            self._open_body(header, closed=False)
            self.text(rest)

    def _header_marker(self, header: OpenHeader, marker: str) -> None:
        if marker == MESSAGE and header.lacks_a_word:
            header.await_late_word()
        elif marker == MESSAGE:
            self._open_body(header, closed=True)
        elif header.is_ended_by(marker):
            self._close(Closer.HEADER)
            self.marker(marker)
        else:
            header.add_marker(marker)

    def _early_text(self, header: OpenHeader, text: str, *, last: bool) -> None:
        body = header.add_early_text(text, last=last)
        if body is not None:
            self.turn.repairs.add(Repair.MALFORMED_HEADER)
            self._open_body(header, closed=True)
            self.text(body)

    def _end_early_text(self) -> None:
        if self._header and self._header.awaits_late_word:
            self._early_text(self._header, "", last=True)

    def _open_body(self, open_header: OpenHeader, *, closed: bool, cut: bool = False) -> None:
        """`closed`: <|message|> came. `cut`: the message ended in its header."""
        header = open_header.read(closed=closed)
        text = "" if closed else _text_in(header, cut)
        self._header = None
        self._broken = header
        is_only_a_header = cut and not text
        if not closed and not is_only_a_header:
            self.turn.repairs.add(Repair.MISSING_MARKER)
        elif header.irregular:
            self.turn.repairs.add(Repair.MALFORMED_HEADER)

        has_arguments = _has_arguments(header, closed)
        is_message = closed or bool(text.strip())
        is_out_of_turn = is_message and not self._may_follow(is_call=has_arguments)
        if header.other_role or is_out_of_turn:
            self._drop_run_on(text)
        else:
            self._begin_body(header, closed, has_arguments)
            self.text(text)

    def _drop_run_on(self, text: str) -> None:
        """The model has gone on past the end of its turn."""
        self._broken = None
        self.turn.repairs.add(Repair.RUN_ON)
        self.turn.end()
        self.turn.drop(text)

    def _begin_body(self, header: Header, closed: bool, has_arguments: bool) -> None:
        prose_is_arguments = has_arguments and header.prose == header.body
        if header.prose and not self.turn.takes_only_calls and not prose_is_arguments:
            self.turn.say_message(Reasoning, header.prose)
        if has_arguments:
            self._enter(self._addressed_body(header, closed))
        else:
            self._note_lost_call(header, closed)
            self._enter(self._plain_body(header, closed))

    def _may_follow(self, *, is_call: bool) -> bool:
        turn = self.turn
        if not turn.takes_only_calls:
            return True
        return is_call and (turn.takes_another_call or not turn.has_call)

    def _note_lost_call(self, header: Header, closed: bool) -> None:
        turn = self.turn
        breaks_a_promise = turn.answer_size > 0 and not closed and header.channel != "final"
        if turn.tools.declares(header.recipient) or (turn.tools.offered and breaks_a_promise):
            turn.lose_call()

    def _addressed_body(self, header: Header, closed: bool) -> Body:
        turn = self.turn
        is_final = header.channel == "final"
        is_undecided = (turn.tools.json_answer or turn.tools.may_grow) and not is_final
        if turn.tools.offered or is_undecided:
            return Arguments(turn, header.recipient or "", header.body if closed else "")
        turn.repairs.add(Repair.CALL_WITHOUT_TOOLS)
        return Labelled(turn, Answer if is_final else Reasoning)

    def _plain_body(self, header: Header, closed: bool) -> Body:
        turn = self.turn
        if header.channel == "final":
            return Labelled(turn, Answer, may_be_empty=closed and not header.irregular)
        if header.channel == "analysis" or not closed:
            return Labelled(turn, Reasoning)
        on_commentary = header.channel == "commentary"
        if on_commentary and turn.has_reasoning and turn.tools.offered:
            return Preamble(turn)
        return Unlabelled(turn, may_answer=self._may_answer, on_commentary=on_commentary)

    # In a body

    def _enter(self, body: Body) -> None:
        self._body = body
        self._tail = ""
        self._quotes = Quotes(body.style) if self._watches_quotes else None

    def _body_text(self, text: str) -> None:
        if self._waiting and self._is_followed_by(text):
            self._settle(Sequel.MESSAGE)
        if self._quotes:
            self._quotes.add(text)
        if self.turn.tools.offered:
            self._tail = (self._tail + text[-PATIENCE:])[-PATIENCE:]
        self._body.write(text)

    def _is_followed_by(self, text: str) -> bool:
        """Whether the waiting body must be settled before `text`, which stands after it, can be written."""
        if isinstance(self._waiting, Arguments) or self._has_call_marker:
            return bool(text.strip())
        return isinstance(self._body, Unlabelled) and not self._body.fits(text)

    def _header_in_body(self, marker: str) -> None:
        self.turn.repairs.add(Repair.MISSING_MARKER)
        front = self._recipient_at_end()
        self._body.take_back(front)
        self._close(Closer.HEADER)
        self._begin_header(marker, front)

    def _recipient_at_end(self) -> str:
        """The end of the body, if it addresses a declared tool."""
        found = _RECIPIENT_AT_END.search(self._tail)
        if not found:
            return ""
        tools = self.turn.tools
        name = tools.clean(found[1])
        return found[0] if tools.declares(name) else ""

    def _stray_marker(self, marker: str) -> None:
        self.turn.repairs.add(Repair.STRAY_MARKER)
        call = self.open_call
        if marker == CONSTRAIN and call and not call.size:
            # <|message|> came too early: the header goes on.
            self.turn.forget_call(call)
            self._go_between()
            self._header = OpenHeader(self.turn, [(CHANNEL, f"to=functions.{call.name}"), (marker, "")])

    def _terminator(self, marker: str) -> None:
        self._close(Closer.END if marker == END else Closer.STOP)
        self.is_mid_message = False
        if marker in (RETURN, END_OF_TEXT):
            self._settle(Sequel.NATURAL_END)
            self.turn.end()
        elif marker == CALL and self._waiting:
            self._has_call_marker = True
        elif marker == CALL:
            self.turn.note_call_marker()

    def _close(self, closer: Closer) -> None:
        """End the message, wherever in it the router is."""
        self._take_bare_header()
        if self._header:
            self._open_body(self._header, closed=False, cut=True)
        self._close_body(closer)
        self._is_first = False

    def _close_body(self, closer: Closer) -> None:
        if self._is_cleanly_between:
            return
        body = self._body
        if body.close(closer):
            self._settle(Sequel.MESSAGE)
            self._waiting = body
        self._leave_body()

    def _leave_body(self) -> None:
        if self.is_in_body and not self._body.is_empty:
            self.messages += 1
            self._broken = None
        self._go_between()

    def _settle(self, sequel: Sequel) -> None:
        waiting = self._waiting
        self._waiting = None
        if waiting:
            waiting.settle(sequel)
        if self._has_call_marker:
            self._has_call_marker = False
            self.turn.note_call_marker()


class _Between(Unlabelled):
    """Text that has no header at all."""


def _is_cut(call: Call, *, suspect: bool, exact: bool) -> bool:
    """Whether a call that no terminator closed has broken off."""
    if exact:
        return True
    return suspect and not call.is_complete


def _header_start(text: str, marker: str) -> int:
    """Where, in the text before `marker`, the marker's header begins."""
    if not text:
        return 0
    is_short = len(text) <= PATIENCE
    if is_short and (marker in (MESSAGE, CONSTRAIN) or opens_with_header(text + marker)):
        return 0
    if marker == START:
        return len(text)
    front = _HEADER_FRONT.search(text, max(len(text) - PATIENCE, 0))
    return front.start() if front else len(text)


def _has_arguments(header: Header, closed: bool) -> bool:
    """With no <|message|>, only a brace shows that what follows a recipient is its arguments."""
    if not header.recipient:
        return False
    return closed or header.body.startswith("{")


def _text_in(header: Header, cut: bool) -> str:
    """The body of a message that has no <|message|>. What is left of a header word that was cut is none."""
    text = header.body
    if not cut:
        return text
    if not text.strip():
        return ""
    may_be_an_answer = header.channel == "final" and not text.startswith("<|")
    if is_cut_word(text) and not may_be_an_answer:
        return ""
    return text
