"""Cleans assistant history, since leaked Harmony there fails the next turn. Other roles' text is never touched.

Each function gives one message for each that it takes, and the same object where nothing has changed.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from msgspec.structs import replace

from ..base.codec import dumps, load_object
from ..base.errors import LimitExceeded
from ..harmony.events import Answer, Delta, Reasoning, ToolCall
from ..harmony.read.ending import StopSigns, conclude, final_ending
from ..harmony.read.engine_text import Content
from ..harmony.read.reader import TurnReader
from ..harmony.read.spellings import spelling_of
from ..harmony.tools import Tools, mend_arguments
from ..harmony.turn import Turn
from ..settings import Settings
from .conversation import Conversation, Message, Messages, PastCall

# Leaked text is parsed in Python, marker by marker. Past these, the history goes on as it came.
_MAX_CHARS = 1 << 20
_MAX_MARKERS = 10_000
_SLOW_CHARS = 2048
_PARTS_OF_A_TURN = 2  # some formats have a turn's answer and calls in the entries after its reasoning


class _Leak(NamedTuple):
    """What one field held."""

    reasoning: str
    answer: str
    calls: list[ToolCall]


def is_slow_to_clean(conversation: Conversation) -> bool:
    return sum(map(len, _suspects(conversation.messages))) > _SLOW_CHARS


def clean(conversation: Conversation, tools: Tools, settings: Settings) -> Messages:
    messages = conversation.messages
    suspects = _suspects(messages)
    if _is_too_much(suspects):
        return messages
    cleaned = list(messages)
    for at, message in enumerate(messages[:-1] if conversation.continues_last_message else messages):
        if message.calls or message.name:
            cleaned[at] = _with_clean_calls(message, tools)
        if suspects and message.role == "assistant":
            following = messages[at + 1 : at + 1 + settings.max_calls]
            cleaned[at] = _with_leaks_split(cleaned[at], following, tools, settings)
    return tuple(cleaned)


def wrap_arguments(messages: Messages) -> Messages:
    """Arguments that are no JSON object become one."""
    return tuple(_with_calls(message, tuple(map(_wrapped, message.calls))) for message in messages)


def drop_reasoning_beside_content(messages: Messages) -> Messages:
    def is_refused(message: Message) -> bool:
        return bool(message.reasoning and message.text and message.calls)

    return tuple(replace(message, reasoning="") if is_refused(message) else message for message in messages)


def _may_have_leaked(text: str) -> bool:
    return "<|" in text or (text.startswith(("a", "c", "f")) and spelling_of(text) == "stripped")


def _suspects(messages: Messages) -> list[str]:
    """The texts that cleaning would parse."""
    own = [message for message in messages if message.role == "assistant"]
    return [text for message in own for text in (message.text, message.reasoning) if _may_have_leaked(text)]


def _is_too_much(texts: list[str]) -> bool:
    if sum(map(len, texts)) > _MAX_CHARS:
        return True
    return sum(text.count("<|") + text.count("assistant") for text in texts) > _MAX_MARKERS


def _with_calls(message: Message, calls: tuple[PastCall, ...]) -> Message:
    return message if calls == message.calls else replace(message, calls=calls)


def _with_clean_calls(message: Message, tools: Tools) -> Message:
    name = _clean_name(message.name, tools)
    if name != message.name:
        message = replace(message, name=name)
    return _with_calls(message, tuple(_clean_call(call, tools) for call in message.calls))


def _clean_name(name: str, tools: Tools) -> str:
    if not name or (name in tools.names and not tools.respelled):
        return name
    return tools.clean(name) or name.partition("<|")[0] or name


def _clean_call(call: PastCall, tools: Tools) -> PastCall:
    arguments = call.arguments
    if len(arguments) <= _MAX_CHARS and arguments.rstrip().endswith("|>"):
        arguments = mend_arguments(arguments)
    return replace(call, name=_clean_name(call.name, tools), arguments=arguments)


def _wrapped(call: PastCall) -> PastCall:
    if _is_object(call.arguments):
        return call
    wrapped = {"input": call.arguments} if call.arguments.strip() else {}
    return replace(call, arguments=dumps(wrapped).decode())


def _is_object(arguments: str) -> bool:
    if len(arguments) > _MAX_CHARS:
        return True  # too long to be worth finding out
    try:
        return load_object(arguments.encode(errors="replace")) is not None
    except LimitExceeded:
        return True


def _with_leaks_split(message: Message, following: Messages, tools: Tools, settings: Settings) -> Message:
    expected = Content.PARSED if message.reasoning else Content.MAYBE_RAW
    in_text = _split(Delta(content=message.text), expected, tools, settings)
    in_reasoning = _split(Delta(reasoning=message.reasoning), expected, tools, settings)
    if in_text:
        message = replace(message, text=in_text.answer)
    if in_reasoning:
        message = replace(message, reasoning=in_reasoning.reasoning)
    for leak in (in_text, in_reasoning):
        if leak:
            message = _refilled(message, leak, following)
    return message


def _split(field: Delta, expected: Content, tools: Tools, settings: Settings) -> _Leak | None:
    """None where the field is fine as it is."""
    text = field.content or field.reasoning
    if not _may_have_leaked(text):
        return None
    turn = Turn(tools._replace(offered=True, parallel=True, streams=False), settings, set())
    reader = TurnReader(turn, Content.ANY_SPELLING if spelling_of(text) == "stripped" else expected)
    try:
        reader.read(field)
        final_ending(reader, conclude(reader, StopSigns("stop")))
    except LimitExceeded:
        return None  # the limits are for responses, and no request is refused for its history
    events = turn.take()
    reasoning = "".join(event.text for event in events if isinstance(event, Reasoning))
    answer = "".join(event.text for event in events if isinstance(event, Answer))
    if (reasoning, answer) == (field.reasoning, field.content):
        return None
    return _Leak(reasoning, answer, [event for event in events if isinstance(event, ToolCall)])


def _refilled(message: Message, leak: _Leak, following: Messages) -> Message:
    """Adds what has leaked, unless the turn has it in its own place too."""
    turn = [message, *takewhile(lambda later: later.role == "assistant", following[:_PARTS_OF_A_TURN])]
    if leak.reasoning not in message.reasoning:
        message = replace(message, reasoning="\n".join(filter(None, (message.reasoning, leak.reasoning))))
    if not any(part.text for part in turn):
        message = replace(message, text=leak.answer)
    if not any(part.calls for part in turn):
        message = replace(message, calls=_past_calls(leak.calls, following))
    return message


def _past_calls(calls: Sequence[ToolCall], following: Messages) -> tuple[PastCall, ...]:
    """Each takes the id of its result. A made-up id must not vary, or it would defeat the engine's prompt cache."""
    ids = [result.call_id for result in takewhile(lambda later: later.role == "tool", following)]
    ids += [f"call_{index}" for index in range(len(ids), len(calls))]
    return tuple(PastCall(id, call.name, call.arguments) for id, call in zip(ids, calls, strict=False))
