"""A request's history and tools, whatever its wire format."""

from __future__ import annotations

from typing import Any

from msgspec import Struct

from ..base.codec import Json


class PastCall(Struct, frozen=True):
    id: str
    name: str
    arguments: str
    origin: Json | None = None  # None for one that was found in leaked text


class Message(Struct, frozen=True):
    """One entry of the history. A tool's result has the role "tool"."""

    role: str
    text: str = ""
    reasoning: str = ""
    calls: tuple[PastCall, ...] = ()
    call_id: str = ""  # of the call that a result answers
    name: str = ""  # of the tool that gave a result
    is_plain: bool = True  # it holds nothing but the above: no image, say
    origin: Any = None  # as the client wrote it, so that only what has changed is written again
    parts: tuple[str, ...] = ()  # of the text, where it came as several


Messages = tuple[Message, ...]


class Tool(Struct, frozen=True):
    name: str
    kind: str = "function"
    description: Any = None
    parameters: Any = None


class Conversation(Struct, frozen=True):
    request: Json  # that it was read from
    messages: tuple[Message, ...] = ()
    tools: tuple[Tool, ...] = ()
    effort: str = ""
    continues_last_message: bool = False  # the model is to go on with it as it is written
