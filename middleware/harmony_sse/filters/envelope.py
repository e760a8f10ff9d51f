"""A call that the model wrote as an answer: `{"name": …, "arguments": {…}}`, bare or alone in a list."""

from __future__ import annotations

from ..base.codec import as_text, raw_members
from ..harmony.call import new_call_id
from ..harmony.events import ToolCall
from ..harmony.markers import PATIENCE
from ..harmony.tools import Tools, is_strict_object

_ARGUMENTS_KEYS = ("arguments", "parameters")
_OTHER_KEYS = ("name", "type", "id")
_OPENINGS = tuple(f'{bracket}{{"{key}"' for bracket in ("", "[") for key in (*_OTHER_KEYS, *_ARGUMENTS_KEYS))


def may_open_an_envelope(text: str) -> bool:
    front = "".join(text[:PATIENCE].split())
    may_follow = len(text) < PATIENCE and any(opening.startswith(front) for opening in _OPENINGS)
    return may_follow or front.startswith(_OPENINGS)


def call_in(text: str, tools: Tools, allowed: frozenset[str]) -> ToolCall | None:
    """An object with any other key, such as a description, is an answer about a tool."""
    text = text.strip()
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1]
    members = raw_members(text)
    keys = [key for key in members if key not in _OTHER_KEYS]
    if "name" not in members or len(keys) != 1 or keys[0] not in _ARGUMENTS_KEYS:
        return None
    name = tools.clean(as_text(members["name"].value))
    written = members[keys[0]]
    arguments = as_text(written.value) or written.text
    return ToolCall(name, arguments, new_call_id()) if name in allowed and is_strict_object(arguments) else None
