"""A Responses request as a chat request. No field that changes the result is dropped."""

from __future__ import annotations

from typing import Any

from ...base.codec import Json
from ...base.errors import BadRequest
from ..wire import NeedsRoute

# They say nothing about the generation, and the bridge stores nothing.
_IGNORED = (
    "store", "metadata", "stream_options", "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options",
    "safety_identifier", "service_tier", "client_metadata",
)  # fmt: skip
_NEEDS_ROUTE = (
    "previous_response_id", "background", "conversation", "prompt", "top_logprobs", "max_tool_calls",
    "context_management", "previous_input_messages", "enable_response_messages",
)  # fmt: skip
_CONVERTED = (
    "input", "instructions", "tools", "tool_choice", "reasoning", "text", "max_output_tokens", "truncation",
    "include",
)  # fmt: skip
_TYPES: dict[str, tuple[Any, str]] = {
    "instructions": (str, "a string"),
    "tools": (list, "a list"),
    "include": (list, "a list"),
    "reasoning": (dict, "an object"),
    "metadata": (dict, "an object"),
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


def to_chat(request: Json) -> Json:
    """Raises BadRequest for a malformed request, and NeedsRoute for one that chat cannot serve."""
    request = {key: value for key, value in request.items() if value is not None}
    _check_types(request)
    _check_support(request)
    # The rest is sampling and the like, which chat spells the same way or refuses by name.
    chat = {key: value for key, value in request.items() if key not in _IGNORED + _NEEDS_ROUTE + _CONVERTED}
    chat["messages"] = _messages(request)
    chat |= _tool_fields(request)
    if "tools" not in chat:
        chat.pop("parallel_tool_calls", None)
    if "max_output_tokens" in request:
        chat["max_tokens"] = request["max_output_tokens"]
    chat |= _reasoning_fields(request.get("reasoning", {}))
    if response_format := _response_format(request.get("text", {}).get("format")):
        chat["response_format"] = response_format
    if request.get("stream"):
        chat["stream_options"] = {"include_usage": True}
    return chat


def _check_types(request: Json) -> None:
    for key, (kind, words) in _TYPES.items():
        if key in request and not _has_type(request[key], kind):
            raise BadRequest(key, f"must be {words}")


def _has_type(value: object, kind: Any) -> bool:
    if isinstance(value, bool):  # Python takes it for an int, and JSON does not
        return kind is bool
    return isinstance(value, kind)


def _check_support(request: Json) -> None:
    for key in _NEEDS_ROUTE:
        if request.get(key):
            raise NeedsRoute(key)
    if request.get("truncation", "disabled") != "disabled":
        raise NeedsRoute("truncation")
    if "message.output_text.logprobs" in request.get("include", ()):
        raise NeedsRoute("include")
    if request.get("text", {}).get("verbosity") not in (None, "medium"):
        raise NeedsRoute("text.verbosity")
    if request.get("max_output_tokens", 1) < 1:
        raise BadRequest("max_output_tokens", "must be 1 or more")
    if request.get("n", 1) != 1:
        raise BadRequest("n", "a response has one output")


def _messages(request: Json) -> list[Json]:
    instructions = request.get("instructions")
    items = request.get("input")
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    if not isinstance(items, list) or not (items or instructions):
        raise BadRequest("input", "must be a string, or a list of items")
    conversation = _Conversation()
    if instructions:
        conversation.add_message({"role": "system", "content": instructions})
    for at, item in enumerate(items):
        where = f"input[{at}]"
        _add_item(conversation, _object(item, where), where)
    return conversation.finish()


class _Conversation:
    """Chat messages in the making. The items of one assistant turn make one message, which ends with its calls."""

    def __init__(self) -> None:
        self._messages: list[Json] = []
        self._in_turn = False
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[Json] = []

    def add_message(self, message: Json) -> None:
        self._end_turn()
        self._messages.append(message)

    def add_content(self, text: str) -> None:
        self._begin_text()
        if text or self._content:  # no newline before the first text
            self._content.append(text)

    def add_reasoning(self, text: str) -> None:
        if text:
            self._begin_text()
            self._reasoning.append(text)

    def add_call(self, call: Json) -> None:
        self._in_turn = True
        self._calls.append(call)

    def finish(self) -> list[Json]:
        self._end_turn()
        return self._messages

    def _begin_text(self) -> None:
        if self._calls:
            self._end_turn()
        self._in_turn = True

    def _end_turn(self) -> None:
        if not self._in_turn:
            return
        message: Json = {"role": "assistant", "content": "\n".join(self._content)}
        if self._reasoning:
            message["reasoning_content"] = "\n".join(self._reasoning)
        if self._calls:
            message["tool_calls"] = self._calls
        self._messages.append(message)
        self._in_turn = False
        self._content = []
        self._reasoning = []
        self._calls = []


def _add_item(conversation: _Conversation, item: Json, where: str) -> None:
    kind = item.get("type") or "message"
    if kind == "message":
        _add_message_item(conversation, item, where)
    elif kind == "reasoning":
        key = "content" if item.get("content") else "summary"
        conversation.add_reasoning(_content(item.get(key) or "", f"{where}.{key}"))
    elif kind == "function_call":
        function = {key: _string(item, key, where) for key in ("name", "arguments")}
        conversation.add_call({"id": _string(item, "call_id", where), "type": "function", "function": function})
    elif kind == "function_call_output":
        output = _content(item.get("output"), f"{where}.output")
        conversation.add_message({"role": "tool", "tool_call_id": _string(item, "call_id", where), "content": output})
    elif isinstance(kind, str):
        raise NeedsRoute(f"{where}.type")
    else:
        raise BadRequest(f"{where}.type", "must be a string")


def _add_message_item(conversation: _Conversation, item: Json, where: str) -> None:
    role = item.get("role")
    if role not in _ROLES:
        raise BadRequest(f"{where}.role", f"must be one of {', '.join(_ROLES)}")
    content = _content(item.get("content"), f"{where}.content")
    if role == "assistant":
        conversation.add_content(content)
    elif role == "user":
        conversation.add_message({"role": "user", "content": content})
    else:
        conversation.add_message({"role": "system", "content": content})  # not every engine knows "developer"


def _content(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise BadRequest(where, "must be a string, or a list of parts")
    return "".join(_part_text(part, f"{where}[{at}]") for at, part in enumerate(content))


def _part_text(part: Any, where: str) -> str:
    kind = _string(_object(part, where), "type", where)
    if not kind.endswith(("text", "refusal")):
        raise NeedsRoute(f"{where}.type")
    key = "refusal" if kind == "refusal" else "text"
    return _string(part, key, where)


def _tool_fields(request: Json) -> Json:
    fields: Json = {}
    tools = [_tool(tool, f"tools[{at}]") for at, tool in enumerate(request.get("tools", ()))]
    if tools:
        fields["tools"] = tools
    choice = request.get("tool_choice")
    is_moot = not tools and choice in ("auto", "none")
    if choice is not None and not is_moot:
        fields["tool_choice"] = _tool_choice(choice)
    return fields


def _tool(tool: Any, where: str) -> Json:
    if _string(_object(tool, where), "type", where) != "function":
        raise NeedsRoute(f"{where}.type")
    function = {key: tool[key] for key in ("description", "parameters", "strict") if tool.get(key) is not None}
    _object(function.get("parameters", {}), f"{where}.parameters")
    return {"type": "function", "function": {"name": _string(tool, "name", where), **function}}


def _tool_choice(choice: object) -> object:
    if choice in ("auto", "none", "required"):
        return choice
    if not isinstance(choice, dict):
        raise BadRequest("tool_choice", "must be auto, none, required or an object")
    if choice.get("type") != "function":
        raise NeedsRoute("tool_choice")
    return {"type": "function", "function": {"name": _string(choice, "name", "tool_choice")}}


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
    kind = _object(format, "text.format").get("type")
    if kind == "text":
        return None
    if kind == "json_object":
        return {"type": kind}
    if kind == "json_schema":
        _string(format, "name", "text.format")
        _object(format.get("schema"), "text.format.schema")
        schema = {key: value for key, value in format.items() if key != "type" and value is not None}
        return {"type": kind, "json_schema": schema}
    raise BadRequest("text.format.type", "must be text, json_object or json_schema")


def _object(value: object, where: str) -> Json:
    if not isinstance(value, dict):
        raise BadRequest(where, "must be an object")
    return value


def _string(holder: Json, key: str, where: str) -> str:
    value = holder.get(key)
    if not isinstance(value, str):
        raise BadRequest(f"{where}.{key}", "must be a string")
    return value
