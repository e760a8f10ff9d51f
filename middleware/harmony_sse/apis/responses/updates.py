"""Items of the input that change the request's own fields from there on."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ...base.codec import Json, as_object, as_objects, as_text

KINDS = ("additional_tools", "configuration_update")
_Key = tuple[str, ...]


def as_updated(request: Json, items: Iterable[Any] | None = None) -> Json:
    """With the tools, the effort and the format that hold at the end of `items`, by default its own input."""
    every = as_objects(request.get("input")) if items is None else map(as_object, items)
    updates = [item for item in every if item.get("type") in KINDS]
    if not updates:
        return request
    changed = dict(request)
    tools = _Tools(as_objects(request.get("tools")))
    for update in updates:
        tools.update(update.get("tools"))
        for key in ("reasoning", "text"):
            given = {name: value for name, value in as_object(update.get(key)).items() if value is not None}
            changed[key] = as_object(changed.get(key)) | given
    return changed | {"tools": tools.active}


class _Tools:
    """The members of a namespace are kept one by one, as each can be added and removed alone."""

    def __init__(self, tools: list[Json]) -> None:
        self._known: dict[_Key, tuple[Json, Json | None]] = {}  # each with its namespace
        self._members: dict[_Key, set[_Key]] = {}  # of each namespace
        self._on: set[_Key] = set()
        for tool in tools:
            self._define(tool)

    @property
    def active(self) -> list[Json]:
        tools: dict[_Key, Json] = {}
        for tool, namespace in (known for key, known in self._known.items() if key in self._on):
            if namespace:
                tools.setdefault(_key(namespace), {**namespace, "tools": []})["tools"].append(tool)
            else:
                tools[_key(tool)] = tool
        return list(tools.values())

    def update(self, change: object) -> None:
        """`change` is a list of more tools, or an object that says what to do."""
        fields = as_object(change)
        if "replace" in fields:
            self._on.clear()
        for reference in as_objects(fields.get("remove")):
            self._on -= self._named_by(reference)
        entries = as_objects(fields.get("replace") or fields.get("add"))
        for tool in (*as_objects(change), *as_objects([entry.get("definition") for entry in entries])):
            self._define(tool)
        for reference in as_objects([entry.get("reference") for entry in entries]):
            self._on |= self._named_by(reference)

    def _named_by(self, reference: Json) -> set[_Key]:
        return self._members.get(_key(reference), {_key(reference)})

    def _define(self, tool: Json) -> None:
        if tool.get("type") != "namespace":
            self._known[_key(tool)] = (tool, None)
            self._on.add(_key(tool))
            return
        for member in as_objects(tool.get("tools")):
            key = _key({**member, "namespace": tool.get("name")})
            self._known[key] = (member, tool)
            self._members.setdefault(_key(tool), set()).add(key)
            self._on.add(key)


def _key(tool: Json) -> _Key:
    """A tool, and a reference to it, have the same."""
    return tuple(as_text(tool.get(key)) for key in ("type", "namespace", "name", "server_label"))
