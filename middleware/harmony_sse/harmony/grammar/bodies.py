"""The kinds of body that a message can have. Each knows where its text goes, and when.

The router writes to a body and closes it. A body whose place depends on what comes next then waits,
until the router settles it.
"""

from __future__ import annotations

import re
from enum import Enum, auto

from ...repairs import Repair
from ..call import Call
from ..events import Answer, Destination, Reasoning, Text
from ..markers import PATIENCE
from ..quotes import Style
from ..tools import is_object
from ..turn import Turn

_MAY_BECOME_A_RECIPIENT = re.compile(r"\s?(?:t|to|to=\S*\s?)?\Z")


class Closer(Enum):
    """What closed a body."""

    END = auto()  # <|end|>, so another message should follow
    STOP = auto()  # any other terminator
    HEADER = auto()  # the next header began with no terminator before it
    NOTHING = auto()  # the output stopped


class Sequel(Enum):
    """What came after a body that was waiting."""

    MESSAGE = auto()
    NATURAL_END = auto()
    CUT = auto()


class Body:
    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self.is_empty = True

    @property
    def style(self) -> Style:
        """How markers are quoted in it."""
        return "answer"

    @property
    def destination(self) -> Destination | None:
        """Where more text would go at once, if anywhere."""
        return None

    @property
    def held(self) -> str:
        """Text that has no place yet."""
        return ""

    def write(self, text: str) -> None:
        raise NotImplementedError

    def take_back(self, suffix: str) -> None:
        """The body's end belongs to the next header. What has gone out stays out."""

    def close(self, closer: Closer) -> bool:
        """Returns whether the body waits to be settled."""
        return False

    def settle(self, sequel: Sequel) -> None:
        """Only for a body that waits."""


class Labelled(Body):
    """Reasoning or an answer. Its header says so, and it goes out as it comes."""

    def __init__(self, turn: Turn, kind: Text, *, may_be_empty: bool = False) -> None:
        """`may_be_empty`: the model wrote a well-formed `final` header, so no text is an answer too."""
        super().__init__(turn)
        self._may_be_empty = may_be_empty
        self._kind = kind
        turn.begin_text(kind)

    @property
    def style(self) -> Style:
        return "reasoning" if self._kind is Reasoning else "answer"

    @property
    def destination(self) -> Destination | None:
        return None if self.is_empty else self._kind

    def write(self, text: str) -> None:
        self.is_empty = False
        self._turn.say(self._kind, text)

    def close(self, closer: Closer) -> bool:
        if self._kind is Answer and not self.is_empty and closer is not Closer.NOTHING:
            self._turn.seal()
        elif self.is_empty and self._may_be_empty:
            self._turn.note_empty_answer()
        return False


class Unlabelled(Body):
    """Text that is the answer if it ends a turn that has none, and otherwise reasoning."""

    def __init__(self, turn: Turn, *, may_answer: bool, on_commentary: bool = False) -> None:
        super().__init__(turn)
        self.has_overflowed = False  # it grew too long to hold, and so is reasoning
        self._may_answer = may_answer
        self._on_commentary = on_commentary
        self._parts: list[str] = []
        self._size = 0

    @property
    def destination(self) -> Destination | None:
        return Reasoning if self.has_overflowed else None

    @property
    def held(self) -> str:
        return "".join(self._parts)

    def fits(self, text: str) -> bool:
        """Whether `text` can be held too. After a call there is nothing to wait for."""
        limit = PATIENCE if self._turn.takes_only_calls else self._turn.settings.max_held_chars
        return self._size + len(text) <= limit

    def write(self, text: str) -> None:
        self.is_empty = False
        if self.has_overflowed:
            self._turn.say(Reasoning, text)
            return
        self.has_overflowed = not self.fits(text)
        self._parts.append(text)
        self._size += len(text)
        if self.has_overflowed:
            self._place(Reasoning)

    def take(self) -> str:
        text = self.held
        self._parts = []
        self._size = 0
        return text

    def take_back(self, suffix: str) -> None:
        self._parts = [self.held.removesuffix(suffix)]

    def close(self, closer: Closer) -> bool:
        return self.held.strip() not in ("", "assistant")

    def settle(self, sequel: Sequel) -> None:
        ends_the_turn = sequel is Sequel.NATURAL_END and not self._turn.answered and not self._turn.takes_only_calls
        is_the_answer = ends_the_turn and self._may_answer
        if not is_the_answer:
            self._place(Reasoning)
        elif self._has_lost_its_recipient():
            self._turn.fall_back_on_arguments(self.take())
        else:
            self._place(Answer)

    def _has_lost_its_recipient(self) -> bool:
        return self._on_commentary and self._turn.tools.expects_calls and is_object(self.held)

    def _place(self, kind: Text) -> None:
        self._turn.repairs.add(Repair.RUN_ON if self._turn.takes_only_calls else Repair.UNLABELLED_TEXT)
        self._turn.say_message(kind, self.take())


