"""A Responses request as a chat request. What changes the result is kept, or is left out under a name."""

from __future__ import annotations

from functools import partial
from typing import Any

from ...base.codec import Json, as_count, as_object, as_text
from ...base.errors import BadRequest
from ...engines import Engine
from ...repairs import Repair
from ..api import Context, NeedsRoute, Translation
from ..translating import NO_IMAGE, ChatMessages, object_at, string_at
from .bridge import sink_for
from .references import Kept, References
from .tools import INPUT, Shapes, as_arguments, shown_name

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
_ROLES = ("user", "assistant", "system", "developer")
_OF_HOSTED_TOOLS = ("web_search_call", "tool_search_call", "tool_search_output")
# Agents offer these to every model, and no engine runs them.
_LEFT_OUT = ("web_search", "web_search_2025_08_26", "tool_search")
_ONE_STRING = {"type": "object", "properties": {INPUT: {"type": "string"}}, "required": [INPUT]}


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


class InputReader:
    def __init__(self, engine: Engine, repairs: set[Repair], between_parts: str = "\n") -> None:
        self.messages = ChatMessages(engine)
        self._between_parts = between_parts
        self._repairs = repairs

    def add(self, item: Any, where: str) -> None:
        kind = object_at(item, where).get("type") or "message"
        match kind:
            case "message":
                self._add_message(item, where)
            case "reasoning":
                key = "content" if item.get("content") else "summary"
                self.messages.add_reasoning(self._text(item.get(key) or "", f"{where}.{key}"))
            case "function_call":
                self._add_call(item, string_at(item, "arguments", where), where)
            case "custom_tool_call":
                self._add_call(item, as_arguments(string_at(item, INPUT, where)), where)
            case "function_call_output" | "custom_tool_call_output":
                output = self._text(item.get("output"), f"{where}.output", is_result=True)
                self.messages.add_result(string_at(item, "call_id", where), output)
            case _ if kind in _OF_HOSTED_TOOLS:
                self._repairs.add(Repair.HOSTED_TOOL)
            case str():
                raise NeedsRoute(f"{where}.type")
            case _:
                raise BadRequest(f"{where}.type", "must be a string")

    def _add_call(self, item: Json, arguments: str, where: str) -> None:
        name = shown_name(as_text(item.get("namespace")), string_at(item, "name", where))
        self.messages.add_call(string_at(item, "call_id", where), name, arguments)

    def _add_message(self, item: Json, where: str) -> None:
        role = item.get("role")
        if role not in _ROLES:
            raise BadRequest(f"{where}.role", f"must be one of {', '.join(_ROLES)}")
        text = self._text(item.get("content"), f"{where}.content")
        if role == "user":
            self.messages.add_user(text)
        elif role != "assistant":
            self.messages.add_instructions(text)
        else:
            self.messages.add_content(text)
            if item.get("phase") == "final_answer":
                self.messages.end_turn()  # beside a later call it would become a preamble

    def _text(self, content: object, where: str, *, is_result: bool = False) -> str:
        if isinstance(content, str):
            return content
        if not isinstance(content, list):
            raise BadRequest(where, "must be a string, or a list of parts")
        parts = (self._part(part, f"{where}[{at}]", is_result) for at, part in enumerate(content))
        return ("\n" if is_result else self._between_parts).join(parts)

    def _part(self, part: Any, where: str, is_result: bool) -> str:
        kind = string_at(object_at(part, where), "type", where)
        if is_result and kind == "input_image":
            self._repairs.add(Repair.TOOL_IMAGE)
            return NO_IMAGE
        if not kind.endswith(("text", "refusal")):
            raise NeedsRoute(f"{where}.type")
        return string_at(part, "refusal" if kind == "refusal" else "text", where)


def tool_fields(request: Json, repairs: set[Repair]) -> Json:
    functions: dict[str, Json] = {}
    for at, tool in enumerate(request.get("tools", ())):
        where = f"tools[{at}]"
        for function in _functions(object_at(tool, where), where, repairs):
            if functions.setdefault(function["name"], function) != function:
                raise NeedsRoute(f"{where}.name")  # the model could not tell the two apart
    fields: Json = {}
    if functions:
        fields["tools"] = [{"type": "function", "function": function} for function in functions.values()]
    choice = request.get("tool_choice")
    is_moot = not functions and choice in ("auto", "none")
    if choice is not None and not is_moot:
        fields["tool_choice"] = _tool_choice(choice)
        if not functions and Repair.HOSTED_TOOL in repairs:
            raise NeedsRoute("tool_choice")
    return fields


def _functions(tool: Json, where: str, repairs: set[Repair]) -> list[Json]:
    kind = string_at(tool, "type", where)
    if kind in _LEFT_OUT:
        repairs.add(Repair.HOSTED_TOOL)
        return []
    if kind != "namespace":
        return [_function(tool, "", where)]
    namespace = string_at(tool, "name", where)
    members = tool.get("tools")
    if not isinstance(members, list):
        raise BadRequest(f"{where}.tools", "must be a list")
    functions = [_function(member, namespace, f"{where}.tools[{at}]") for at, member in enumerate(members)]
    about = as_text(tool.get("description"))
    if functions and about:  # once is enough for the model
        _describe(functions[0], f"About all the {shown_name(namespace, '')} tools: {about}")
    return functions


def _function(tool: Any, namespace: str, where: str) -> Json:
    kind = string_at(object_at(tool, where), "type", where)
    if kind not in ("function", "custom"):
        raise NeedsRoute(f"{where}.type")
    function = {"name": shown_name(namespace, string_at(tool, "name", where))}
    keys = ("description", "parameters", "strict") if kind == "function" else ("description",)
    function |= {key: tool[key] for key in keys if tool.get(key) is not None}
    object_at(function.get("parameters", {}), f"{where}.parameters")
    if kind == "function":
        return function
    _describe(function, f"Put the whole text into `{INPUT}`.")
    format = as_object(tool.get("format"))
    if grammar := as_text(format.get("definition")):
        _describe(function, f"It must follow this {as_text(format.get('syntax'))} grammar:\n{grammar}")
    return {**function, "parameters": _ONE_STRING}


def _describe(function: Json, more: str) -> None:
    function["description"] = f"{as_text(function.get('description'))}\n{more}".lstrip("\n")


def _tool_choice(choice: object) -> object:
    if choice in ("auto", "none", "required"):
        return choice
    if not isinstance(choice, dict):
        raise BadRequest("tool_choice", "must be auto, none, required or an object")
    if choice.get("type") not in ("function", "custom"):
        raise NeedsRoute("tool_choice")
    name = shown_name(as_text(choice.get("namespace")), string_at(choice, "name", "tool_choice"))
    return {"type": "function", "function": {"name": name}}
