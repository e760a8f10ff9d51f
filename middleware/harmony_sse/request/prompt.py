"""Renders a chat request as the token ids of a Harmony prompt, as vLLM does.

The Harmony library writes the system message and describes the tools. The other messages are framed here,
so that their text can be encoded in short steps.
"""

from __future__ import annotations

import datetime
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..base.codec import Json, as_object, as_objects, as_text, dumps
from ..harmony.markers import CALL, CHANNEL, END, ID_OF, MESSAGE, START
from ..harmony.tokens import NEXT_MESSAGE, Vocabulary
from .prompt_text import PromptText, Unrenderable

_MAX_TOOLS_BYTES = 256 << 10  # the library describes them in one step, which takes about 70 ms at this size


@dataclass(frozen=True, slots=True)
class Library:
    """The Harmony library, loaded."""

    encoding: Any
    vocabulary: Vocabulary


def render_prompt(request: Json, library: Library, context: int) -> list[int]:
    """The prompt, up to and including `<|start|>assistant`."""
    history = as_objects(request.get("messages"))
    if not history or len(history) != len(request["messages"]):
        raise Unrenderable("messages")
    prompt = PromptText(library.vocabulary, context)
    instructions = ""
    if history[0].get("role") in ("system", "developer"):
        instructions = _text(history[0].get("content"))
        history = history[1:]
    system, tools = _system_and_tools(request, library.encoding, prompt)
    prompt.add_ids(system)
    if instructions or tools:
        _developer(prompt, instructions, tools)
    _history(prompt, history)
    prompt.add_ids(NEXT_MESSAGE[1:])
    return prompt.ids


def render_turn(reasoning: str, preamble: str, vocabulary: Vocabulary, room: int) -> list[int]:
    """The messages that a failed turn has sent, closed, and the start of the next one."""
    turn = PromptText(vocabulary, room)
    for channel, text in (("analysis", reasoning), ("commentary", preamble)):
        if text:
            turn.add_ids(vocabulary.header(channel))
            turn.add_text(text)
            turn.add_ids(NEXT_MESSAGE)
    return turn.ids


def _system_and_tools(request: Json, encoding: Any, prompt: PromptText) -> tuple[list[int], list[int]]:
    """The whole system message, and the part of the developer message that describes the tools."""
    import openai_harmony as harmony

    tools = as_objects(request.get("tools"))
    as_json = dumps(tools).decode()  # the library writes default values so
    if any(tool.get("type") != "function" for tool in tools) or len(as_json.encode()) > _MAX_TOOLS_BYTES:
        raise Unrenderable("tools")
    for text in (as_json, *_strings_in(tools)):
        prompt.check(text)
    try:
        messages = [_system(harmony, request), *([_tools(harmony, tools)] if tools else [])]
        ids = list(encoding.render_conversation(harmony.Conversation.from_messages(messages)))
    except (ValueError, TypeError, RuntimeError) as error:
        raise Unrenderable(type(error).__name__) from None  # the library's own message may quote the prompt
    system_end = ids.index(ID_OF[END]) + 1
    tools_start = ids.index(ID_OF[MESSAGE], system_end) + 1 if tools else system_end
    return ids[:system_end], ids[tools_start:-1]


def _strings_in(value: object) -> Iterator[str]:
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            yield item
        elif isinstance(item, dict):
            pending += [*item, *item.values()]
        elif isinstance(item, list):
            pending += item


def _system(harmony: Any, request: Json) -> Any:
    content = harmony.SystemContent.new().with_conversation_start_date(datetime.date.today().isoformat())
    effort = (
        request.get("reasoning_effort")
        or as_object(request.get("reasoning")).get("effort")
        or as_object(request.get("chat_template_kwargs")).get("reasoning_effort")
    )
    if effort:
        content = content.with_reasoning_effort(harmony.ReasoningEffort(as_text(effort).capitalize()))
    return harmony.Message.from_role_and_content(harmony.Role.SYSTEM, content)


def _tools(harmony: Any, tools: list[Json]) -> Any:
    functions = [as_object(tool.get("function")) for tool in tools]
    describe = harmony.ToolDescription.new
    described = [describe(f.get("name"), f.get("description") or "", f.get("parameters")) for f in functions]
    content = harmony.DeveloperContent.new().with_function_tools(described)
    return harmony.Message.from_role_and_content(harmony.Role.DEVELOPER, content)


def _developer(prompt: PromptText, instructions: str, tools: Sequence[int] = ()) -> None:
    _header(prompt, "developer")
    if instructions:
        gap = "\n\n" if tools else ""
        prompt.add_text(f"# Instructions\n\n{instructions}{gap}")
    prompt.add_ids([*tools, ID_OF[END]])


def _history(prompt: PromptText, history: list[Json]) -> None:
    # The model is trained to see its reasoning across tool calls, and never after an answer.
    answered = max((at for at, message in enumerate(history) if _is_answer(message)), default=-1)
    names: dict[str, str] = {}
    for at, message in enumerate(history):
        role = message.get("role")
        if role == "assistant":
            _assistant(prompt, message, names, keep_reasoning=at > answered)
        elif role == "tool":
            name = names.get(as_text(message.get("tool_call_id"))) or as_text(message.get("name"))
            _message(prompt, f"functions.{name} to=assistant", "commentary", _text(message.get("content")))
        elif role in ("system", "developer"):
            _developer(prompt, _text(message.get("content")))
        elif role == "user":
            _message(prompt, "user", "", _text(message.get("content")))
        else:
            raise Unrenderable("role")


def _assistant(prompt: PromptText, message: Json, names: dict[str, str], keep_reasoning: bool) -> None:
    content = _text(message.get("content"))
    calls = as_objects(message.get("tool_calls"))
    reasoning = as_text(message.get("reasoning") or message.get("reasoning_content"))
    if message.get("function_call"):
        raise Unrenderable("function_call")
    if content and calls:
        _message(prompt, "assistant", "commentary", content)
    if reasoning and keep_reasoning:
        _message(prompt, "assistant", "analysis", reasoning)
    if content and not calls:
        _message(prompt, "assistant", "final", content)
    for call in calls:
        function = as_object(call.get("function"))
        name = names[as_text(call.get("id"))] = as_text(function.get("name"))
        arguments = function.get("arguments") or ""
        text = arguments if isinstance(arguments, str) else dumps(arguments).decode()
        _message(prompt, f"assistant to=functions.{name}", "commentary json", text, CALL)


def _message(prompt: PromptText, role: str, channel: str, text: str, terminator: str = END) -> None:
    _header(prompt, role, channel)
    prompt.add_text(text)
    prompt.add_ids([ID_OF[terminator]])


def _header(prompt: PromptText, role: str, channel: str = "") -> None:
    prompt.add_ids([ID_OF[START]])
    prompt.add_text(role)
    if channel:
        prompt.add_ids([ID_OF[CHANNEL]])
        prompt.add_text(channel)
    prompt.add_ids([ID_OF[MESSAGE]])


def _is_answer(message: Json) -> bool:
    return message.get("role") == "assistant" and bool(message.get("content")) and not message.get("tool_calls")


def _text(content: object) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    parts = as_objects(content)
    if parts != content or any(part.get("type") != "text" for part in parts):
        raise Unrenderable("content")
    return "".join(as_text(part.get("text")) for part in parts)
