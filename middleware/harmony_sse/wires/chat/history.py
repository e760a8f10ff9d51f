"""Cleans assistant history, since leaked Harmony there fails the next turn. Other roles' text is never touched.

Each function that takes a request changes it in place, and returns whether it did.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from ...base.codec import Json, as_object, as_objects, as_text, dumps, load_object
from ...base.errors import LimitExceeded
from ...engines import Engine
from ...harmony.delta import Delta
from ...harmony.ending import Stop, conclude, give_up
from ...harmony.fields import Content
from ...harmony.reader import TurnReader
from ...harmony.spellings import spelling_of
from ...harmony.tools import Tools, mend_arguments
from ...harmony.turn import Turn
from ...settings import Settings
from .completions import reshapes_prompt
from .pieces import REASONING_KEYS
from .sink import Output

# Leaked text is parsed in Python, marker by marker. Past these, the history goes on as it came.
_MAX_CHARS = 1 << 20
_MAX_MARKERS = 10_000
_SLOW_CHARS = 2048


def may_have_leaked(text: str) -> bool:
    return "<|" in text or spelling_of(text) == "stripped"


def is_slow_to_clean(texts: Iterable[str]) -> bool:
    return sum(len(text) for text in texts if may_have_leaked(text)) > _SLOW_CHARS


def is_too_much_to_clean(texts: Iterable[str]) -> bool:
    suspects = [text for text in texts if may_have_leaked(text)]
    if sum(map(len, suspects)) > _MAX_CHARS:
        return True
    return sum(text.count("<|") + text.count("assistant") for text in suspects) > _MAX_MARKERS


def texts_of(request: Json) -> Iterator[str]:
    """All that cleaning would parse."""
    for message in _assistant_messages(request):
        yield _text_of(message.get("content"))
        for key in REASONING_KEYS:
            yield as_text(message.get(key))


def split_leaked(delta: Delta, tools: Tools, settings: Settings, *, has_reasoning: bool = False) -> Output | None:
    """The fields of a past answer, or of past reasoning, that holds Harmony. None where it is fine as it is."""
    text = delta.content or delta.reasoning
    if not may_have_leaked(text):
        return None
    if spelling_of(text) == "stripped":
        content = Content.ANY_SPELLING
    else:
        content = Content.PARSED if has_reasoning else Content.MAYBE_RAW
    turn = Turn(replace(tools, offered=True, parallel=True), replace(settings, tool_calls="whole"), set())
    reader = TurnReader(turn, content)
    try:
        reader.read(delta)
        give_up(reader, conclude(reader, Stop("stop")))
    except LimitExceeded:
        return None  # the limits are for responses, and no request is refused for its history
    output = Output()
    output.add(turn.take(), exclude_reasoning=False)
    return None if (output.reasoning, output.content) == (delta.reasoning, delta.content) else output


def clean_name(holder: Json, tools: Tools) -> bool:
    name = as_text(holder.get("name"))
    clean = tools.clean(name) or name.partition("<|")[0]
    if clean in ("", name):
        return False
    holder["name"] = clean
    return True


def clean(request: Json, tools: Tools, settings: Settings, engine: Engine) -> bool:
    if is_too_much_to_clean(texts_of(request)):
        return False
    messages = as_objects(request.get("messages"))
    if reshapes_prompt(request):
        messages = messages[:-1]  # the model is to continue it as it is written
    changed = False
    for at, message in enumerate(messages):
        if message.get("role") == "tool":
            changed |= clean_name(message, tools)
        elif message.get("role") == "assistant":
            changed |= _clean_calls(message, tools)
            for output in _leaks(message, tools, settings):
                _refill(message, output, engine, _result_ids(messages, at + 1))
                changed = True
    return changed


def rename_reasoning(request: Json, engine: Engine) -> bool:
    """Move replayed reasoning to the field that the engine reads."""
    unread = [key for key in REASONING_KEYS if key not in engine.history_fields]
    if len(unread) != 1:
        return False
    has_text = any(as_text(message.get(unread[0])) for message in _assistant_messages(request))
    return has_text and move_reasoning(request, unread[0], engine.history_fields[0])


def move_reasoning(request: Json, old: str, new: str | None) -> bool:
    """With no `new` field it is dropped. A value that is no text stays, as the client's own mistake."""
    changed = False
    for message in _assistant_messages(request):
        if isinstance(message.get(old, False), str | None):
            text = message.pop(old)
            if text and new:
                message[new] = message.get(new) or text
            changed = True
    return changed


def drop_reasoning_beside_content(request: Json) -> bool:
    changed = False
    for message in _assistant_messages(request):
        if message.get("tool_calls") and message.get("content"):
            for key in REASONING_KEYS:
                changed |= bool(message.pop(key, None))
    return changed


def wrap_arguments(request: Json) -> bool:
    """Arguments that are no JSON object become one."""
    changed = False
    for message in _assistant_messages(request):
        for function in _functions_of(message):
            arguments = function.get("arguments")
            if isinstance(arguments, str) and not _is_object(arguments):
                function["arguments"] = dumps({"input": arguments} if arguments.strip() else {}).decode()
                changed = True
    return changed


def _is_object(arguments: str) -> bool:
    if len(arguments) > _MAX_CHARS:
        return True  # too long to be worth finding out
    try:
        return load_object(arguments.encode(errors="replace")) is not None
    except LimitExceeded:
        return True


def _assistant_messages(request: Json) -> list[Json]:
    return [message for message in as_objects(request.get("messages")) if message.get("role") == "assistant"]


def _functions_of(message: Json) -> list[Json]:
    return [as_object(call.get("function")) for call in as_objects(message.get("tool_calls"))]


def _clean_calls(message: Json, tools: Tools) -> bool:
    changed = False
    for function in _functions_of(message):
        changed |= clean_name(function, tools)
        arguments = as_text(function.get("arguments"))
        ends_in_marker = len(arguments) <= _MAX_CHARS and arguments.rstrip().endswith("|>")
        if ends_in_marker and (mended := mend_arguments(arguments)) != arguments:
            function["arguments"] = mended
            changed = True
    return changed


def _leaks(message: Json, tools: Tools, settings: Settings) -> list[Output]:
    """What the message's fields held, for each that has leaked. Those fields are left with their own text."""
    outputs = []
    has_reasoning = any(map(message.get, REASONING_KEYS))
    content = Delta(content=_text_of(message.get("content")))
    if (output := split_leaked(content, tools, settings, has_reasoning=has_reasoning)) is not None:
        message["content"] = output.content
        outputs.append(output)
    for key in REASONING_KEYS:
        if (output := split_leaked(Delta(reasoning=as_text(message.get(key))), tools, settings)) is not None:
            message[key] = output.reasoning
            outputs.append(output)
    return outputs


def _text_of(content: object) -> str:
    if isinstance(content, str):
        return content
    parts = as_objects(content)
    is_all_text = all(part.get("type") == "text" for part in parts)
    return "".join(as_text(part.get("text")) for part in parts) if is_all_text else ""


def _result_ids(messages: list[Json], at: int) -> list[str]:
    ids = []
    while at < len(messages) and messages[at].get("role") == "tool":
        ids.append(as_text(messages[at].get("tool_call_id")))
        at += 1
    return ids


def _refill(message: Json, output: Output, engine: Engine, result_ids: list[str]) -> None:
    if output.content and not message.get("content"):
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
