"""One assistant turn. Every way in writes here, so the rules that span messages have one home.

A turn moves through three phases:

    OPEN      text goes out
    CALLING   a call has begun or <|call|> has come, and only another call may follow
    ENDED     whatever comes now was invented, and is dropped

A call that proves to be none leads back from CALLING to OPEN. A recovery reopens a turn that has ended.

Apart from its phase, a turn has an answer or has none. A preamble is the answer only until another
header begins, as it then turns out to have announced something.
"""

from __future__ import annotations

from enum import Enum, auto

from ..base.errors import LimitExceeded
from ..repairs import Repair
from ..settings import Settings
from .call import Call, Fallback, new_call_id
from .contract import Contract
from .events import Answer, Event, MoreArguments, Reasoning, Text, ToolCall
from .tools import Tools, is_strict_object, mend_arguments, mend_escapes

_ARGUMENTS_MARGIN = 4096  # bytes; more than the fast path gathers before it hands them over


class Transcript:
    """The text that a turn has sent, kept for a resume that has no token ids to go by."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._texts: dict[Text, bytearray] = {Reasoning: bytearray(), Answer: bytearray()}

    @property
    def is_too_long(self) -> bool:
        return len(self._texts[Reasoning]) + len(self._texts[Answer]) > self._limit

    def add(self, kind: Text, text: str) -> None:
        self._texts[kind] += text.encode(errors="replace")

    def text(self, kind: Text) -> str:
        return self._texts[kind].decode()

    def shorten(self, kind: Text, size: int) -> None:
        """By that many bytes, and by what is then left of a character."""
        text = self._texts[kind]
        self._texts[kind] = bytearray(text[: max(len(text) - size, 0)].decode(errors="ignore").encode())

    def clear(self) -> None:
        for text in self._texts.values():
            text.clear()


class Phase(Enum):
    OPEN = auto()
    CALLING = auto()
    ENDED = auto()


class _Answered(Enum):
    NONE = auto()
    PREAMBLE = auto()
    FINAL = auto()
    OTHER = auto()  # no text and no function call, such as a refusal


class Fault(Enum):
    """What has gone wrong with the turn."""

    CUT = auto()  # a call was withheld
    GAP = auto()  # an event that may have been part of one could not be read
    CUT_NONE = auto()  # one broke off that was no call anyway
    LOST = auto()  # a header began one, and nothing came of it
    HELD = auto()  # a call that breaks the contract waits as the fallback
    BAD = auto()  # a call was withheld, as the client's format cannot hold its arguments


class Turn:
    def __init__(
        self,
        tools: Tools,
        settings: Settings,
        repairs: set[Repair],
        contract: Contract | None = None,
        *,
        keeps_text: bool = False,
    ) -> None:
        self.tools = tools
        self.contract = contract or Contract()
        self.settings = settings
        self.repairs = repairs
        self.phase = Phase.OPEN
        self.is_stopped = False  # by the client's own rule, so what follows is not the model's fault
        self.faults: tuple[Fault, ...] = ()
        self._events: list[Event] = []
        self._overrun = 0  # characters that were dropped

        self.has_reasoning = False
        self.has_empty_answer = False  # the model wrote a well-formed `final` message with nothing in it
        self.answer_size = 0
        self.transcript = Transcript(settings.max_resume_bytes) if keeps_text else None
        self._answer = _Answered.NONE
        self._answer_joint = "\n"  # between its messages
        self._in_preamble = False
        self._sealed = False  # a marker closed the latest answer or call
        self._written: tuple[Text, ...] = ()  # the fields that have text
        self._joining: tuple[Text, ...] = ()  # those whose next text begins a new message

        self.names: list[str] = []  # of the calls that went out
        self.raw_calls: tuple[int, ...] = ()  # fingerprints of those that the engine had not parsed
        self.withheld_name = ""  # of the call behind Fault.BAD
        self._call_ids: tuple[str, ...] = ()
        self._open_calls: list[Call] = []
        self._begun = 0
        self._fallback = Fallback()

    # What is known

    @property
    def ended(self) -> bool:
        return self.phase is Phase.ENDED

    @property
    def takes_text(self) -> bool:
        """Whether text would go out at once, with nothing before it."""
        return self.phase is Phase.OPEN and not self._fallback.unsaid

    @property
    def has_call(self) -> bool:
        """Whether a call has gone out, was cut, or is being written."""
        return bool(self.names or self._open_calls) or Fault.CUT in self.faults

    @property
    def takes_only_calls(self) -> bool:
        """Whether anything else that begins now was invented."""
        return self.has_call or self.phase is Phase.CALLING

    @property
    def takes_another_call(self) -> bool:
        """Whether a call may follow one that has begun."""
        return self.tools.offered and self.tools.parallel

    @property
    def answered(self) -> bool:
        return self._answer is not _Answered.NONE or bool(self.names)

    @property
    def has_other_answer(self) -> bool:
        return self._answer is _Answered.OTHER

    @property
    def committed(self) -> bool:
        """Whether the client has something that a second turn could contradict."""
        return bool(self.answer_size or self.names)

    @property
    def is_sealed(self) -> bool:
        """Whether a marker closed the latest answer or call."""
        return self.answered and self._sealed

    @property
    def is_whole(self) -> bool:
        """Whether markers show that nothing is missing. A preamble promises more."""
        if Fault.HELD in self.faults and self._sealed:
            return True
        if self.ended:
            return self.answered
        promises_a_call = self._in_preamble and self.tools.offered and not self.names
        return self.is_sealed and not promises_a_call

    @property
    def overrun(self) -> int:
        """The characters that have come after the end."""
        return self._overrun

    @property
    def has_events(self) -> bool:
        return bool(self._events)

    @property
    def has_fallback(self) -> bool:
        return bool(self._fallback.items)

    @property
    def held_calls(self) -> list[Call]:
        """Those to allowed tools that wait as the fallback, as the first of them has bad arguments."""
        return [call for call in self._fallback.calls if call.is_held and self.contract.allows(call.name, self.tools)]

    @property
    def unsaid(self) -> list[str]:
        """Held text that will be reasoning if the turn is recovered."""
        return self._fallback.unsaid

    def must_answer_next(self, held: list[str]) -> bool:
        """Whether a resume may force the answer. With tools offered, a call may have been lost."""
        has_thought = self.has_reasoning or bool(held or self.unsaid)
        return has_thought and not self.tools.offered

    def holds_arguments(self, call: Call) -> bool:
        """Whether more of them would only be kept, with no limit near."""
        is_far_from_limit = call.size + _ARGUMENTS_MARGIN <= self.settings.max_arguments_bytes
        return self.phase is Phase.CALLING and not self.tools.streams and is_far_from_limit

    def take(self) -> list[Event]:
        """The events since the last call."""
        events = self._events
        self._events = []
        return events

    # Text

    def begin_header(self) -> None:
        if self._answer is _Answered.PREAMBLE and self.tools.offered:
            self._answer = _Answered.NONE

    def begin_text(self, kind: Text, *, preamble: bool = False) -> None:
        if kind in self._written and kind not in self._joining:
            self._joining += (kind,)
        if kind is Answer:
            self._in_preamble = preamble

    def say(self, kind: Text, text: str) -> None:
        if self.phase is not Phase.OPEN:
            self.drop(text)
        elif text:
            if self._fallback.unsaid:
                self.say_fallback()
            self._write(kind, text)

    def say_message(self, kind: Text, text: str, *, preamble: bool = False) -> None:
        self.begin_text(kind, preamble=preamble)
        self.say(kind, text)

    def drop(self, text: str) -> None:
        """Text after a call, or after the end."""
        self._overrun += len(text)
        if text.strip() and not self.is_stopped:
            self.end()
            self.repairs.add(Repair.RUN_ON)

    def skip(self, size: int) -> None:
        """Characters after the end that are no text, such as markers."""
        self._overrun += size

    def seal(self, *, maybe_preamble: bool = False) -> None:
        """A marker has closed the latest answer or call."""
        self._sealed = True
        self._in_preamble |= maybe_preamble

    def separate(self) -> None:
        """What follows goes into an item of its own, so no newline joins it to what came before."""
        self._written = ()
        self._joining = ()

    def note_empty_answer(self) -> None:
        self.has_empty_answer = True

    def note_other_output(self, *, is_answer: bool = True) -> None:
        """Something that is no text and no call has gone out, such as a refusal or a built-in tool's work."""
        self.answer_size += 1
        if self._holds_bad_arguments:
            self.use_fallback()  # no other generation can follow that
        self._fallback.clear()
        if is_answer:
            self._answer = _Answered.OTHER

    def take_back_answer(self, text: str) -> None:
        """The whole answer, which never went out, is reasoning."""
        if not text:
            return
        self.answer_size = 0
        self._written = tuple(kind for kind in self._written if kind is not Answer)
        self._joining = tuple(kind for kind in self._joining if kind is not Answer)
        self._write_reasoning(text)

    def join_answers_with(self, joint: str) -> None:
        self._answer_joint = joint

    def stop_keeping_text(self) -> None:
        self.transcript = None

    def _write(self, kind: Text, text: str) -> None:
        if kind in self._joining:
            self._joining = tuple(other for other in self._joining if other is not kind)
            text = (self._answer_joint if kind is Answer else "\n") + text
        elif kind not in self._written:
            self._written += (kind,)
        if kind is Answer:
            self._note_answer(text)
        else:
            self.has_reasoning = True
        if self.transcript:
            self._keep(self.transcript, kind, text)
        self._events.append(kind(text))

    def _note_answer(self, text: str) -> None:
        self.answer_size += len(text)
        self._sealed = False
        if self._fallback.items:
            self._fallback.clear()
        if not self._in_preamble:
            self._answer = _Answered.FINAL
        elif self._answer is _Answered.NONE:
            self._answer = _Answered.PREAMBLE

    def _keep(self, transcript: Transcript, kind: Text, text: str) -> None:
        is_final = kind is Answer and not self._in_preamble
        if not is_final:
            transcript.add(kind, text)
        no_resume_can_follow = is_final and not self.contract.looks_at_answer
        if no_resume_can_follow or transcript.is_too_long:
            self.stop_keeping_text()

    # Calls

    def begin_call(self, call: Call) -> None:
        self._begun += 1
        if self._begun > self.settings.max_calls:
            raise LimitExceeded("the number of tool calls", f"max_calls={self.settings.max_calls}")
        self._open_calls.append(call)
        self._sealed = False
        self.phase = Phase.CALLING

    def extend_call(self, call: Call, text: str) -> None:
        call.extend(text)
        limit = self.settings.max_arguments_bytes
        if call.size > limit:
            raise LimitExceeded("a tool call's arguments", f"max_arguments_bytes={limit}")
        if self._streams(call) and (call.has_gone_out or text.strip()):
            self._send(call, call.take_ready(text))

    def end_call(self, call: Call) -> None:
        """The model has finished the call."""
        if Fault.GAP in self.faults or call.is_only_prompted:
            self.cut_call(call)
        elif call.has_gone_out:
            self._deliver(call, self._mended(call))
        elif not self._is_a_call(call):
            self.reject_call(call, as_fallback=call.parsed)
        elif self._is_one_too_many(call):
            self._drop_call(call)
        else:
            self._deliver_or_hold(call)

    def cut_call(self, call: Call) -> None:
        """The call broke off. Only what could have become a call counts as one that was cut."""
        is_none = not self.tools.offered or (call.is_prose and not self.tools.declares(call.name))
        if call.is_only_prompted:
            self.forget_call(call)
            self.lose_call()
        elif is_none:
            self._note(Fault.CUT_NONE)
            self.reject_call(call)
        elif self._is_one_too_many(call):
            self._drop_call(call)
        else:
            self.forget_call(call)
            self._note(Fault.CUT)
            self.phase = Phase.CALLING
            self.repairs.add(Repair.CUT_CALL)

    def reject_call(self, call: Call, *, as_fallback: bool = False) -> None:
        """It is no call. `as_fallback`: it goes out as one after all, if the turn ends with nothing better."""
        self.forget_call(call)
        self.repairs.add(Repair.NOT_A_CALL if self.tools.offered else Repair.CALL_WITHOUT_TOOLS)
        if self.tools.declares(call.name):
            self.lose_call()
        if self.names:
            self.drop(call.arguments)
        elif self.tools.json_answer and not self.tools.offered and call.is_complete:
            self.begin_text(Answer)
            self._write(Answer, call.arguments)
        elif as_fallback and not self.answered:
            self._fallback.add(call, call.arguments)
        else:
            self.say_fallback()
            self._write_reasoning(call.arguments)

    def answer_with(self, call: Call) -> None:
        """The engine has taken `to=final` for a call."""
        self.forget_call(call)
        self.repairs.add(Repair.MALFORMED_HEADER)
        self.say_message(Answer, call.arguments)

    def forget_call(self, call: Call) -> None:
        """It is no longer being written."""
        if call in self._open_calls:
            self._open_calls.remove(call)
        if not self.ended:
            self.go_on()

    def note_call_marker(self) -> None:
        """`<|call|>` has closed the latest message, and that has been placed. The model meant it for a call."""
        if self._fallback.drop_arguments():
            self.lose_call()
        if not self.ended:
            self.phase = Phase.CALLING

    def lose_call(self) -> None:
        """A header began a call, and none came of it."""
        self._note(Fault.LOST)

    def lose_event(self, *, in_call: bool = False) -> None:
        """Part of the output could not be read. If a call is open, it may have been part of that."""
        if in_call or self._open_calls:
            self._note(Fault.GAP)

    def _is_a_call(self, call: Call) -> bool:
        is_one_to_recover = call.parsed and self.contract.recovers_bad_calls and not self.names
        return self.tools.declares(call.name) or (self.tools.offered and call.is_json) or is_one_to_recover

    def _deliver_or_hold(self, call: Call) -> None:
        """Once a call has gone out the turn cannot fail. One that follows bad arguments shares their fate."""
        mended = self._mended(call)
        breach = self.contract.breach_in_call(call.name, mended, self.tools)
        if breach:
            self.repairs.add(breach)
        if self.names or not (breach or self._holds_bad_arguments):
            self._deliver(call, mended)
        else:
            call.hold()
            self._note(Fault.HELD)
            self.forget_call(call)
            self._fallback.add(call, call.arguments)

    @property
    def _holds_bad_arguments(self) -> bool:
        """Of this generation."""
        return Fault.HELD in self.faults and bool(self.held_calls)

    def _mended(self, call: Call) -> str:
        trimmed = mend_arguments(call.arguments)
        stays_as_written = call.has_gone_out or call.name in self.tools.bare_text
        return trimmed if stays_as_written else mend_escapes(trimmed)

    def _streams(self, call: Call) -> bool:
        """A call waits if it may prove to be none, or to break the contract."""
        if not self.tools.streams or Fault.GAP in self.faults:
            return False
        may_be_held = call.name in self.contract.checked or Fault.HELD in self.faults
        is_sure = call.has_gone_out or (self.contract.allows(call.name, self.tools) and not may_be_held)
        return is_sure and not self._is_one_too_many(call)

    def _is_one_too_many(self, call: Call) -> bool:
        """Whether the request allows one call, and another came before this."""
        if self.takes_another_call or call.has_gone_out or not self.tools.offered:
            return False
        is_behind = call in self._open_calls[1:] or self._holds_bad_arguments
        return is_behind or bool(self.names) or Fault.CUT in self.faults

    def _drop_call(self, call: Call) -> None:
        self.forget_call(call)
        self.repairs.add(Repair.RUN_ON)

    def _deliver(self, call: Call, mended: str) -> None:
        if self._is_one_too_many(call):
            self._drop_call(call)
            return
        if self.tools.needs_objects and not is_strict_object(mended):
            self._withhold(call)
            return
        trimmed = mend_arguments(call.arguments)
        if trimmed != call.arguments:
            self.repairs.add(Repair.TOOL_ARGUMENTS)
        if trimmed != mended:
            self.repairs.add(Repair.STRING_ESCAPES)
        if not call.parsed:
            self.raw_calls += (call.fingerprint,)
        self._send(call, call.take_rest(mended))
        self.forget_call(call)

    def _withhold(self, call: Call) -> None:
        self.forget_call(call)
        self._note(Fault.BAD)
        self.withheld_name = call.name
        self.repairs.add(Repair.BAD_CALL)
        if not self.names:
            self._write_reasoning(call.arguments)

    def _send(self, call: Call, arguments: str) -> None:
        if call.index is not None:
            if arguments:
                self._events.append(MoreArguments(call.index, arguments))
            return
        self.say_fallback()
        self._fallback.clear()
        index = len(self.names)
        has_own_id = bool(call.id) and call.id not in self._call_ids
        id = call.id if has_own_id else new_call_id()
        call.go_out(index, id)
        self._call_ids += (id,)
        self.names.append(call.name)
        self._events.append(ToolCall(call.name, arguments, id, index, call.extra))

    def _note(self, fault: Fault) -> None:
        if fault not in self.faults:
            self.faults += (fault,)

    def _forgive(self, forgiven: Fault) -> None:
        self.faults = tuple(fault for fault in self.faults if fault is not forgiven)

    def add_tools(self, names: set[str]) -> None:
        """The upstream's prompt offers them. A call to one of them that waits as the fallback is a call after all."""
        self.contract = self.contract.with_added(names, self.tools)
        self.tools = self.tools.with_added(names)
        calls = [
            call for call in self._fallback.calls if call.name in names and self.contract.allows(call.name, self.tools)
        ]
        if calls and calls == self._fallback.items:
            self.repairs.difference_update((Repair.CALL_WITHOUT_TOOLS, Repair.FORCED_CALL))
            self.use_fallback()

    # The fallback

    def fall_back_on_arguments(self, text: str) -> None:
        """A call has lost its recipient."""
        self.repairs.add(Repair.LOST_RECIPIENT)
        self._fallback.add(text, text)

    def fall_back_on_call(self, call: Call) -> None:
        """The engine made a call of what has gone out here as reasoning."""
        self._fallback.add(call, "")

    def discard_fallback(self) -> None:
        """The generation ended in an error, so its fallback is only reasoning."""
        self._fallback.generation_failed()

    def use_fallback(self) -> bool:
        """Nothing recovers the turn. Returns whether there was a fallback to send."""
        if not self._fallback.items:
            self.say_fallback()
            return False
        self._forgive(Fault.CUT)  # the call that was cut came after these
        for item in self._fallback.take():
            if isinstance(item, Call):
                self._deliver(item, self._mended(item))
            else:
                self.begin_text(Answer)
                self._write(Answer, item)
        return True

    def say_fallback(self) -> None:
        """Its text goes out as reasoning. It stays the fallback."""
        texts = self._fallback.take_unsaid()
        for text in texts:
            self._write_reasoning(text)
        if texts:
            self.begin_text(Reasoning)  # a message that was about to begin must not be glued to them

    def _write_reasoning(self, text: str) -> None:
        if text:
            self.begin_text(Reasoning)
            self._write(Reasoning, text)

    # Phases

    def end(self) -> None:
        self.phase = Phase.ENDED

    def stop(self) -> None:
        self.is_stopped = True
        self.end()

    def go_on(self) -> None:
        """An end does not hold, as it was only the end of one field of the engine's reply."""
        if not self.is_stopped:
            self.phase = Phase.CALLING if self.has_call or Fault.HELD in self.faults else Phase.OPEN

    def reopen(self) -> None:
        """Another generation starts a new message in a turn that failed."""
        self.faults = (Fault.LOST,) if Fault.LOST in self.faults else ()
        self._answer = _Answered.NONE
        self._sealed = False
        self._overrun = 0
        if self.has_reasoning and Reasoning not in self._written:
            self._written += (Reasoning,)  # so that a newline joins the next to it
        self._fallback.next_generation()
        self.go_on()
