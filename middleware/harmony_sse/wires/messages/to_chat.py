"""A Messages request as a chat request."""

from __future__ import annotations

from ...base.codec import Json
from ...base.errors import BadRequest
from ...repairs import Repair
from ..checks import checked
from ..wire import Context, Headers, NeedsRoute, Translation
from .history import read_history
from .request import OutputConfig, Request, Tool, ToolChoice
from .sink import MessagesSink

# They only tune Anthropic's own service.
_IGNORED = (
    "metadata", "service_tier", "speed", "cache_control", "context_management", "diagnostics", "inference_geo",
    "user_profile_id", "workspace_id", "betas", "anthropic_version", "anthropic_beta",
)  # fmt: skip
_NEEDS_ROUTE = ("container", "mcp_servers")
_NOT_PASSED_ON = frozenset((*_IGNORED, *_NEEDS_ROUTE, *Request.__struct_fields__))
_CHOICE_OF = {"auto": "auto", "any": "required", "none": "none"}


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
