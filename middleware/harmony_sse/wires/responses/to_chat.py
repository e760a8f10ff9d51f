"""A Responses request as a chat request. What changes the result is kept, or is left out under a name."""

from __future__ import annotations

from functools import partial
from typing import Any

from ...base.codec import Json, as_count
from ...base.errors import BadRequest
from ...repairs import Repair
from ..checks import object_at, string_at
from ..wire import Context, NeedsRoute, Translation
from .bridge import sink_for
from .input_to_chat import InputReader
from .references import Kept, References
from .tools import Shapes
from .tools_to_chat import tool_fields

# They say nothing about the generation, or are served here.
_IGNORED = (
    "store", "metadata", "stream_options", "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options",
    "safety_identifier", "service_tier", "client_metadata",
)  # fmt: skip
_NEEDS_ROUTE = (
    "background", "conversation", "prompt", "top_logprobs", "max_tool_calls",
    "context_management", "previous_input_messages", "enable_response_messages",
)  # fmt: skip
_CONVERTED = (
    "input", "instructions", "tools", "tool_choice", "reasoning", "text", "max_output_tokens", "truncation",
    "include", "previous_response_id",
)  # fmt: skip
_TYPES: dict[str, tuple[Any, str]] = {
    "instructions": (str, "a string"),
    "tools": (list, "a list"),
    "include": (list, "a list"),
    "reasoning": (dict, "an object"),
    "metadata": (dict, "an object"),
    "previous_response_id": (str, "a string"),
    "user": (str, "a string"),
    "text": (dict, "an object"),
    "stream": (bool, "true or false"),
    "parallel_tool_calls": (bool, "true or false"),
    "max_output_tokens": (int, "a whole number"),
    "temperature": (int | float, "a number"),
    "top_p": (int | float, "a number"),
}
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def translate(request: Json, context: Context) -> Translation:
    """Raises BadRequest for a malformed request, and NeedsRoute for one that chat cannot serve."""
    request = {key: value for key, value in request.items() if value is not None}
    _check_types(request)
    _check_support(request, context)
    repairs: set[Repair] = set()
    if request.get("text", {}).get("verbosity") not in (None, "medium"):
        repairs.add(Repair.VERBOSITY)
    # The rest is sampling and the like, which chat spells the same way or refuses by name.
    chat = {key: value for key, value in request.items() if key not in _IGNORED + _NEEDS_ROUTE + _CONVERTED}
    references = References(context.recalled or {})
    kept = Kept(references.earlier_ids(request), _input(request, None if context.recalled is None else references))
    read_with = partial(_messages, request, references.items_of(kept.earlier), kept.input)
    chat["messages"] = read_with(InputReader(context.engine, repairs))
    chat |= tool_fields(request, repairs)
    if "tools" not in chat:
        chat.pop("parallel_tool_calls", None)
    if "max_output_tokens" in request:
        chat["max_tokens"] = request["max_output_tokens"]
    chat |= _reasoning_fields(request.get("reasoning", {}))
    if response_format := _response_format(request.get("text", {}).get("format")):
        chat["response_format"] = response_format
    if request.get("stream"):
        chat["stream_options"] = {"include_usage": True}
    references.check()
    is_stored = context.recalled is not None and request.get("store") is not False
    shapes = Shapes(request)
    return Translation(
        chat,
        sink_for(request, kept if is_stored else None),
        frozenset(repairs),
        bare_text_tools=shapes.custom_names,
        reasoning_cap=as_count(request.get("reasoning", {}).get("max_tokens")),
        as_replayed=shapes.as_replayed,
        as_remembered=None
        if context.recalled is None
        else {"messages": read_with(InputReader(context.engine, set(), ""))},
    )


def _check_types(request: Json) -> None:
    for key, (kind, words) in _TYPES.items():
        if key in request and not _has_type(request[key], kind):
            raise BadRequest(key, f"must be {words}")


def _has_type(value: object, kind: Any) -> bool:
    if isinstance(value, bool):  # Python takes it for an int, and JSON does not
        return kind is bool
    return isinstance(value, kind)


def _check_support(request: Json, context: Context) -> None:
    if request.get("previous_response_id") and context.recalled is None:
        raise NeedsRoute("previous_response_id")
    for key in _NEEDS_ROUTE:
        if request.get(key):
            raise NeedsRoute(key)
    if request.get("truncation", "disabled") != "disabled":
        raise NeedsRoute("truncation")
    if "message.output_text.logprobs" in request.get("include", ()):
        raise NeedsRoute("include")
    if request.get("max_output_tokens", 1) < 1:
        raise BadRequest("max_output_tokens", "must be 1 or more")
    if request.get("n", 1) != 1:
        raise BadRequest("n", "a response has one output")


def _input(request: Json, references: References | None) -> list[Any]:
    items = request.get("input")
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    has_other_input = request.get("instructions") or request.get("previous_response_id")
    if not isinstance(items, list) or not (items or has_other_input):
        raise BadRequest("input", "must be a string, or a list of items")
    if references is None:
        return items
    return [references.resolved(item, f"input[{at}]") for at, item in enumerate(items)]


def _messages(request: Json, earlier: list[Any], items: list[Any], reader: InputReader) -> list[Json]:
    if instructions := request.get("instructions"):
        reader.messages.add_instructions(instructions)
    for item in earlier:
        reader.add(item, "previous_response_id")
    for at, item in enumerate(items):
        reader.add(item, f"input[{at}]")
    return reader.messages.finish()


def _reasoning_fields(reasoning: Json) -> Json:
    fields: Json = {}
    effort = reasoning.get("effort")
    if effort is not None:
        if effort not in _EFFORTS:
            raise BadRequest("reasoning.effort", f"must be one of {', '.join(_EFFORTS)}")
        fields["reasoning_effort"] = effort
    if reasoning.get("exclude") is True:
        fields["include_reasoning"] = False
    return fields


def _response_format(format: Any) -> Json | None:
    if format is None:
        return None
    kind = object_at(format, "text.format").get("type")
    if kind == "text":
        return None
    if kind == "json_object":
        return {"type": kind}
    if kind == "json_schema":
        string_at(format, "name", "text.format")
        object_at(format.get("schema"), "text.format.schema")
        schema = {key: value for key, value in format.items() if key != "type" and value is not None}
        return {"type": kind, "json_schema": schema}
    raise BadRequest("text.format.type", "must be text, json_object or json_schema")
