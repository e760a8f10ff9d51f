"""The tools of a Responses request, as chat's functions."""

from __future__ import annotations

from typing import Any

from ...base.codec import Json, as_object, as_text
from ...base.errors import BadRequest
from ...repairs import Repair
from ..checks import object_at, string_at
from ..wire import NeedsRoute
from .tools import INPUT, shown_name

# Agents offer these to every model, and no engine runs them.
_LEFT_OUT = ("web_search", "web_search_2025_08_26", "tool_search")
_ONE_STRING = {"type": "object", "properties": {INPUT: {"type": "string"}}, "required": [INPUT]}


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
