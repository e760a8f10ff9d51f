"""One assistant turn. Every source writes here, so the rules that span messages have one home."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any

from ..codec import dumps, loads
from ..errors import LimitExceeded
from ..repairs import Repair
from ..settings import Settings
from .events import Answer, Event, MoreArguments, Reasoning, Text, ToolCall
from .markers import PATIENCE
from .quotes import JsonScanner
from .tools import Tools, mend_arguments


class Call:
    """A call that is being written."""

    __slots__ = ("_scanner", "_unscanned", "data", "extra", "id", "index", "name", "sent")

    def __init__(self, name: str, id: str = "", extra: dict[str, Any] | None = None) -> None:
        self.name = name
        self.id = id
        self.extra = extra
        self.data = bytearray()  # the arguments
        self.index: int | None = None  # set once some of it has gone out
        self.sent = 0  # characters
        self._scanner = JsonScanner()
        self._unscanned = 0

    @property
    def arguments(self) -> str:
        return self.data.decode(errors="surrogatepass")

    @property
    def fingerprint(self) -> int:
        """Engines respace arguments, so they count by their value where they have one."""
        data = bytes(self.data)
        with suppress(ValueError, LimitExceeded):
            data = dumps(loads(data))
        return hash((self.name, data))

    def scanned(self) -> JsonScanner:
        self._scanner.scan(self.data[self._unscanned :].decode(errors="surrogatepass"))
        self._unscanned = len(self.data)
        return self._scanner


class Turn:
    __slots__ = (
        "_final", "_ids", "_joining", "_preamble", "_spoiled", "_written", "answer_size", "called", "cut", "ended",
        "events", "in_preamble", "kept", "mid_message", "names", "opened", "overrun", "repairs", "routed", "sealed",
        "settings", "text_size", "tools",
    )  # fmt: skip

    def __init__(self, tools: Tools, settings: Settings, repairs: set[Repair]) -> None:
        self.tools = tools
        self.settings = settings
        self.repairs = repairs
        self.events: list[Event] = []  # for a sink to take
        self.ended = False  # whatever comes now was invented
        self.overrun = 0  # how many such characters came
        self.sealed = False  # a marker closed the latest answer or call
        self.mid_message = False  # a header has begun since the last terminator
        self.called = False  # a call has begun
        self.cut = False  # a call was withheld
        self.opened = 0  # calls begun
        self.names: list[str] = []  # of the calls that went out
        self.routed: tuple[int, ...] = ()  # fingerprints of the calls that were found in raw text
        self.answer_size = self.text_size = 0
        self.in_preamble = False
        self.kept: dict[Text, bytearray] | None = None  # sent text, for a resume without token ids
        self._ids: tuple[str, ...] = ()
        self._final = self._preamble = self._spoiled = False
        self._written: tuple[Text, ...] = ()
        self._joining: tuple[Text, ...] = ()

    @property
    def answered(self) -> bool:
        return self._final or self._preamble or bool(self.names)

    @property
    def committed(self) -> bool:
        """Whether the client has something that a second turn could contradict."""
        return bool(self.answer_size or self.names)

    @property
    def runs_on(self) -> bool:
        """Whether so much has come after the end that the upstream should be stopped."""
        return self.overrun > PATIENCE

    def take(self) -> list[Event]:
        events, self.events = self.events, []
        return events

    def begin_header(self) -> None:
        self.mid_message = True
        if self.tools.offered:
            self._preamble = False  # it announced something, so it is not the answer

    def begin_text(self, kind: Text, preamble: bool = False) -> None:
        if kind in self._written and kind not in self._joining:
            self._joining += (kind,)
        if kind is Answer:
            self.in_preamble = preamble

    def separate(self) -> None:
        """What follows goes into a new item of its own, so no newline joins it to what came before."""
        self._written = self._joining = ()

    def say(self, kind: Text, text: str) -> None:
        if self.called or self.ended:
            self.drop(text)
            return
        if not text:
            return
        if kind in self._joining:
            self._joining = tuple(other for other in self._joining if other is not kind)
            text = "\n" + text
        elif kind not in self._written:
            self._written += (kind,)
        if kind is Answer:
            self.answer_size += len(text)
            self.sealed = False
            if self.in_preamble:
                self._preamble = True
            else:
                self._final = True
        self.text_size += len(text)
        if self.kept is not None:
            self._keep(self.kept, kind, text)
        self.events.append(kind(text))

    def message(self, kind: Text, text: str) -> None:
        self.begin_text(kind)
        self.say(kind, text)

    def drop(self, text: str) -> None:
        """Text after a call, or after the end."""
        self.overrun += len(text)
        if text.strip():
            self.ended = True
            self.repairs.add(Repair.RUN_ON)

    def note_foreign(self, answers: bool = True) -> None:
        """Something that is no text and no call has gone out, such as a refusal or a built-in tool's work."""
        self._final |= answers
        self.answer_size += 1

    def other_field(self) -> None:
        """Another field of the engine's reply begins. An end in the one before says nothing about this one."""
        self.ended = False

    def reopen(self) -> None:
        """Another generation continues a turn that failed."""
        self.ended = self.cut = self.sealed = self._final = self._preamble = self._spoiled = False
        self.called = bool(self.names)
        self.overrun = 0

    def begin_call(self, name: str, id: str = "", extra: dict[str, Any] | None = None) -> Call:
        self.opened += 1
        if self.opened > self.settings.max_calls:
            raise LimitExceeded("the number of tool calls", f"max_calls={self.settings.max_calls}")
        self.called, self.sealed = True, False
        return Call(name, id, extra)

    def extend_call(self, call: Call, text: str, forward: bool = True) -> None:
        call.data += text.encode(errors="surrogatepass")
        if len(call.data) > (limit := self.settings.max_arguments_bytes):
            raise LimitExceeded("a tool call's arguments", f"max_arguments_bytes={limit}")
        if forward and self.settings.tool_calls == "stream" and (call.sent or text.strip()):
            # What follows a complete value waits, as stray brackets there are dropped.
            scanner = call.scanned()
            unsent = text if call.sent else call.arguments
            if scanner.value_end is not None:
                unsent = unsent[: max(scanner.value_end - call.sent, 0)]
            self._send(call, unsent)

    def lose_event(self, in_call: bool = False) -> None:
        """Part of the output could not be read. If a call is open, it may have been part of that."""
        self._spoiled |= in_call or self.opened > len(self.names)

    def end_call(self, call: Call) -> None:
        if self._spoiled:
            self.cut_call()
            return
        written = call.arguments
        arguments = mend_arguments(written)
        if arguments != written:
            self.repairs.add(Repair.TOOL_ARGUMENTS)
        self._send(call, arguments[call.sent :])

    def cut_call(self) -> None:
        self.cut, self.ended = True, False
        self.repairs.add(Repair.CUT_CALL)

    def _send(self, call: Call, text: str) -> None:
        call.sent += len(text)
        if call.index is None:
            call.index = len(self.names)
            id = call.id if call.id and call.id not in self._ids else f"call_{os.urandom(12).hex()}"
            self._ids += (id,)
            self.names.append(call.name)
            self.events.append(ToolCall(call.name, text, id, call.index, call.extra))
        elif text:
            self.events.append(MoreArguments(call.index, text))

    def _keep(self, kept: dict[Text, bytearray], kind: Text, text: str) -> None:
        kept[kind] += text.encode(errors="replace")
        useless = kind is Answer and not (self.in_preamble and self.tools.offered)  # no resume follows an answer
        if useless or len(kept[Reasoning]) + len(kept[Answer]) > self.settings.max_resume_bytes:
            self.kept = None
