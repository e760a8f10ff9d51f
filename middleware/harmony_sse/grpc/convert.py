"""Protobuf messages to the JSON of the HTTP routes, and back.

The message classes come from `service.binpb`, which `make stubs` compiles, and live in a pool of their own. Generated
modules would go into protobuf's global pool, where they clash with Matrix's, and would tie us to one protobuf version.
"""

from __future__ import annotations

import math
from importlib.resources import files
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory

from ..base.codec import Json, as_object, as_objects, as_text, load_object
from ..base.errors import BadRequest

PACKAGE = "matrix.app_server.llm"
SERVICE = f"{PACKAGE}.OpenaiService"
_FLOATS = ("temperature", "top_p", "presence_penalty", "frequency_penalty")
_ROLES = ("system", "developer", "user", "assistant", "tool", "function")


def _load_pool() -> descriptor_pool.DescriptorPool:
    compiled = files(__package__).joinpath("service.binpb").read_bytes()
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString(compiled).file:
        pool.Add(file)
    return pool


_pool = _load_pool()


def _message(name: str) -> Any:
    return message_factory.GetMessageClass(_pool.FindMessageTypeByName(f"{PACKAGE}.{name}"))


ChatRequest = _message("ChatRequest")
ChatReply = _message("ChatReply")
TextRequest = _message("TextRequest")
TextReply = _message("TextReply")


def chat_request(message: Any) -> Json:
    request = _request(message)
    if not message.messages:
        raise BadRequest("messages", "must not be empty")
    for at, turn in enumerate(request["messages"]):
        _complete_message(turn, at)
    tools = request.get("tools", [])
    for at, tool in enumerate(tools):
        _complete_tool(tool, at)
    if choice := request.get("tool_choice"):
        request["tool_choice"] = _tool_choice(choice, tools)
    return request


def text_request(message: Any) -> Json:
    request = _request(message)
    if not message.prompt:
        raise BadRequest("prompt", "must not be empty")
    if message.logprobs:
        request["logprobs"] = 1
    return request


def chat_reply(reply: Json) -> Any:
    choices = []
    for choice in as_objects(reply.get("choices")):
        message = dict(as_object(choice.get("message")))
        message["reasoning_content"] = message.get("reasoning_content") or message.get("reasoning")
        if isinstance(message.get("function_call"), dict):
            message["function_call"] = [message["function_call"]]
        choices.append({**choice, "message": message})
    return _filled(ChatReply(), {**reply, "choices": choices})


def text_reply(reply: Json) -> Any:
    choices = []
    for choice in as_objects(reply.get("choices")):
        positions = [{"token_map": position} for position in choice.get("prompt_logprobs") or ()]
        choices.append({**choice, "prompt_logprobs": positions})
    return _filled(TextReply(), {**reply, "choices": choices})


def _request(message: Any) -> Json:
    for name in _FLOATS:
        if not math.isfinite(getattr(message, name)):
            raise BadRequest(name, "must be a finite number")
    for name in ("n", "max_tokens"):
        if getattr(message, name) < 0:
            raise BadRequest(name, "must not be negative")
    try:
        request = json_format.MessageToDict(message, preserving_proto_field_name=True)
    except (ValueError, json_format.Error):
        raise BadRequest("tools", "parameters must hold finite numbers") from None
    if message.logit_bias:
        request["logit_bias"] = dict(message.logit_bias)  # the JSON mapping spells int64 as text
    return request


def _complete_message(turn: Json, at: int) -> None:
    if turn.get("role") not in _ROLES:
        raise BadRequest(f"messages[{at}].role", f"must be one of {', '.join(_ROLES)}")
    turn.setdefault("content", "")
    # A list of function calls has no JSON form but `tool_calls`.
    legacy = [{"function": function} for function in turn.pop("function_call", ())]
    if legacy and "tool_calls" not in turn:
        turn["tool_calls"] = legacy
    for position, call in enumerate(turn.get("tool_calls", ())):
        call.setdefault("id", f"call_{at}_{position}")
        call.setdefault("type", "function")
        function = _function_of(call, f"messages[{at}].tool_calls[{position}]")
        function.setdefault("arguments", "{}")


def _complete_tool(tool: Json, at: int) -> None:
    tool.setdefault("type", "function")
    function = _function_of(tool, f"tools[{at}]")
    function["parameters"] = _schema(function.get("parameters") or {"type": "object", "properties": {}})


def _tool_choice(choice: str, tools: list[Json]) -> str | Json:
    if choice in ("auto", "none", "required"):
        return choice
    if any(tool["function"]["name"] == choice for tool in tools):
        return {"type": "function", "function": {"name": choice}}
    if parsed := load_object(choice.encode()):
        return parsed
    raise BadRequest("tool_choice", "must be auto, none, required, a tool's name, or a JSON object")


def _function_of(holder: Json, where: str) -> Json:
    function = as_object(holder.get("function"))
    if not function.get("name"):
        raise BadRequest(f"{where}.function.name", "must not be empty")
    return function


def _schema(value: Any) -> Any:
    """A Struct has only floats, and no order. A fixed order keeps the engine's prompt cache of use."""
    if isinstance(value, dict):
        return {key: _schema(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return [_schema(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _filled(message: Any, values: object) -> Any:
    """json_format would refuse what engines send: nulls in lists, -Infinity, a number for a string."""
    for field in message.DESCRIPTOR.fields:
        value = as_object(values).get(field.name)
        if value is not None:
            _set_field(message, field, value)
    return message


def _set_field(message: Any, field: Any, value: Any) -> None:
    target = getattr(message, field.name)
    is_map = field.message_type and field.message_type.GetOptions().map_entry
    if is_map:
        for key, item in as_object(value).items():
            _filled(target[int(key)], item)
    elif hasattr(target, "add"):  # repeated messages
        for item in value:
            _filled(target.add(), item)
    elif field.message_type:
        _filled(target, value)
    elif hasattr(target, "extend"):  # repeated scalars
        target.extend(_scalar(field, item) for item in value)
    else:
        setattr(message, field.name, _scalar(field, value))


def _scalar(field: Any, value: Any) -> object:
    if field.type == field.TYPE_STRING:
        text = as_text(value) or str(value)
        return text.encode(errors="replace").decode()
    if field.type == field.TYPE_FLOAT:
        return _float(value)
    return int(value or 0)


def _float(value: Any) -> float:
    if value is None:
        return math.nan
    if isinstance(value, int | float):
        return float(value)
    return float(bytes(value))  # the codec keeps NaN and the infinities as raw JSON
