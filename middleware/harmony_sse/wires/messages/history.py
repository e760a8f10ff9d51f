"""The system prompt and messages of a Messages request, as chat's messages."""

from __future__ import annotations

from collections.abc import Iterator

from ...base.codec import Json, dumps
from ...engines import Engine
from ...repairs import Repair
from ..chat_messages import NO_IMAGE, ChatMessages
from ..checks import checked
from ..wire import NeedsRoute
from .request import Block, Content, Request, Text, Thinking, ToolReference, ToolResult, ToolUse

_BILLING = "x-anthropic-billing-header:"  # it differs in each request, which would defeat the engine's prefix cache
_BETWEEN_BLOCKS = "\n\n"


def read_history(request: Request, engine: Engine, repairs: set[Repair]) -> list[Json]:
    messages = ChatMessages(engine)
    _add_system(messages, request.system or "", "system")
    for at, turn in enumerate(request.messages):
        where = f"messages[{at}].content"
        if turn.role == "system":
            _add_system(messages, turn.content, where)
        elif turn.role == "user":
            _add_user(messages, turn.content, where, repairs)
        else:
            _add_assistant(messages, turn.content, where)
    return messages.finish()


def _blocks(content: Content, where: str) -> Iterator[tuple[str, Json, str]]:
    """Each block's type, the block, and its place."""
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    for at, block in enumerate(blocks):
        place = f"{where}[{at}]"
        yield checked(block, Block, place).type, block, place


def _text(kind: str, block: Json, place: str) -> str:
    if kind != "text":
        raise NeedsRoute(f"{place}.type")
    return checked(block, Text, place).text


def _add_system(messages: ChatMessages, content: Content, where: str) -> None:
    texts = [_without_billing(_text(*block)) for block in _blocks(content, where)]
    if text := _BETWEEN_BLOCKS.join(filter(None, texts)):
        messages.add_instructions(text)


def _without_billing(text: str) -> str:
    return text.partition("\n")[2] if text.startswith(_BILLING) else text


def _add_user(messages: ChatMessages, content: Content, where: str, repairs: set[Repair]) -> None:
    """Results come first, as they have to follow their calls."""
    texts = []
    for kind, block, place in _blocks(content, where):
        if kind == "tool_result":
            result = checked(block, ToolResult, place)
            messages.add_result(result.tool_use_id, _result_text(result, f"{place}.content", repairs))
        else:
            texts.append(_text(kind, block, place))
    if texts:
        messages.add_user(_BETWEEN_BLOCKS.join(texts))


def _result_text(result: ToolResult, where: str, repairs: set[Repair]) -> str:
    lines = []
    for kind, block, place in _blocks(result.content or "", where):
        if kind == "image":
            repairs.add(Repair.TOOL_IMAGE)
            lines.append(NO_IMAGE)
        elif kind == "tool_reference":
            lines.append(f"The tool {checked(block, ToolReference, place).tool_name} can be called.")
        else:
            lines.append(_text(kind, block, place))
    text = "\n".join(lines)
    return f"Error: {text}" if result.is_error else text


def _add_assistant(messages: ChatMessages, content: Content, where: str) -> None:
    """Calls come last, so that text between two of them does not part the first from its result."""
    calls = []
    for kind, block, place in _blocks(content, where):
        if kind == "tool_use":
            calls.append(checked(block, ToolUse, place))
        elif kind == "thinking":
            messages.add_reasoning(checked(block, Thinking, place).thinking)
        elif kind != "redacted_thinking":  # only Anthropic can read that
            messages.add_content(_text(kind, block, place))
    for call in calls:
        messages.add_call(call.id, call.name, dumps(call.input).decode())
