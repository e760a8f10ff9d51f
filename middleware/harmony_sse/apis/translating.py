"""What the translators to chat have in common: they build its `messages`, and name the field of each error."""

from __future__ import annotations

import re
from typing import Any, TypeVar

import msgspec

from ..base.codec import Json
from ..base.errors import BadRequest
from ..engines import Engine

T = TypeVar("T")

_PLACE = re.compile(r"(.*?)(?: - at `\$(.*)`)?", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(.*)`")


class ChatMessages:
    """The parts of one assistant turn make one message, which ends with its calls or its final answer."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._messages: list[Json] = []
        self._instructions: list[str] = []  # for an engine that reads only those at the top
        self._in_turn = False
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[Json] = []

    def add_instructions(self, text: str) -> None:
        if self._engine.drops_later_instructions:
            self._instructions.append(text)
        else:
            self._add({"role": "system", "content": text})  # not every engine knows "developer"

    def add_user(self, text: str) -> None:
        self._add({"role": "user", "content": text})

    def add_result(self, call_id: str, text: str) -> None:
        self._add({"role": "tool", "tool_call_id": call_id, "content": text})

    def add_content(self, text: str) -> None:
        self._begin_text()
        if text or self._content:  # no newline before the first text
            self._content.append(text)

    def add_reasoning(self, text: str) -> None:
        if text:
            self._begin_text()
            self._reasoning.append(text)

    def add_call(self, id: str, name: str, arguments: str) -> None:
        self._in_turn = True
        self._calls.append({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})

    def end_turn(self) -> None:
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

    def finish(self) -> list[Json]:
        self.end_turn()
        if not self._instructions:
            return self._messages
        return [{"role": "system", "content": "\n\n".join(self._instructions)}, *self._messages]

    def _add(self, message: Json) -> None:
        self.end_turn()
        self._messages.append(message)

    def _begin_text(self) -> None:
        if self._calls:
            self.end_turn()
        self._in_turn = True


def checked(value: Any, kind: type[T], where: str = "") -> T:
    try:
        return msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        found = _PLACE.fullmatch(str(error))
    problem, place = found.groups("") if found else ("is not valid", "")
    if missing := _MISSING.fullmatch(problem):
        place += f".{missing[1]}"
        problem = "is required"
    raise BadRequest(f"{where}{place}".lstrip("."), problem[:1].lower() + problem[1:200])
