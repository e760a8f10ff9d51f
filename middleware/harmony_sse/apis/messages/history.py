"""The messages of a Messages request as those of a chat request."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from ...base.codec import Json, dumps
from ...base.errors import BadRequest
from ...engines import Engine
from ...repairs import Repair
from .. import attachments
from ..api import NeedsRoute
from ..translating import ChatMessages, checked

Blocks = str | list[Json]
Effort = Literal["low", "medium", "high", "xhigh", "max"]

TOOL_CHANGES = ("tool_addition", "tool_removal")
_ANTHROPICS_OWN = ("redacted_thinking", "fallback")  # only its service can read them
_BILLING = "x-anthropic-billing-header:"  # it differs in each request, which would defeat the engine's prefix cache
_BETWEEN_BLOCKS = "\n\n"


class EntryConfig(Struct):
    effort: Effort | None = None


class Entry(Struct):
    role: Literal["user", "assistant", "system"]
    content: Blocks | None = None
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: EntryConfig | None = None


class Block(Struct):
    type: str


class TextBlock(Struct):
    text: str


class ThinkingBlock(Struct):
    thinking: str


class ToolUse(Struct):
    id: str
    name: str
    input: Json


class ToolResult(Struct):
    tool_use_id: str
    content: Blocks | None = None
    is_error: bool | None = None
    status: str | None = None


class ToolReference(Struct):
    tool_name: str


class Source(Struct):
    type: str
    data: str = ""
    media_type: str = ""
    content: Blocks = ""


class Document(Struct):
    source: Source
    title: str | None = None
    context: str | None = None


class SearchResult(Struct):
    content: Blocks
    title: str = ""
    source: str = ""


class Compaction(Struct):
    content: str | None = None
    tool_changes: list[Json] | None = None


class HistoryReader:
    def __init__(self, engine: Engine, repairs: set[Repair]) -> None:
        self._messages = ChatMessages(engine)
        self._repairs = repairs

    def read(self, system: Blocks, entries: list[Entry]) -> list[Json]:
        self._add_system(system, "system")
        last_user = max((at for at, entry in enumerate(entries) if entry.role == "user"), default=0)
        for at, entry in enumerate(entries):
            where = f"messages[{at}].content"
            content = _content_of(entry, where)
            if entry.role == "user":
                self._add_user(content, where)
            elif entry.role == "assistant":
                self._add_assistant(content, where)
            elif entry.clear_at != "next_user_message" or at > last_user:
                self._add_system(content, where)
        return self._messages.finish()

    def _add_system(self, content: Blocks, where: str) -> None:
        texts = [self._text(*block) for block in blocks_in(content, where) if block[0] not in TOOL_CHANGES]
        if text := _BETWEEN_BLOCKS.join(filter(None, map(_without_billing, texts))):
            self._messages.add_instructions(text)

    def _add_user(self, content: Blocks, where: str) -> None:
        """Results come first, as they have to follow their calls."""
        texts = []
        for kind, block, place in blocks_in(content, where):
            if kind == "tool_result":
                result = checked(block, ToolResult, place)
                text = self._text_of(result.content or "", f"{place}.content", is_result=True)
                has_failed = result.is_error or result.status == "failed"
                self._messages.add_result(result.tool_use_id, f"Error: {text}" if has_failed else text)
            else:
                texts.append(self._text(kind, block, place))
        if texts:
            self._messages.add_user(_BETWEEN_BLOCKS.join(texts))

    def _add_assistant(self, content: Blocks, where: str) -> None:
        """Calls come last, so that text between two of them does not part the first from its result."""
        calls = []
        for kind, block, place in blocks_in(content, where):
            if kind == "tool_use":
                calls.append(checked(block, ToolUse, place))
            elif kind == "thinking":
                self._messages.add_reasoning(checked(block, ThinkingBlock, place).thinking)
            elif kind not in _ANTHROPICS_OWN:
                self._messages.add_content(self._text(kind, block, place))
        for call in calls:
            self._messages.add_call(call.id, call.name, dumps(call.input).decode())

    def _text_of(self, content: Blocks, where: str, *, is_result: bool = False) -> str:
        return "\n".join(self._text(*block, is_result=is_result) for block in blocks_in(content, where))

    def _text(self, kind: str, block: Json, place: str, *, is_result: bool = False) -> str:
        match kind:
            case "text":
                return checked(block, TextBlock, place).text
            case "image":
                return attachments.for_image(self._repairs, is_result=is_result)
            case "document":
                document = checked(block, Document, place)
                text = self._text_in(document.source, f"{place}.source.content")
                return attachments.for_file(self._repairs, text, document.title, document.context)
            case "container_upload":
                return attachments.for_file(self._repairs, None)
            case "search_result":
                found = checked(block, SearchResult, place)
                text = self._text_of(found.content, f"{place}.content")
                return attachments.for_file(self._repairs, text, found.title, found.source)
            case "tool_reference":
                return f"The tool {checked(block, ToolReference, place).tool_name} can be called."
            case "compaction":
                return checked(block, Compaction, place).content or ""
        raise NeedsRoute(f"{place}.type")

    def _text_in(self, source: Source, where: str) -> str | None:
        if source.type == "content":
            return self._text_of(source.content, where)
        return source.data if source.type == "text" else attachments.text_in(source.data, source.media_type)


def blocks_in(content: Blocks, where: str) -> Iterator[tuple[str, Json, str]]:
    """Each block's type, the block, and its place."""
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    for at, block in enumerate(blocks):
        place = f"{where}[{at}]"
        yield checked(block, Block, place).type, block, place


def _content_of(entry: Entry, where: str) -> Blocks:
    if entry.content is None and not (entry.role == "system" and entry.output_config):
        raise BadRequest(where, "is required")
    return "" if entry.content is None else entry.content


def _without_billing(text: str) -> str:
    return text.partition("\n")[2] if text.startswith(_BILLING) else text
