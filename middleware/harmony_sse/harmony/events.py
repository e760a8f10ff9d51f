"""Turn events: where every source of model output meets every wire format."""

from __future__ import annotations

from typing import Any

from msgspec import Struct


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
Flowing = Text | type[HeldArguments]  # what more plain text would become
Event = Reasoning | Answer | ToolCall | MoreArguments
