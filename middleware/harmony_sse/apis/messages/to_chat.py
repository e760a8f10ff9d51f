"""A Messages request as a chat request."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from ...base.codec import Json, as_object, dumps
from ...base.errors import BadRequest
from ...base.http import Headers
from ...repairs import Repair
from ..api import Context, NeedsRoute, Translation
from ..translating import checked
from .history import TOOL_CHANGES, Blocks, Compaction, Effort, Entry, HistoryReader, blocks_in
from .sink import MessagesSink

# They only tune Anthropic's own service.
_IGNORED = (
    "metadata", "service_tier", "speed", "cache_control", "context_management", "diagnostics", "inference_geo",
    "user_profile_id", "workspace_id", "betas", "anthropic_version", "anthropic_beta", "billing_policy", "fallbacks",
    "fallback_credit_token", "server_timeout_minutes", "thread", "resumption", "compaction",
)  # fmt: skip
_NEEDS_ROUTE = ("container", "mcp_servers")
_HELD_BY_ANTHROPIC = {"thread": "previous_message_id", "resumption": "token"}  # each names what only it has kept
_CHOICE_OF = {"auto": "auto", "any": "required", "none": "none"}


class Tool(Struct):
    name: str
    input_schema: Json
    description: str | None = None
    strict: bool | None = None
    input_examples: list[Any] | None = None


class ChangedTool(Struct):
    type: str
    name: str = ""
    definition: Json = field(default_factory=dict)


class ToolChange(Struct):
    tool: ChangedTool


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None


class Format(Struct):
    type: Literal["json_schema"]
    schema: Json


class OutputConfig(Struct):
    effort: Effort | None = None
    format: Format | None = None


class Request(Struct):
    model: str
    messages: Annotated[list[Entry], Meta(min_length=1)]
    max_tokens: Annotated[int, Meta(ge=0)]  # 0 only warms the cache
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
    if fields.get("compaction"):
        raise NeedsRoute("compaction")  # it asks for a summary in place of an answer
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
    for key, inner in _HELD_BY_ANTHROPIC.items():
        if as_object(fields.get(key)).get(inner):
            raise NeedsRoute(f"{key}.{inner}")
    if fields.get("n") not in (None, 1):
        raise BadRequest("n", "a message has one output")
    repairs: set[Repair] = set()
    # The rest is sampling and the like, which chat spells the same way or refuses by name.
    chat = {key: value for key, value in fields.items() if key not in _NOT_PASSED_ON and value is not None}
    chat |= {
        "model": request.model,
        "messages": HistoryReader(context.engine, repairs).read(request.system or "", request.messages),
        "max_tokens": request.max_tokens or 1,
        **_tool_fields(request),
        **_output_fields(request),
    }
    if request.stop_sequences:
        chat["stop"] = request.stop_sequences
    if request.stream:
        chat |= {"stream": True, "stream_options": {"include_usage": True}}
    cap = request.thinking.budget_tokens if request.thinking else None
    sink = partial(MessagesSink, wants_output=request.max_tokens > 0)
    return Translation(chat, sink, frozenset(repairs), needs_object_arguments=True, reasoning_cap=cap)


def _tool_fields(request: Request) -> Json:
    tools = _tools(request)
    choice = request.tool_choice
    if not tools:
        if choice and choice.type in ("any", "tool"):
            raise BadRequest("tool_choice", "needs tools to choose from")
        return {}
    return {"tools": tools, **(_choice_fields(choice) if choice else {})}


def _tools(request: Request) -> list[Json]:
    """As its messages have left them."""
    tools = [_tool(tool, f"tools[{at}]") for at, tool in enumerate(request.tools or ())]
    defined: dict[str, Json] = {}
    withdrawn: set[str] = set()
    for kind, block, place in _tool_changes(request):
        changed = checked(block, ToolChange, place).tool
        name = changed.name
        if changed.type == "tool_definition":
            tool = _tool(changed.definition, f"{place}.tool.definition")
            name = tool["function"]["name"]
            defined[name] = tool
        if kind == "tool_removal":
            withdrawn.add(name)
        else:
            withdrawn.discard(name)
    kept = (tool for tool in tools if tool["function"]["name"] not in defined)
    return [tool for tool in (*kept, *defined.values()) if tool["function"]["name"] not in withdrawn]


def _tool_changes(request: Request) -> Iterator[tuple[str, Json, str]]:
    for at, entry in enumerate(request.messages):
        blocks = entry.content if isinstance(entry.content, list) else []
        if not any(block.get("type") in (*TOOL_CHANGES, "compaction") for block in blocks):
            continue  # the history's reader has checked them already
        for kind, block, place in blocks_in(blocks, f"messages[{at}].content"):
            if kind == "compaction":
                yield from blocks_in(checked(block, Compaction, place).tool_changes or [], f"{place}.tool_changes")
            elif kind in TOOL_CHANGES:
                yield kind, block, place


def _tool(fields: Json, where: str) -> Json:
    if fields.get("type") not in (None, "custom"):
        raise NeedsRoute(f"{where}.type")  # Anthropic defines it, or runs it
    tool = checked(fields, Tool, where)
    examples = (f"Example: {dumps(example).decode()}" for example in tool.input_examples or ())
    description = "\n".join(filter(None, (tool.description, *examples)))
    function = {"name": tool.name, "description": description, "parameters": tool.input_schema}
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
    for each in (config, *(entry.output_config for entry in request.messages)):
        if each and each.effort:
            fields["reasoning_effort"] = each.effort
    if format := config.format or request.output_format:
        fields["response_format"] = {"type": "json_schema", "json_schema": {"name": "output", "schema": format.schema}}
    return fields
