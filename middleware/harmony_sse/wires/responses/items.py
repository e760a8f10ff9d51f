"""Output items, and the names of the events about them."""

from __future__ import annotations

from typing import NamedTuple

from ...base.codec import Json, as_objects, as_text
from ...harmony.events import Answer, Reasoning, Text

KIND_OF: dict[str, Text] = {"reasoning": Reasoning, "message": Answer}
PART_OF: dict[Text, str] = {Reasoning: "reasoning_text", Answer: "output_text"}
DELTA_OF: dict[Text | None, str] = {kind: f"response.{part}.delta" for kind, part in PART_OF.items()}
TEXT_DELTAS = (*DELTA_OF.values(), "response.reasoning.delta")  # the last is the name in Open Responses
ARGUMENTS_DELTA = "response.function_call_arguments.delta"
ADDED = "response.output_item.added"
DONE = "response.output_item.done"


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

    __slots__ = ("_parts", "annotations", "done", "fields", "index", "kind")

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
