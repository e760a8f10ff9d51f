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
    for key, (kind, words) in _TYPES.items():
        if key in request and (
            not isinstance(request[key], kind) or (kind is not bool and isinstance(request[key], bool))
        ):
            raise BadRequest(key, f"must be {words}")
    _check_support(request)
    # The rest is sampling and the like, which chat spells the same way or refuses by name.
    chat = {key: value for key, value in request.items() if key not in _IGNORED + _NEEDS_ROUTE + _CONVERTED}
    chat["messages"] = _messages(request)
    if tools := [_tool(tool, f"tools[{at}]") for at, tool in enumerate(request.get("tools", ()))]:
        chat["tools"] = tools
    else:
        chat.pop("parallel_tool_calls", None)
    if "tool_choice" in request and (tools or request["tool_choice"] not in ("auto", "none")):
        chat["tool_choice"] = _tool_choice(request["tool_choice"])
    if "max_output_tokens" in request:
        chat["max_tokens"] = request["max_output_tokens"]
    reasoning = request.get("reasoning", {})
    if reasoning.get("effort") is not None:
        if reasoning["effort"] not in _EFFORTS:
            raise BadRequest("reasoning.effort", f"must be one of {', '.join(_EFFORTS)}")
        chat["reasoning_effort"] = reasoning["effort"]
    if reasoning.get("exclude") is True:
        chat["include_reasoning"] = False
    if response_format := _response_format(request.get("text", {}).get("format")):
        chat["response_format"] = response_format
    if request.get("stream"):
        chat["stream_options"] = {"include_usage": True}
    return chat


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
    items = request.get("input")
    items = [{"role": "user", "content": items}] if isinstance(items, str) else items
    if not isinstance(items, list) or not (items or request.get("instructions")):
        raise BadRequest("input", "must be a string, or a list of items")
    messages = [{"role": "system", "content": request["instructions"]}] if request.get("instructions") else []
    for at, item in enumerate(items):
        where = f"input[{at}]"
        kind = _object(item, where).get("type") or "message"
        if kind == "function_call_output":
            output = _content(item.get("output"), f"{where}.output")
            messages.append({"role": "tool", "tool_call_id": _string(item, "call_id", where), "content": output})
        elif kind == "function_call":
            function = {key: _string(item, key, where) for key in ("name", "arguments")}
            call = {"id": _string(item, "call_id", where), "type": "function", "function": function}
            _assistant(messages, ()).setdefault("tool_calls", []).append(call)
        elif kind == "reasoning":
            parts = "content" if item.get("content") else "summary"
            if text := _content(item.get(parts) or "", f"{where}.{parts}"):
                _append(_assistant(messages, ("tool_calls",)), "reasoning_content", text)
        elif kind != "message":
            if not isinstance(kind, str):
                raise BadRequest(f"{where}.type", "must be a string")
            raise NeedsRoute(f"{where}.type")
        elif item.get("role") not in _ROLES:
            raise BadRequest(f"{where}.role", f"must be one of {', '.join(_ROLES)}")
        elif item["role"] == "assistant":
            _append(_assistant(messages, ("tool_calls",)), "content", _content(item.get("content"), f"{where}.content"))
        else:
            role = "user" if item["role"] == "user" else "system"  # not every engine knows "developer"
            messages.append({"role": role, "content": _content(item.get("content"), f"{where}.content")})
    return messages


def _assistant(messages: list[Json], closed_by: tuple[str, ...]) -> Json:
    """The items of one turn make one chat message."""
    if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, closed_by)):
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


def _append(message: Json, key: str, text: str) -> None:
    message[key] = f"{message[key]}\n{text}" if message.get(key) else text


def _content(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise BadRequest(where, "must be a string, or a list of parts")
    texts = []
    for at, part in enumerate(content):
        kind = _string(_object(part, f"{where}[{at}]"), "type", f"{where}[{at}]")
        if not kind.endswith(("text", "refusal")):
            raise NeedsRoute(f"{where}[{at}].type")
        texts.append(_string(part, "refusal" if kind == "refusal" else "text", f"{where}[{at}]"))
    return "".join(texts)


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


def _response_format(format: Any) -> Json | None:
    kind = "text" if format is None else _object(format, "text.format").get("type")
    if kind == "json_schema":
        _string(format, "name", "text.format")
        _object(format.get("schema"), "text.format.schema")
        schema = {key: value for key, value in format.items() if key != "type" and value is not None}
        return {"type": kind, "json_schema": schema}
    if kind not in ("text", "json_object"):
        raise BadRequest("text.format.type", "must be text, json_object or json_schema")
    return None if kind == "text" else {"type": kind}


def _object(value: object, where: str) -> Json:
    if not isinstance(value, dict):
        raise BadRequest(where, "must be an object")
    return value


def _string(holder: Json, key: str, where: str) -> str:
    if not isinstance(value := holder.get(key), str):
        raise BadRequest(f"{where}.{key}", "must be a string")
    return value
