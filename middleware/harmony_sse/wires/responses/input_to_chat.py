"""The input items of a Responses request, as chat's messages."""

from __future__ import annotations

from typing import Any

from ...base.codec import Json, as_text
from ...base.errors import BadRequest
from ...engines import Engine
from ...repairs import Repair
from ..chat_messages import NO_IMAGE, ChatMessages
from ..checks import object_at, string_at
from ..wire import NeedsRoute
from .tools import INPUT, as_arguments, shown_name

_ROLES = ("user", "assistant", "system", "developer")
_OF_HOSTED_TOOLS = ("web_search_call", "tool_search_call", "tool_search_output")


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
