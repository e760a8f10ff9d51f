"""Cleans assistant history, since leaked Harmony there fails the next turn. Other roles' text is never touched."""

from __future__ import annotations

from dataclasses import replace

from ..codec import Json, as_object, as_objects, as_text
from ..engines import Engine
from ..harmony.ending import Stop, conclude
from ..harmony.reader import TurnReader
from ..harmony.spellings import spelling_of
from ..harmony.tools import Tools
from ..harmony.turn import Turn
from ..settings import Settings
from .pieces import REASONING_KEYS
from .sink import Output


def split_leaked(text: str, tools: Tools, settings: Settings) -> Output | None:
    """The fields of a past answer that holds Harmony. None where it is fine as it is."""
    stripped = spelling_of(text) == "stripped"
    if not stripped and "<|" not in text:
        return None
    turn = Turn(replace(tools, offered=True, parallel=True), settings, set())
    reader = TurnReader(turn, spellings=stripped)
    reader.read("", text)
    conclude(reader, Stop(done=True))
    output = Output()
    output.add(turn.events, exclude_reasoning=False)
    return None if output.content == text else output


def clean_name(holder: Json, tools: Tools) -> bool:
    """Returns whether the `name` in `holder` changed."""
    name = as_text(holder.get("name"))
    if not name or name in tools.names or (clean := tools.clean(name) or name.partition("<|")[0]) in ("", name):
        return False
    holder["name"] = clean
    return True


def clean_history(request: Json, tools: Tools, settings: Settings, engine: Engine) -> bool:
    """Returns whether anything had leaked."""
    messages, changed = as_objects(request.get("messages")), False
    for at, message in enumerate(messages):
        role = message.get("role")
        if role == "tool":
            changed |= clean_name(message, tools)
        elif role == "assistant":
            for call in as_objects(message.get("tool_calls")):
                changed |= clean_name(as_object(call.get("function")), tools)
            if output := split_leaked(_text_of(message.get("content")), tools, settings):
                _refill(message, output, engine, _result_ids(messages, at + 1))
            elif output is not None:
                message["content"] = ""
            changed |= output is not None
    return changed


def rename_reasoning(request: Json, engine: Engine) -> bool:
    """Move replayed reasoning to the field that the engine reads. Returns whether any moved."""
    unread = [key for key in REASONING_KEYS if engine.history_fields and key not in engine.history_fields]
    changed = False
    for message in as_objects(request.get("messages")) if unread else ():
        if message.get("role") == "assistant" and as_text(message.get(unread[0])):
            text, field = message.pop(unread[0]), engine.history_fields[0]
            message[field], changed = message.get(field) or text, True
    return changed


def _text_of(content: object) -> str:
    parts = as_objects(content)
    if parts and all(part.get("type") == "text" for part in parts):
        return "".join(as_text(part.get("text")) for part in parts)
    return as_text(content)


def _result_ids(messages: list[Json], at: int) -> list[str]:
    ids = []
    while at < len(messages) and messages[at].get("role") == "tool":
        ids.append(as_text(messages[at].get("tool_call_id")))
        at += 1
    return ids


def _refill(message: Json, output: Output, engine: Engine, result_ids: list[str]) -> None:
    message["content"] = output.content
    if output.reasoning:
        usual = engine.history_fields[0] if engine.history_fields else "reasoning_content"
        key = next((key for key in REASONING_KEYS if as_text(message.get(key))), usual)
        known = as_text(message.get(key))
        message[key] = known if output.reasoning in known else "\n".join(filter(None, (known, output.reasoning)))
    if output.calls and not message.get("tool_calls"):
        calls = message["tool_calls"] = output.wire_calls()
        for call in calls:
            index = call.pop("index")
            # A made-up id must not vary, or it would defeat the engine's prompt cache.
            call["id"] = result_ids[index] if index < len(result_ids) else f"call_{index}"
