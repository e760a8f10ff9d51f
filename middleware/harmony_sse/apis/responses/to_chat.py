"""A Responses request as a chat request. What changes the result is kept, or is left out under a name."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from ...base.codec import Json, as_count, as_object, as_text, omit
from ...base.errors import BadRequest
from ...engines import Engine
from ...repairs import Repair
from .. import attachments
from ..api import Context, NeedsRoute, Translation
from ..translating import ChatMessages, checked
from . import updates
from .bridge import sink_for
from .references import Kept, References
from .tools import INPUT, Shapes, as_arguments, shown_name

# They say nothing about the generation, or are served here.
_IGNORED = (
    "store", "metadata", "stream_options", "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options",
    "safety_identifier", "service_tier", "client_metadata", "access_programs", "background_options", "image",
    "storage_routing",
)  # fmt: skip
_NEEDS_ROUTE = (
    "background", "conversation", "prompt", "top_logprobs", "max_tool_calls", "moderation",
    "context_management", "previous_input_messages", "enable_response_messages",
)  # fmt: skip
_CONVERTED = (
    "input", "instructions", "tools", "tool_choice", "reasoning", "text", "max_output_tokens", "truncation",
    "include", "previous_response_id",
)  # fmt: skip
_OF_HOSTED_TOOLS = ("web_search_call", "tool_search_call", "tool_search_output")
# Agents offer these to every model, and no engine runs them.
_LEFT_OUT = ("web_search", "tool_search")  # and their versions
_ATTACHED = ("file", "audio", "video")  # words in the type of a part
_ONE_STRING = {"type": "object", "properties": {INPUT: {"type": "string"}}, "required": [INPUT]}


_Content = str | list[Json]


class _Typed(Struct):
    type: str


class _Named(Struct):
    name: str
    namespace: Any = None


class _Schema(Struct):
    name: str
    schema: Json


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]


class _TextConfig(Struct):
    format: Json | None = None
    verbosity: Any = None


class _ReasoningConfig(Struct):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    exclude: Any = None
    max_tokens: Any = None


class _Request(Struct):
    """The fields that are translated or echoed. It is checked with its nulls left out."""

    input: str | list[Any] | None = None
    instructions: str = ""
    previous_response_id: str = ""
    tools: tuple[Json, ...] = ()
    include: tuple[Any, ...] = ()
    reasoning: _ReasoningConfig = field(default_factory=_ReasoningConfig)
    text: _TextConfig = field(default_factory=_TextConfig)
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    metadata: Json | None = None
    user: str = ""
    stream: bool = False
    parallel_tool_calls: bool = True
    temperature: float = 1.0
    top_p: float = 1.0


class _Item(Struct):
    type: str | None = None


class _MessageItem(Struct):
    role: Literal["user", "assistant", "system", "developer"]
    content: _Content
    phase: Any = None


class _ReasoningItem(Struct):
    content: _Content | None = None
    summary: _Content | None = None


class _CallItem(_Named, kw_only=True):
    call_id: str


class _ResultItem(Struct):
    output: _Content
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None


class _Namespace(Struct):
    name: str
    tools: list[Json]
    description: Any = None


class _AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[Json]


def translate(fields: Json, context: Context) -> Translation:
    """Raises BadRequest for a malformed request, and NeedsRoute for one that chat cannot serve."""
    fields = {key: value for key, value in fields.items() if value is not None}
    request = checked(fields, _Request)
    _check_support(request, fields, context)
    # The rest is sampling and the like, which chat spells the same way or refuses by name.
    chat = omit(fields, *_IGNORED, *_NEEDS_ROUTE, *_CONVERTED)
    references = References(context.recalled or {})
    has_memory = context.recalled is not None
    kept = Kept(references.earlier_ids(fields), _input(request, references if has_memory else None))
    earlier = references.items_of(kept.earlier)
    updated = updates.as_updated(fields, [*earlier, *kept.input])
    if updated is not fields:
        fields = updated
        request = checked(fields, _Request)
    repairs = set() if request.text.verbosity in (None, "medium") else {Repair.VERBOSITY}
    read_with = partial(_messages, request, earlier, kept.input)
    chat["messages"] = read_with(_InputReader(context.engine, repairs))
    chat |= _tool_fields(request.tools, fields.get("tool_choice"), repairs)
    if "tools" not in chat:
        chat.pop("parallel_tool_calls", None)
    chat |= _output_fields(request)
    references.check()
    shapes = Shapes(fields)
    return Translation(
        chat,
        sink_for(fields, kept if has_memory and fields.get("store") is not False else None),
        frozenset(repairs),
        bare_text_tools=shapes.custom_names,
        reasoning_cap=as_count(request.reasoning.max_tokens),
        as_replayed=shapes.as_replayed,
        as_remembered={"messages": read_with(_InputReader(context.engine, set(), ""))} if has_memory else None,
    )


def _check_support(request: _Request, fields: Json, context: Context) -> None:
    if request.previous_response_id and context.recalled is None:
        raise NeedsRoute("previous_response_id")
    for key in _NEEDS_ROUTE:
        if fields.get(key):
            raise NeedsRoute(key)
    if fields.get("truncation", "disabled") != "disabled":
        raise NeedsRoute("truncation")
    if "message.output_text.logprobs" in request.include:
        raise NeedsRoute("include")
    if fields.get("n", 1) != 1:
        raise BadRequest("n", "a response has one output")


def _output_fields(request: _Request) -> Json:
    fields: Json = {
        "max_tokens": request.max_output_tokens,
        "reasoning_effort": request.reasoning.effort,
        "include_reasoning": False if request.reasoning.exclude is True else None,
        "response_format": _response_format(request.text.format),
        "stream_options": {"include_usage": True} if request.stream else None,
    }
    return {key: value for key, value in fields.items() if value is not None}


def _response_format(format: Json | None) -> Json | None:
    if format is None:
        return None
    kind = checked(format, _Format, "text.format").type
    if kind != "json_schema":
        return None if kind == "text" else {"type": kind}
    checked(format, _Schema, "text.format")
    schema = {key: value for key, value in format.items() if key != "type" and value is not None}
    return {"type": kind, "json_schema": schema}


# The input


def _input(request: _Request, references: References | None) -> list[Any]:
    items = request.input
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    if items is None or not (items or request.instructions or request.previous_response_id):
        raise BadRequest("input", "must be a string, or a list of items")
    if references is None:
        return items
    return [references.resolved(item, f"input[{at}]") for at, item in enumerate(items)]


def _messages(request: _Request, earlier: list[Any], items: list[Any], reader: _InputReader) -> list[Json]:
    if request.instructions:
        reader.messages.add_instructions(request.instructions)
    for item in earlier:
        reader.add(item, "previous_response_id")
    for at, item in enumerate(items):
        reader.add(item, f"input[{at}]")
    return reader.messages.finish()


class _InputReader:
    def __init__(self, engine: Engine, repairs: set[Repair], between_parts: str = "\n") -> None:
        self.messages = ChatMessages(engine)
        self._between_parts = between_parts
        self._repairs = repairs
        self._unanswered: dict[str, dict[str, None]] = {}  # the ids of each tool's calls, in order
        self._tool_of: dict[str, str] = {}

    def add(self, item: Any, where: str) -> None:
        match checked(item, _Item, where).type or "message":
            case "message":
                self._add_message(checked(item, _MessageItem, where), where)
            case "reasoning":
                reasoning = checked(item, _ReasoningItem, where)
                key = "content" if reasoning.content else "summary"
                self.messages.add_reasoning(self._text(reasoning.content or reasoning.summary or "", f"{where}.{key}"))
            case "function_call":
                self._add_call(item, checked(item.get("arguments"), str, f"{where}.arguments"), where)
            case "custom_tool_call":
                self._add_call(item, as_arguments(checked(item.get(INPUT), str, f"{where}.{INPUT}")), where)
            case "function_call_output" | "custom_tool_call_output":
                self._add_result(checked(item, _ResultItem, where), where)
            case kind if kind in _OF_HOSTED_TOOLS:
                self._repairs.add(Repair.HOSTED_TOOL)
            case kind if kind not in updates.KINDS:
                raise NeedsRoute(f"{where}.type")

    def _add_call(self, item: Json, arguments: str, where: str) -> None:
        call = checked(item, _CallItem, where)
        name = shown_name(as_text(call.namespace), call.name)
        self._unanswered.setdefault(name, {})[call.call_id] = None
        self._tool_of[call.call_id] = name
        self.messages.add_call(call.call_id, name, arguments)

    def _add_result(self, result: _ResultItem, where: str) -> None:
        """It may name its tool in place of its call."""
        if result.call_id is None and not result.name:
            raise BadRequest(f"{where}.call_id", "is required")
        text = self._text(result.output, f"{where}.output", is_result=True)
        name = self._tool_of.get(result.call_id or "") or shown_name(result.namespace or "", result.name or "")
        waiting = self._unanswered.get(name, {})
        call_id = next(iter(waiting), None) if result.call_id is None else result.call_id
        if call_id is None:
            self.messages.add_user(f"Output of {name}:\n{text}")
        else:
            waiting.pop(call_id, None)
            self.messages.add_result(call_id, text)

    def _add_message(self, message: _MessageItem, where: str) -> None:
        text = self._text(message.content, f"{where}.content")
        if message.role == "user":
            self.messages.add_user(text)
        elif message.role != "assistant":
            self.messages.add_instructions(text)
        else:
            self.messages.add_content(text)
            if message.phase == "final_answer":
                self.messages.end_turn()  # beside a later call it would become a preamble

    def _text(self, content: _Content, where: str, *, is_result: bool = False) -> str:
        if isinstance(content, str):
            return content
        parts = (self._part(part, f"{where}[{at}]", is_result) for at, part in enumerate(content))
        return ("\n" if is_result else self._between_parts).join(parts)

    def _part(self, part: Json, where: str, is_result: bool) -> str:
        kind = checked(part, _Typed, where).type
        if kind == "input_image":
            return attachments.for_image(self._repairs, is_result=is_result)
        if any(word in kind for word in _ATTACHED):
            text = attachments.text_in(as_text(part.get("file_data")))
            return attachments.for_file(self._repairs, text, as_text(part.get("filename")))
        if not kind.endswith(("text", "refusal")):
            raise NeedsRoute(f"{where}.type")
        key = "refusal" if kind == "refusal" else "text"
        return checked(part.get(key), str, f"{where}.{key}")


# The tools


def _tool_fields(tools: Sequence[Json], choice: object, repairs: set[Repair]) -> Json:
    functions: dict[str, Json] = {}
    for at, tool in enumerate(tools):
        for function in _functions(tool, f"tools[{at}]", repairs):
            if functions.setdefault(function["name"], function) != function:
                raise NeedsRoute(f"tools[{at}].name")  # the model could not tell the two apart
    if as_object(choice).get("type") == "allowed_tools":
        subset = checked(choice, _AllowedTools, "tool_choice")
        functions = _allowed(functions, subset.tools)
        choice = subset.mode
    fields: Json = {}
    if functions:
        fields["tools"] = [{"type": "function", "function": function} for function in functions.values()]
    is_moot = not functions and choice in ("auto", "none")
    if choice is not None and not is_moot:
        fields["tool_choice"] = _tool_choice(choice)
        if not functions and Repair.HOSTED_TOOL in repairs:
            raise NeedsRoute("tool_choice")
    return fields


def _allowed(functions: dict[str, Json], references: list[Json]) -> dict[str, Json]:
    """The model is shown no others, as few engines could keep it from calling them."""
    names = {shown_name(as_text(each.get("namespace")), as_text(each.get("name"))) for each in references}
    namespaces = (as_text(each.get("name")) for each in references if each.get("type") == "namespace")
    fronts = tuple(shown_name(namespace, "") for namespace in namespaces if namespace)
    return {name: function for name, function in functions.items() if name in names or name.startswith(fronts)}


def _functions(tool: Json, where: str, repairs: set[Repair]) -> list[Json]:
    kind = checked(tool, _Typed, where).type
    if kind.startswith(_LEFT_OUT):
        repairs.add(Repair.HOSTED_TOOL)
        return []
    if kind != "namespace":
        return [_function(tool, "", where)]
    namespace = checked(tool, _Namespace, where)
    functions = [_function(member, namespace.name, f"{where}.tools[{at}]") for at, member in enumerate(namespace.tools)]
    about = as_text(namespace.description)
    if functions and about:  # once is enough for the model
        _describe(functions[0], f"About all the {shown_name(namespace.name, '')} tools: {about}")
    return functions


def _function(tool: Json, namespace: str, where: str) -> Json:
    kind = checked(tool, _Typed, where).type
    if kind not in ("function", "custom"):
        raise NeedsRoute(f"{where}.type")
    function = {"name": shown_name(namespace, checked(tool, _Named, where).name)}
    keys = ("description", "parameters", "strict") if kind == "function" else ("description",)
    function |= {key: tool[key] for key in keys if tool.get(key) is not None}
    checked(function.get("parameters", {}), dict, f"{where}.parameters")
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
    named = checked(choice, _Named, "tool_choice")
    return {"type": "function", "function": {"name": shown_name(as_text(named.namespace), named.name)}}
