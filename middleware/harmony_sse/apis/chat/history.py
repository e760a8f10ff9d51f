"""A chat request's `messages`, read into a conversation's and written again."""

from __future__ import annotations

from typing import Any

from msgspec.structs import replace

from ...base.codec import Json, as_object, as_objects, as_text, dumps, omit
from ...engines import Engine
from ...request.conversation import Message, PastCall

REASONING_KEYS = ("reasoning", "reasoning_content")


def read_messages(request: Json) -> tuple[Message, ...]:
    return tuple(map(_read_message, _entries(request)))


def _read_message(entry: Any) -> Message:
    if not isinstance(entry, dict):
        return Message("", is_plain=False, origin=entry)
    role = as_text(entry.get("role"))
    content = entry.get("content")
    parts = (content,) if isinstance(content, str) else _text_parts(content)
    is_plain = parts is not None and not entry.get("function_call")
    parts = parts or ()
    message = Message(role, "".join(parts), is_plain=is_plain, origin=entry, parts=parts if len(parts) > 1 else ())
    if role == "assistant":
        calls = tuple(map(read_call, as_objects(entry.get("tool_calls"))))
        return replace(message, reasoning=_reasoning_of(entry), calls=calls)
    if role == "tool":
        return replace(message, call_id=as_text(entry.get("tool_call_id")), name=as_text(entry.get("name")))
    return message


def write_message(before: Message, after: Message, engine: Engine) -> Any:
    if after is before:
        return before.origin
    entry = dict(before.origin)
    if after.name != before.name:
        entry["name"] = after.name
    if after.text != before.text:
        entry["content"] = after.text
    if after.reasoning != before.reasoning:
        _write_reasoning(entry, before.reasoning, after.reasoning, engine)
    if after.calls != before.calls:
        entry["tool_calls"] = list(map(_write_call, after.calls))
    return entry


def with_reasoning_where_it_is_read(request: Json, engine: Engine) -> Json | None:
    unread = [key for key in REASONING_KEYS if key not in engine.history_fields]
    if len(unread) != 1:
        return None
    if not any(_is_assistant(entry) and as_text(entry.get(unread[0])) for entry in _entries(request)):
        return None
    return with_reasoning_moved(request, unread[0], engine.history_fields[0])


def with_reasoning_moved(request: Json, old: str, new: str | None) -> Json | None:
    """With no `new` field it is dropped. A value that is no text stays, as the client's own mistake."""

    def moved(entry: Any) -> Any:
        if not _is_assistant(entry) or not isinstance(entry.get(old, False), str | None):
            return entry
        changed = omit(entry, old)
        if new and entry[old]:
            changed[new] = entry.get(new) or entry[old]
        return changed

    entries = _entries(request)
    messages = list(map(moved, entries))
    return None if messages == entries else {**request, "messages": messages}


def with_content_as_text(request: Json) -> Json | None:
    """For an upstream that takes no null and no list there."""

    def as_plain(entry: Any) -> Any:
        parts = _text_parts(entry.get("content")) if isinstance(entry, dict) else None
        return entry if parts is None else {**entry, "content": "\n".join(parts)}

    entries = _entries(request)
    messages = list(map(as_plain, entries))
    return None if messages == entries else {**request, "messages": messages}


def _entries(request: Json) -> list[Any]:
    entries = request.get("messages")
    return entries if isinstance(entries, list) else []


def _is_assistant(entry: Any) -> bool:
    return isinstance(entry, dict) and entry.get("role") == "assistant"


def _text_parts(content: object) -> tuple[str, ...] | None:
    """None where there is more than text."""
    if content is None:
        return ()
    parts = as_objects(content)
    if parts != content or any(part.get("type") != "text" for part in parts):
        return None
    return tuple(as_text(part.get("text")) for part in parts)


def _reasoning_of(entry: Json) -> str:
    """Where the two fields differ, the one that may have leaked is the one to look at."""
    new = as_text(entry.get("reasoning"))
    old = as_text(entry.get("reasoning_content"))
    return old if not new or ("<|" in old and "<|" not in new) else new


def _write_reasoning(entry: Json, before: str, after: str, engine: Engine) -> None:
    keys = [key for key in REASONING_KEYS if before and entry.get(key) == before]
    usual = engine.history_fields[0] if engine.history_fields else "reasoning_content"
    for key in keys or [usual]:
        if after:
            entry[key] = after
        else:
            del entry[key]


def read_call(entry: Json) -> PastCall:
    function = as_object(entry.get("function"))
    arguments = function.get("arguments") or ""
    text = arguments if isinstance(arguments, str) else dumps(arguments).decode()
    return PastCall(as_text(entry.get("id")), as_text(function.get("name")), text, entry)


def _write_call(call: PastCall) -> Json:
    if call.origin is None:
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
    before = read_call(call.origin)
    if call == before or "function" not in call.origin:
        return call.origin
    function = dict(as_object(call.origin["function"]))
    if call.name != before.name:
        function["name"] = call.name
    if call.arguments != before.arguments:
        function["arguments"] = call.arguments
    return {**call.origin, "function": function}
