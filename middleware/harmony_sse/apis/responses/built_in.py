"""Calls to built-in tools that the request never offered.

vLLM makes such an item of any recipient that is no function, although nothing runs it. It is a call that is none.
"""

from __future__ import annotations

from ...base.codec import Json, as_object, as_objects, as_text, dumps
from ...repairs import Repair
from ...stream.protocols import Setup
from .items import ADDED, DONE

# An item's type, and how the types of the tools begin that can give it.
_TOOLS_OF = {
    "web_search_call": ("web_search", "browser", "mcp"),
    "code_interpreter_call": ("code_interpreter", "mcp"),
    "mcp_call": ("code_interpreter", "container", "mcp"),
}
_RESULTS = ("output", "outputs", "results")


class Unoffered:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._kinds = setup.options.kinds_of_tools
        self._is_in_one = False

    def note_response(self, response: Json) -> None:
        """A gateway may have added tools."""
        if self._kinds is not None:
            self._kinds |= {as_text(tool.get("type")) for tool in as_objects(response.get("tools"))}

    def respelled(self, kind: str, event: Json) -> Json | None:
        """The event that stands for it. None for one that is left out: such an item has only its `done` event."""
        if kind == ADDED:
            self._is_in_one = self._is_unoffered(as_object(event.get("item")))
        if kind == DONE and self._is_unoffered(item := as_object(event.get("item"))):
            self._is_in_one = False
            return event if any(map(item.get, _RESULTS)) else {**event, "item": self._in_place_of(item)}
        is_its_own = kind == ADDED or kind.removeprefix("response.").startswith(tuple(_TOOLS_OF))
        return None if self._is_in_one and is_its_own else event

    def _is_unoffered(self, item: Json) -> bool:
        fronts = _TOOLS_OF.get(as_text(item.get("type")))
        if fronts is None or self._kinds is None:
            return False
        return not any(kind.startswith(fronts) for kind in self._kinds)

    def _in_place_of(self, item: Json) -> Json:
        name = as_text(item.get("name"))
        action = dumps(item["action"]).decode() if item.get("action") else ""
        text = as_text(item.get("arguments")) or as_text(item.get("code")) or action
        if self._setup.options.tools.declares(name):  # the model has only left out `functions.`
            self._setup.repairs.add(Repair.TOOL_CALL_SHAPE)
            return {"type": "function_call", "name": name, "arguments": text}
        self._setup.repairs.add(Repair.NOT_A_CALL)
        return {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": text}]}