class Preamble(Body):
    """What the model tells the user before a call. One that opens with `{` may be the call's arguments."""

    def __init__(self, turn: Turn) -> None:
        super().__init__(turn)
        self._held = ""
        self._has_begun = False  # to go out
        self._arguments: Unlabelled | None = None

    @property
    def held(self) -> str:
        return self._arguments.held if self._arguments else ""

    def write(self, text: str) -> None:
        self.is_empty = False
        if self._arguments:
            self._arguments.write(text)
            return
        text = self._held + text
        if self._has_begun:
            self._say_all_but_a_recipient(text)
        else:
            self._write_opening(text)

    def take_back(self, suffix: str) -> None:
        self._held = self._held.removesuffix(suffix)
        if self._arguments:
            self._arguments.take_back(suffix)

    def close(self, closer: Closer) -> bool:
        if self._arguments:
            return self._arguments.close(closer)
        if self._has_begun or self._held.strip():
            self._say(self._held)
            if closer is not Closer.NOTHING:
                self._turn.seal()
        return False

    def settle(self, sequel: Sequel) -> None:
        if self._arguments and (sequel is Sequel.CUT or is_object(self.held)):
            self._arguments.settle(sequel)
        else:
            self._say(self.held)

    def _write_opening(self, text: str) -> None:
        """The first visible character decides what the body is."""
        front = text[:PATIENCE].lstrip()
        if not front and len(text) < PATIENCE:
            self._held = text
        elif front.startswith("{") and not self._turn.tools.json_answer:
            self._held = ""
            self._arguments = Unlabelled(self._turn, may_answer=True, on_commentary=True)
            self._arguments.write(text)
        else:
            self._say_all_but_a_recipient(text)

    def _say_all_but_a_recipient(self, text: str) -> None:
        found = _MAY_BECOME_A_RECIPIENT.search(text, max(len(text) - PATIENCE, 0))
        end = found.start() if found else len(text)
        self._held = text[end:]
        self._say(text[:end])

    def _say(self, text: str) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._turn.begin_text(Answer, preamble=True)
        self._turn.say(Answer, text)


class Arguments(Body):
    """The body of a message with a recipient."""

    def __init__(self, turn: Turn, recipient: str, from_header: str = "") -> None:
        """`from_header`: arguments that stood before <|message|>. They count if none follow it."""
        super().__init__(turn)
        self.is_empty = False  # a call needs no arguments
        self.call = Call(recipient)
        self._from_header = from_header
        turn.begin_call(self.call)

    @property
    def style(self) -> Style:
        return "arguments"

    def write(self, text: str) -> None:
        self._turn.extend_call(self.call, text)

    def take_back(self, suffix: str) -> None:
        self.call.remove_suffix(suffix)

    def close(self, closer: Closer) -> bool:
        call = self.call
        if not call.size:
            self.write(self._from_header)
        if closer is Closer.HEADER and self._is_in_mid_json():
            self._turn.cut_call(call)
            return False
        may_be_abandoned = closer in (Closer.END, Closer.HEADER) and not call.has_gone_out
        if may_be_abandoned and not call.is_json:
            return True
        self._end(sealed=closer is not Closer.NOTHING)
        return False

    def settle(self, sequel: Sequel) -> None:
        if sequel is Sequel.NATURAL_END:
            self._end(sealed=True)
        else:
            self._turn.reject_call(self.call)  # the model drifted into prose, and started again

    def _is_in_mid_json(self) -> bool:
        call = self.call
        return call.arguments.lstrip().startswith("{") and not call.has_closed_brackets

    def _end(self, *, sealed: bool) -> None:
        self._turn.end_call(self.call)
        if sealed and (self.call.has_gone_out or self.call.is_held):
            self._turn.seal()
