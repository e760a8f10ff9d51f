"""How a request to /api/chat is spelled."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from ...base.codec import Json, as_object, as_objects, as_text, load_object, omit
from ...engines import OLLAMA_CHAT, RENDER_ONLY, Engine
from ...harmony.contract import Contract
from ...request.conversation import Conversation, Message, Options, PastCall, RawGeneration, RequestFormat
from ...request.refusals import Change, Changes
from ...request.upstream_request import ShownPrompt
from .. import openai_fields
from ..chat import generate, question
from ..chat.generate import NO_STOPS
from ..chat.history import read_call
from ..chat.request import ChatRequest
from .to_chat import chat_fields

_CHAT = ChatRequest()


class OllamaRequest(RequestFormat):
    route = OLLAMA_CHAT

    def options(self, request: Json) -> Options:
        options = _CHAT.options(chat_fields(request))
        return replace(options, tools=options.tools._replace(needs_objects=True))

    def contract(self, request: Json, on_bad_call: str, *, checks_all: bool = False) -> Contract:
        return _CHAT.contract(
            chat_fields(request) | {"messages": request.get("messages")}, on_bad_call, checks_all=checks_all
        )

    def read(self, request: Json) -> Conversation:
        entries = request.get("messages")
        messages = tuple(map(_read_message, entries)) if isinstance(entries, list) else ()
        return Conversation(request, messages, openai_fields.tools_of(request), as_text(request.get("think")))

    def with_history(self, conversation: Conversation, messages: Sequence[Message], engine: Engine) -> Json:
        pairs = zip(conversation.messages, messages, strict=True)
        return {**conversation.request, "messages": [_write_message(*pair) for pair in pairs]}

    def with_change(self, request: Json, change: Change, allowed: Changes, engine: Engine) -> Json | None:
        match change:
            case Change.STREAM if request.get("stream") is False:
                return {**request, "stream": True}
            case Change.WITHHOLD_STOP:
                return {**request, "options": as_object(request.get("options")) | NO_STOPS}
            case Change.EFFORT if nearest := openai_fields.nearest_effort(request.get("think")):
                return {**request, "think": nearest}
        return None

    def with_budget(self, request: Json, tokens: int) -> Json:
        return {**request, "options": {**as_object(request.get("options")), "num_predict": tokens}}

    def as_question(self, request: Json, engine: Engine, route: str, *, omitting: int = 0) -> Json:
        """A `keep_alive` of 0 would unload the model before the turn. The budget is for a server that generates."""
        return self.with_budget(omit(request, "keep_alive"), 1) | {"stream": False, RENDER_ONLY: True}

    def shown_in(self, answer: bytes) -> ShownPrompt:
        return question.shown_in(answer)

    def is_kept_by_completions(self, request: Json, engine: Engine) -> bool:
        return True

    def as_completion(self, request: Json, engine: Engine, raw: RawGeneration) -> Json:
        return generate.generate_request(request, raw)


def _read_message(entry: Any) -> Message:
    if not isinstance(entry, dict):
        return Message("", is_plain=False, origin=entry)
    return Message(
        as_text(entry.get("role")).lower(),
        as_text(entry.get("content")),
        as_text(entry.get("thinking")),
        tuple(map(read_call, as_objects(entry.get("tool_calls")))),
        as_text(entry.get("tool_call_id")),
        as_text(entry.get("tool_name")),
        is_plain=not entry.get("images"),
        origin=entry,
    )


def _write_message(before: Message, after: Message) -> Any:
    if after is before:
        return before.origin
    fields = {"content": "text", "thinking": "reasoning", "tool_name": "name"}
    changed = {
        key: getattr(after, name) for key, name in fields.items() if getattr(after, name) != getattr(before, name)
    }
    if after.calls != before.calls:
        changed["tool_calls"] = list(map(_write_call, after.calls))
    return {**before.origin, **changed}


def _write_call(call: PastCall) -> Json:
    """Arguments have to be an object here."""
    origin = call.origin or {"id": call.id}
    arguments = load_object(call.arguments.encode(errors="replace") or b"{}")
    function = {"name": call.name, "arguments": {"input": call.arguments} if arguments is None else arguments}
    return {**origin, "function": as_object(origin.get("function")) | function}
