"""Renders a chat request as the token ids of a Harmony prompt, as vLLM does."""

from __future__ import annotations

import datetime
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..codec import Json, as_object, as_objects, as_text, dumps
from .markers import CHANNEL, ID_OF, MESSAGE
from .tokens import NEXT_MESSAGE, Vocabulary


@dataclass(frozen=True, slots=True)
class Library:
    """The Harmony library, loaded."""

    encoding: Any
    vocabulary: Vocabulary


class Unrenderable(ValueError):
    """The request holds something that only the engine can put into a prompt."""


def render_prompt(request: Json, encoding: Any) -> list[int]:
    """The prompt, up to and including `<|start|>assistant`."""
    import openai_harmony as harmony

    try:
        conversation = harmony.Conversation.from_messages(list(_messages(harmony, request)))
        config = harmony.RenderConversationConfig(auto_drop_analysis=False)
        return list(encoding.render_conversation_for_completion(conversation, harmony.Role.ASSISTANT, config))
    except (ValueError, TypeError, RuntimeError) as error:
        # The library's own message may quote the prompt.
        raise Unrenderable(type(error).__name__) from None


def render_turn(reasoning: str, preamble: str, vocabulary: Vocabulary) -> list[int]:
    """The messages that a failed turn has sent, closed, and the start of the next one."""
    ids: list[int] = []
    for channel, text in (("analysis", reasoning), ("commentary", preamble)):
        if text:
            ids += [ID_OF[CHANNEL], *vocabulary.encode(channel), ID_OF[MESSAGE]]
            ids += [*vocabulary.encode(text), *NEXT_MESSAGE]
    return ids


def _messages(harmony: Any, request: Json) -> Iterator[Any]:
    history = as_objects(request.get("messages"))
    if not history or len(history) != len(request["messages"]):
        raise Unrenderable("messages")
    yield _system(harmony, request)
    instructions = ""
    if history[0].get("role") in ("system", "developer"):
        instructions, history = _text(history[0].get("content")), history[1:]
    tools = as_objects(request.get("tools"))
    if instructions or tools:
        yield _developer(harmony, instructions, tools)
    # The model is trained to see its reasoning across tool calls, and never after an answer.
    answered = max((at for at, message in enumerate(history) if _is_answer(message)), default=-1)
    names: dict[str, str] = {}
    for at, message in enumerate(history):
        role = message.get("role")
        if role == "assistant":
            yield from _assistant(harmony, message, names, keep_reasoning=at > answered)
        elif role == "tool":
            name = names.get(as_text(message.get("tool_call_id"))) or as_text(message.get("name"))
            author = harmony.Author.new(harmony.Role.TOOL, f"functions.{name}")
            result = harmony.Message.from_author_and_content(author, _text(message.get("content")))
            yield result.with_channel("commentary").with_recipient("assistant")
        elif role in ("system", "developer"):
            yield _developer(harmony, _text(message.get("content")), [])
        elif role == "user":
            yield harmony.Message.from_role_and_content(harmony.Role.USER, _text(message.get("content")))
        else:
            raise Unrenderable("role")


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


def _developer(harmony: Any, instructions: str, tools: list[Json]) -> Any:
    content = harmony.DeveloperContent.new()
    if instructions:
        content = content.with_instructions(instructions)
    if any(tool.get("type") != "function" for tool in tools):
        raise Unrenderable("tools")
    if functions := [as_object(tool.get("function")) for tool in tools]:
        describe = harmony.ToolDescription.new
        content = content.with_function_tools(
            [describe(f.get("name"), f.get("description") or "", f.get("parameters")) for f in functions]
        )
    return harmony.Message.from_role_and_content(harmony.Role.DEVELOPER, content)


def _assistant(harmony: Any, message: Json, names: dict[str, str], keep_reasoning: bool) -> Iterator[Any]:
    def said(channel: str, text: str) -> Any:
        return harmony.Message.from_role_and_content(harmony.Role.ASSISTANT, text).with_channel(channel)

    content, calls = _text(message.get("content")), as_objects(message.get("tool_calls"))
    reasoning = as_text(message.get("reasoning") or message.get("reasoning_content"))
    if message.get("function_call"):
        raise Unrenderable("function_call")
    if content and calls:
        yield said("commentary", content)
    if reasoning and keep_reasoning:
        yield said("analysis", reasoning)
    if content and not calls:
        yield said("final", content)
    for call in calls:
        function = as_object(call.get("function"))
        name = names[as_text(call.get("id"))] = as_text(function.get("name"))
        arguments = function.get("arguments") or ""
        text = arguments if isinstance(arguments, str) else dumps(arguments).decode()
        yield said("commentary", text).with_recipient(f"functions.{name}").with_content_type("json")


def _is_answer(message: Json) -> bool:
    return message.get("role") == "assistant" and bool(message.get("content")) and not message.get("tool_calls")


def _text(content: object) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    parts = as_objects(content)
    if parts != content or any(part.get("type") != "text" for part in parts):
        raise Unrenderable("content")
    return "".join(as_text(part.get("text")) for part in parts)
