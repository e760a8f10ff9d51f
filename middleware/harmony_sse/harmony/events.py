"""What goes into a turn and what comes out: an engine's deltas, and the events that every API is written from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace


class Reasoning(Struct, frozen=True):
    """Part of the chain of thought."""

    text: str


class Answer(Struct, frozen=True):
    """Part of the text that is meant for the user."""

    text: str


class ToolCall(Struct, frozen=True):
    """A call. With `tool_calls="stream"`, MoreArguments may follow."""

    name: str
    arguments: str
    id: str = ""
    index: int = 0
    extra: dict[str, Any] | None = None  # fields that the engine put on the call


class MoreArguments(Struct, frozen=True):
    index: int
    text: str


class End(Struct, frozen=True):
    """The last event of a HarmonyParser: "stop", "tool_calls", "length" or "error"."""

    reason: str
    error: str | None = None


class HeldArguments:
    """No event: it stands for text that goes into a call, and waits there until that is whole."""


Text = type[Reasoning] | type[Answer]
Destination = Text | type[HeldArguments]  # what more plain text would become
Event = Reasoning | Answer | ToolCall | MoreArguments


class CallDelta(Struct, frozen=True):
    """A call that the engine has parsed, or a fragment of one."""

    index: int | None
    id: str
    name: str
    arguments: str
    extra: dict[str, Any] | None = None
    whole: bool = False  # no other fragment belongs to this call


class Delta(Struct, frozen=True, gc=False):
    reasoning: str = ""
    content: str = ""
    calls: Sequence[CallDelta] = ()
    ids: Sequence[int] = ()

    @property
    def has_text(self) -> bool:
        return bool(self.reasoning or self.content or self.calls)

    @property
    def text(self) -> str:
        """Of a delta that has only one."""
        return self.content or self.reasoning or (self.calls[0].arguments if self.calls else "")

    @property
    def is_plain(self) -> bool:
        """Whether it has at most one text, and begins no call."""
        if not self.calls:
            return not (self.content and self.reasoning)
        call = self.calls[0]
        begins_a_call = bool(call.name) or call.whole
        has_prose = bool(self.content or self.reasoning)
        return len(self.calls) == 1 and not begins_a_call and not has_prose

    def with_text(self, text: str, ids: Sequence[int]) -> Delta:
        """A plain delta like this one. One that has only ids gets no text."""
        if self.calls:
            return Delta(calls=[replace(self.calls[0], arguments=text)], ids=ids)
        return Delta(text if self.reasoning else "", text if self.content else "", (), ids)
