"""A Messages request as a chat request."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from ...base.codec import Json, dumps
from ...base.errors import BadRequest
from ...base.http import Headers
from ...engines import Engine
from ...repairs import Repair
from ..api import Context, NeedsRoute, Translation
from ..translating import NO_IMAGE, ChatMessages, checked
from .sink import MessagesSink

Blocks = str | list[Json]
# They only tune Anthropic's own service.
_IGNORED = (
    "metadata", "service_tier", "speed", "cache_control", "context_management", "diagnostics", "inference_geo",
    "user_profile_id", "workspace_id", "betas", "anthropic_version", "anthropic_beta",
)  # fmt: skip
_NEEDS_ROUTE = ("container", "mcp_servers")
_CHOICE_OF = {"auto": "auto", "any": "required", "none": "none"}
_BILLING = "x-anthropic-billing-header:"  # it differs in each request, which would defeat the engine's prefix cache
_BETWEEN_BLOCKS = "\n\n"


class Entry(Struct):
    role: Literal["user", "assistant", "system"]
    content: Blocks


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


class ToolReference(Struct):
    tool_name: str


class Tool(Struct):
    name: str
    input_schema: Json
    description: str | None = None
    strict: bool | None = None


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None


class Format(Struct):
    type: Literal["json_schema"]
    schema: Json


class OutputConfig(Struct):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: Format | None = None


class Request(Struct):
    model: str
    messages: Annotated[list[Entry], Meta(min_length=1)]
    max_tokens: Annotated[int, Meta(ge=1)]
    system: Blocks | None = None
    stream: bool | None = None
    stop_sequences: list[str] | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: ToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: Format | None = None  # the name that `output_config.format` had in its beta


_NOT_PASSED_ON = frozenset((*_IGNORED, *_NEEDS_ROUTE, *Request.__struct_fields__))


def translate(fields: Json, context: Context) -> Translation:
    """Raises BadRequest for a malformed request, and NeedsRoute for one that chat cannot serve."""
    request = checked(fields, Request)
    if request.messages[-1].role == "assistant":
        raise NeedsRoute(f"messages[{len(request.messages) - 1}].role")  # an answer to go on with
    return _translated(request, fields, context)


def translate_for_counting(fields: Json, context: Context) -> Translation:
    return _translated(checked({**fields, "max_tokens": 1}, Request), fields, context)


def headers_for_chat(headers: Headers) -> Headers:
    """Some engines answer in Anthropic's format on any route, when they see its version header."""
    kept = [(name, value) for name, value in headers if not name.lower().startswith(b"anthropic-")]
    named = {name.lower(): value for name, value in kept}
    if named.get(b"x-api-key") and b"authorization" not in named:
        kept.append((b"authorization", b"Bearer " + named[b"x-api-key"]))
    return kept


def _translated(request: Request, fields: Json, context: Context) -> Translation:
    for key in _NEEDS_ROUTE:
        if fields.get(key):
            raise NeedsRoute(key)
    if fields.get("n") not in (None, 1):
        raise BadRequest("n", "a message has one output")
    repairs: set[Repair] = set()
    # The rest is sampling and the like, which chat spells the same way or refuses by name.
    chat = {key: value for key, value in fields.items() if key not in _NOT_PASSED_ON and value is not None}
    chat |= {
        "model": request.model,
        "messages": read_history(request, context.engine, repairs),
        "max_tokens": request.max_tokens,
        **_tool_fields(request),
        **_output_fields(request),
    }
    if request.stop_sequences:
        chat["stop"] = request.stop_sequences
    if request.stream:
        chat |= {"stream": True, "stream_options": {"include_usage": True}}
    cap = request.thinking.budget_tokens if request.thinking else None
    return Translation(chat, MessagesSink, frozenset(repairs), needs_object_arguments=True, reasoning_cap=cap)


def _tool_fields(request: Request) -> Json:
    tools = [_tool(tool, f"tools[{at}]") for at, tool in enumerate(request.tools or ())]
    choice = request.tool_choice
    if not tools:
        if choice and choice.type in ("any", "tool"):
            raise BadRequest("tool_choice", "needs tools to choose from")
        return {}
    return {"tools": tools, **(_choice_fields(choice) if choice else {})}


def _tool(fields: Json, where: str) -> Json:
    if fields.get("type") not in (None, "custom"):
        raise NeedsRoute(f"{where}.type")  # Anthropic defines it, or runs it
    tool = checked(fields, Tool, where)
    function = {"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema}
    return {"type": "function", "function": function | ({"strict": True} if tool.strict else {})}


def _choice_fields(choice: ToolChoice) -> Json:
    if choice.type == "tool" and not choice.name:
        raise BadRequest("tool_choice.name", "is required")
    named = {"type": "function", "function": {"name": choice.name}}
    fields: Json = {"tool_choice": _CHOICE_OF.get(choice.type, named)}
    if choice.disable_parallel_tool_use:
        fields["parallel_tool_calls"] = False
    return fields


def _output_fields(request: Request) -> Json:
    config = request.output_config or OutputConfig()
    fields: Json = {}
    if request.thinking and request.thinking.type == "disabled":  # the nearest that gpt-oss comes to it
        fields |= {"include_reasoning": False, "reasoning_effort": "low"}
    if config.effort:
        fields["reasoning_effort"] = config.effort
    if format := config.format or request.output_format:
        fields["response_format"] = {"type": "json_schema", "json_schema": {"name": "output", "schema": format.schema}}
    return fields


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


def _blocks(content: Blocks, where: str) -> Iterator[tuple[str, Json, str]]:
    """Each block's type, the block, and its place."""
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    for at, block in enumerate(blocks):
        place = f"{where}[{at}]"
        yield checked(block, Block, place).type, block, place


def _text(kind: str, block: Json, place: str) -> str:
    if kind != "text":
        raise NeedsRoute(f"{place}.type")
    return checked(block, TextBlock, place).text


def _add_system(messages: ChatMessages, content: Blocks, where: str) -> None:
    texts = [_without_billing(_text(*block)) for block in _blocks(content, where)]
    if text := _BETWEEN_BLOCKS.join(filter(None, texts)):
        messages.add_instructions(text)


def _without_billing(text: str) -> str:
    return text.partition("\n")[2] if text.startswith(_BILLING) else text


def _add_user(messages: ChatMessages, content: Blocks, where: str, repairs: set[Repair]) -> None:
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


def _add_assistant(messages: ChatMessages, content: Blocks, where: str) -> None:
    """Calls come last, so that text between two of them does not part the first from its result."""
    calls = []
    for kind, block, place in _blocks(content, where):
        if kind == "tool_use":
            calls.append(checked(block, ToolUse, place))
        elif kind == "thinking":
            messages.add_reasoning(checked(block, ThinkingBlock, place).thinking)
        elif kind != "redacted_thinking":  # only Anthropic can read that
            messages.add_content(_text(kind, block, place))
    for call in calls:
        messages.add_call(call.id, call.name, dumps(call.input).decode())
