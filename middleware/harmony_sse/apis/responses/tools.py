"""Namespaced and custom tools. The model knows only functions with one name, so that is how it sees them."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ...base.codec import Json, as_object, as_objects, as_text, dumps
from ...harmony.events import ToolCall

INPUT = "input"
_read_leniently = json.JSONDecoder(strict=False).decode  # a patch is often written with its own line breaks


class Shape(NamedTuple):
    """How the client knows a tool."""

    name: str
    namespace: str = ""
    is_custom: bool = False

    @property
    def shown_as(self) -> str:
        return shown_name(self.namespace, self.name)


def shown_name(namespace: str, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def as_arguments(text: str) -> str:
    """A custom tool's input, as the model is taught to write it."""
    return dumps({INPUT: text}).decode()


class Shapes:
    """The request's tools that are no plain functions, by each name that the model may use."""

    def __init__(self, request: Json) -> None:
        shapes = list(_shapes_in(request))
        bare = Counter(shape.name for shape in shapes)
        # Engines that show the model real namespaces make it write the other two spellings.
        names = {f"{shape.namespace}.{shape.name}": shape for shape in shapes if shape.namespace}
        names |= {shape.name: shape for shape in shapes if bare[shape.name] == 1}
        names |= {shape.shown_as: shape for shape in shapes}
        self._of = {name: shape for name, shape in names.items() if shape.namespace or shape.is_custom}

    @property
    def names(self) -> frozenset[str]:
        return frozenset(self._of)

    @property
    def custom_names(self) -> frozenset[str]:
        return frozenset(name for name, shape in self._of.items() if shape.is_custom)

    def item_for(self, call: ToolCall) -> Json:
        """The call's item, without an id or a status."""
        shape = self._shape_of(call)
        item = {**(call.extra or {}), "call_id": call.id, "name": shape.name}
        if shape.namespace:
            item["namespace"] = shape.namespace
        if not shape.is_custom:
            return item | {"type": "function_call", "arguments": call.arguments}
        item.pop("arguments", None)
        return item | {"type": "custom_tool_call", INPUT: _input_in(call.arguments)}

    def as_replayed(self, name: str, arguments: str) -> tuple[str, str]:
        """The call as the model will see it in a later request."""
        shape = self._of.get(name) or Shape(name)
        return shape.shown_as, as_arguments(_input_in(arguments)) if shape.is_custom else arguments

    def is_right(self, call: ToolCall) -> bool:
        """Whether the function call that the upstream has made of it is what the client expects."""
        return self._shape_of(call) == Shape(call.name, _namespace_of(call))

    def _shape_of(self, call: ToolCall) -> Shape:
        namespace = _namespace_of(call)
        return self._of.get(shown_name(namespace, call.name)) or Shape(call.name, namespace)


def _shapes_in(request: Json) -> Iterator[Shape]:
    for tool in as_objects(request.get("tools")):
        is_namespace = tool.get("type") == "namespace"
        namespace = as_text(tool.get("name")) if is_namespace else ""
        for entry in as_objects(tool.get("tools")) if is_namespace else [tool]:
            if name := as_text(entry.get("name")):
                yield Shape(name, namespace, entry.get("type") == "custom")


def _namespace_of(call: ToolCall) -> str:
    return as_text(as_object(call.extra).get("namespace"))


def _input_in(arguments: str) -> str:
    """The model may also write the text bare."""
    try:
        value = _read_leniently(arguments)
    except (ValueError, RecursionError):
        return arguments
    if value == {}:
        return ""
    text = as_object(value).get(INPUT)
    return text if isinstance(text, str) else arguments
