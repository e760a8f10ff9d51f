"""Output items, as the upstream sends them and as the client knows them, and the events about them."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple
from zlib import crc32

from ...base.codec import Json, as_objects, as_text
from ...harmony.events import Answer, Reasoning, Text
from ...stream.facts import Output, SideEvent

KIND_OF: dict[str, Text] = {"reasoning": Reasoning, "message": Answer}
PART_OF: dict[Text, str] = {Reasoning: "reasoning_text", Answer: "output_text"}
DELTA_OF: dict[Text | None, str] = {kind: f"response.{part}.delta" for kind, part in PART_OF.items()}
TEXT_DELTAS = (*DELTA_OF.values(), "response.reasoning.delta")  # the last is the name in Open Responses
ARGUMENTS_DELTA = "response.function_call_arguments.delta"
ADDED = "response.output_item.added"
DONE = "response.output_item.done"
_GROUNDWORK = ("web_search_call", "file_search_call", "code_interpreter_call", "mcp_list_tools")


class CallText(NamedTuple):
    """Where one type of call has its text."""

    key: str
    event: str
    id_prefix: str


TEXT_OF_CALL = {
    "function_call": CallText("arguments", "function_call_arguments", "fc"),
    "custom_tool_call": CallText("input", "custom_tool_call_input", "ctc"),
}


def text_of(item: Json) -> str:
    """All that the deltas of an item should add up to."""
    if item.get("type") == "function_call":
        return as_text(item.get("arguments"))
    return "".join(as_text(part.get("text")) for part in as_objects(item.get("content")))


class OutputItem:
    """An item as the client knows it."""

    def __init__(self, fields: Json) -> None:
        self.fields = fields
        self.kind = KIND_OF.get(as_text(fields.get("type")))
        self.index: int | None = None  # None until it has been announced
        self.done: Json | None = None
        self.annotations: list[Json] = []
        self._parts = [bytearray()]

    @property
    def is_open(self) -> bool:
        return self.index is not None and self.done is None

    @property
    def texts(self) -> list[str]:
        return [part.decode(errors="surrogatepass") for part in self._parts]

    @property
    def size(self) -> int:
        return sum(map(len, self._parts))

    @property
    def place(self) -> Json:
        place = {"item_id": self.fields.get("id"), "output_index": self.index}
        return place | {"content_index": len(self._parts) - 1} if self.kind else place

    def rewrite_as(self, fields: Json) -> None:
        self.fields = fields
        self.kind = KIND_OF.get(as_text(fields.get("type")))

    def announce(self, index: int) -> None:
        self.index = index

    def add_part(self) -> None:
        self._parts.append(bytearray())

    def add_text(self, text: str) -> int:
        """Returns its size in bytes."""
        data = text.encode(errors="surrogatepass")
        self._parts[-1] += data
        return len(data)

    def annotate(self, annotations: list[Json]) -> None:
        self.annotations = annotations

    def finish(self, done: Json) -> None:
        self.done = done


class UpstreamItem:
    """An item as the upstream sends it."""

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

    def show_only(self, answer: str) -> None:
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

    def show_only(self, answer: str) -> None:
        self.is_hidden = True
        if self.response.get("output_messages"):  # vLLM's copy of the raw turn
            self.response = {**self.response, "output_messages": None}
            self.is_intact = False
