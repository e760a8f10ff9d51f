"""Items of the input that change the request's own fields from there on."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ...base.codec import Json, as_object, as_objects, as_text

KINDS = ("additional_tools", "configuration_update")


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
    def __init__(self, tools: list[Json]) -> None:
        self._known = {_key(tool): tool for tool in tools}
        self._is_on = dict.fromkeys(self._known, True)  # also for a member of a namespace

    @property
    def active(self) -> list[Json]:
        return [self._with_active_members(tool) for key, tool in self._known.items() if self._is_on.get(key)]

    def update(self, change: object) -> None:
        """`change` is a list of more tools, or an object that says what to do."""
        fields = as_object(change)
        if "replace" in fields:
            self._is_on.clear()
        for reference in as_objects(fields.get("remove")):
            self._is_on[_key(reference)] = False
        entries = as_objects(fields.get("replace") or fields.get("add"))
        for tool in (*as_objects(change), *as_objects([entry.get("definition") for entry in entries])):
            self._define(tool)
        for reference in as_objects([entry.get("reference") for entry in entries]):
            self._is_on[_key(reference)] = True

    def _define(self, tool: Json) -> None:
        self._known[_key(tool)] = tool
        self._is_on[_key(tool)] = True

    def _with_active_members(self, tool: Json) -> Json:
        if tool.get("type") != "namespace":
            return tool
        members = as_objects(tool.get("tools"))
        keys = (_key({**member, "namespace": tool.get("name")}) for member in members)
        return {
            **tool,
            "tools": [member for member, key in zip(members, keys, strict=True) if self._is_on.get(key, True)],
        }


def _key(tool: Json) -> tuple[str, ...]:
    """A tool, and a reference to it, have the same."""
    return tuple(as_text(tool.get(key)) for key in ("type", "namespace", "name", "server_label"))
