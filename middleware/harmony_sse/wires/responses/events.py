"""A Responses stream's events as facts, with what the sink needs in order to pass them on."""

from __future__ import annotations

from enum import Enum, auto
from zlib import crc32

from ...base.codec import Json, as_text
from ...harmony.events import Reasoning
from ...pipeline.facts import Output, SideEvent
from .items import KIND_OF

_GROUNDWORK = ("web_search_call", "file_search_call", "code_interpreter_call", "mcp_list_tools")


class UpstreamItem:
    """An item as the upstream sends it."""

    __slots__ = ("_arguments", "_checksum", "_length", "fields", "is_announced", "is_call", "kind", "number")

    def __init__(self, fields: Json, number: int, *, is_announced: bool) -> None:
        self.fields = fields
        self.number = number  # among the items of its type
        self.is_announced = is_announced
        self.kind = KIND_OF.get(as_text(fields.get("type")))
        self.is_call = fields.get("type") == "function_call"
        self._arguments = bytearray()
        # Its text is not kept, as the writer has that. These tell whether its `done` event goes on from it.
        self._length = 0
        self._checksum = 0

    @property
    def is_answer(self) -> bool:
        """For an item that is no text and no call."""
        return self.fields.get("type") not in _GROUNDWORK

    @property
    def arguments(self) -> str:
        return self._arguments.decode(errors="surrogatepass")

    def has_one_of(self, ids: list[object]) -> bool:
        return self.fields.get("id") in ids or self.fields.get("call_id") in ids

    def add_arguments(self, text: str) -> int:
        """Returns their size so far, in bytes."""
        self._arguments += text.encode(errors="surrogatepass")
        return len(self._arguments)

    def add_text(self, text: str) -> None:
        self._length += len(text)
        self._checksum = crc32(text.encode(errors="surrogatepass"), self._checksum)

    def beyond_the_deltas(self, text: str) -> str:
        """The end of the item's whole text that never came as a delta."""
        is_continued = crc32(text[: self._length].encode(errors="surrogatepass")) == self._checksum
        return text[self._length :] if is_continued else ""


class Stage(Enum):
    """What an event does to its item."""

    ADDED = auto()
    TEXT = auto()
    OTHER = auto()
    UNSTREAMED_TEXT = auto()  # found in the `done` event
    DONE = auto()
    OVERTAKEN = auto()  # another item begins, though its `done` event may still come
    BROKEN_OFF = auto()  # that event never came


class ItemEvent(Output, gc=False):
    item: UpstreamItem
    stage: Stage
    payload: Json
    is_hidden: bool = False

    def hide_reasoning(self, answer: str) -> None:
        self.is_hidden = self.item.kind is Reasoning


class Opening(SideEvent, gc=False):
    """`response.created` and the like. With no `raw`, it stands for those of a response that was not streamed."""

    payload: Json


class OtherEvent(SideEvent, gc=False):
    """An event that is about no item."""

    payload: Json


class Final(SideEvent, gc=False):
    """The finished response."""

    response: Json
    payload: Json | None  # of the event; None where the response was not streamed
    is_hidden: bool = False
    is_intact: bool = True

    def hide_reasoning(self, answer: str) -> None:
        self.is_hidden = True
        if self.response.get("output_messages"):  # vLLM's copy of the raw turn
            self.response = {**self.response, "output_messages": None}
            self.is_intact = False
