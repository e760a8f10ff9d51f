"""Renders a conversation as the token ids of a Harmony prompt, as vLLM does.

The Harmony library writes the system message and describes the tools. The other messages are framed here,
so that their text can be encoded in short steps.
"""

from __future__ import annotations

import datetime
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from ..base.codec import dumps
from ..engines import Engine
from ..harmony.markers import CALL, CHANNEL, END, ID_OF, MESSAGE, START
from ..harmony.tokens import NEXT_MESSAGE, Vocabulary
from .conversation import Conversation, Message, Tool
from .options import Options
from .prompt_text import PromptText, Unrenderable
from .upstream_request import SentText

_INSTRUCTING_ROLES = ("system", "developer")
_MAX_TOOLS_BYTES = 256 << 10  # the library describes them in one step, which takes about 70 ms at this size


@dataclass(frozen=True, slots=True)
class Library:
    """The Harmony library, loaded."""

    encoding: Any
    vocabulary: Vocabulary


def as_the_engine_reads(conversation: Conversation, options: Options, engine: Engine) -> Conversation:
    """With what the engine's own chat route would have assumed, or left out."""
    shows_tools = options.tools.offered or engine.shows_forbidden_tools
    return replace(
        conversation,
        messages=tuple(_with_parts_joined(message, engine.between_parts) for message in conversation.messages),
        effort=conversation.effort or engine.default_effort,
        tools=conversation.tools if shows_tools else (),
    )


def _with_parts_joined(message: Message, separator: str) -> Message:
    return replace(message, text=separator.join(message.parts)) if message.parts else message


def render_prompt(conversation: Conversation, library: Library, context: int) -> list[int]:
    """The prompt, up to and including `<|start|>assistant`."""
    history = conversation.messages
    if not history or not all(message.is_plain for message in history):
        raise Unrenderable("messages")
    prompt = PromptText(library.vocabulary, context)
    instructions = ""
    if history[0].role in _INSTRUCTING_ROLES:
        instructions = history[0].text
        history = history[1:]
    system, tools = _system_and_tools(conversation, library.encoding, prompt)
    prompt.add_ids(system)
    if instructions or tools:
        _developer(prompt, instructions, tools)
    _history(prompt, history)
    prompt.add_ids(NEXT_MESSAGE[1:])
    return prompt.ids


def render_turn(sent: SentText, vocabulary: Vocabulary, room: int) -> list[int]:
    """The messages that a failed turn has sent, closed, and the start of the next one."""
    turn = PromptText(vocabulary, room)
    for channel, text in (("analysis", sent.reasoning), ("commentary", sent.preamble)):
        if text:
            turn.add_ids(vocabulary.header(channel))
            turn.add_text(text)
            turn.add_ids(NEXT_MESSAGE)
    return turn.ids


def _system_and_tools(conversation: Conversation, encoding: Any, prompt: PromptText) -> tuple[list[int], list[int]]:
    """The whole system message, and the part of the developer message that describes the tools."""
    import openai_harmony as harmony

    tools = conversation.tools
    _check_tools(tools, prompt)
    try:
        messages = [_system(harmony, conversation.effort)]
        if tools:
            messages.append(_tools(harmony, tools))
        ids = list(encoding.render_conversation(harmony.Conversation.from_messages(messages)))
    except (ValueError, TypeError, RuntimeError) as error:
        raise Unrenderable(type(error).__name__) from None  # the library's own message may quote the prompt
    system_end = ids.index(ID_OF[END]) + 1
    tools_start = ids.index(ID_OF[MESSAGE], system_end) + 1 if tools else system_end
    return ids[:system_end], ids[tools_start:-1]


def _check_tools(tools: Sequence[Tool], prompt: PromptText) -> None:
    fields = [[tool.name, tool.description, tool.parameters] for tool in tools]
    as_json = dumps(fields)  # the library writes default values so
    are_functions = all(tool.kind == "function" and tool.name for tool in tools)
    if not are_functions or len(as_json) > _MAX_TOOLS_BYTES:
        raise Unrenderable("tools")
    for text in (as_json.decode(), *_strings_in(fields)):
        prompt.check(text)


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


def _system(harmony: Any, effort: str) -> Any:
    content = harmony.SystemContent.new().with_conversation_start_date(datetime.date.today().isoformat())
    if effort:
        content = content.with_reasoning_effort(harmony.ReasoningEffort(effort.capitalize()))
    return harmony.Message.from_role_and_content(harmony.Role.SYSTEM, content)


def _tools(harmony: Any, tools: Sequence[Tool]) -> Any:
    described = [harmony.ToolDescription.new(tool.name, tool.description or "", tool.parameters) for tool in tools]
    content = harmony.DeveloperContent.new().with_function_tools(described)
    return harmony.Message.from_role_and_content(harmony.Role.DEVELOPER, content)


def _developer(prompt: PromptText, instructions: str, tools: Sequence[int] = ()) -> None:
    _header(prompt, "developer")
    if instructions:
        gap = "\n\n" if tools else ""
        prompt.add_text(f"# Instructions\n\n{instructions}{gap}")
    prompt.add_ids([*tools, ID_OF[END]])


def _history(prompt: PromptText, history: Sequence[Message]) -> None:
    # The model is trained to see its reasoning across tool calls, and never after an answer.
    last_answer = max((at for at, message in enumerate(history) if _is_answer(message)), default=-1)
    names: dict[str, str] = {}
    for at, message in enumerate(history):
        if message.role == "assistant":
            names |= {call.id: call.name for call in message.calls}
            _assistant(prompt, message, keep_reasoning=at > last_answer)
        elif message.role == "tool":
            name = names.get(message.call_id) or message.name
            _message(prompt, f"functions.{name} to=assistant", "commentary", message.text)
        elif message.role in _INSTRUCTING_ROLES:
            _developer(prompt, message.text)
        elif message.role == "user":
            _message(prompt, "user", "", message.text)
        else:
            raise Unrenderable("role")


def _assistant(prompt: PromptText, message: Message, *, keep_reasoning: bool) -> None:
    if message.text and message.calls:
        _message(prompt, "assistant", "commentary", message.text)
    if message.reasoning and keep_reasoning:
        _message(prompt, "assistant", "analysis", message.reasoning)
    if _is_answer(message):
        _message(prompt, "assistant", "final", message.text)
    for call in message.calls:
        _message(prompt, f"assistant to=functions.{call.name}", "commentary json", call.arguments, CALL)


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


def _is_answer(message: Message) -> bool:
    return message.role == "assistant" and bool(message.text) and not message.calls
