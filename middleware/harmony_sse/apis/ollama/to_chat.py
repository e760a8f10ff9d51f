"""A request to /api/chat as a chat request."""

from __future__ import annotations

from itertools import islice
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from ...base.codec import Json, as_object, as_requested_count, dumps
from ...base.errors import BadRequest
from ...engines import Engine
from ...repairs import Repair
from ..api import Context, Translation
from ..attachments import for_image
from ..translating import ChatMessages, checked
from .sink import OllamaSink

# The other options, such as `num_ctx`, tune Ollama's own runner.
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "seed", "presence_penalty", "frequency_penalty", "stop")
_MAX_CANDIDATES = 128  # calls that one result is compared with


class Function(Struct):
    name: str
    arguments: Json | None = None


class Call(Struct):
    function: Function
    id: str | None = None


class Entry(Struct):
    role: Literal["system", "user", "assistant", "tool"]
    content: str | None = None
    thinking: str | None = None
    images: list[Any] | None = None
    tool_calls: list[Call] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class Request(Struct):
    model: str
    messages: Annotated[list[Entry], Meta(min_length=1)]
    tools: list[Json] | None = None
    format: Json | Literal["json", ""] | None = None
    options: Json | None = None
    stream: bool | None = None
    think: bool | str | None = None


def translate(fields: Json, context: Context) -> Translation:
    """Raises BadRequest for a malformed request."""
    entries = fields.get("messages")
    if isinstance(entries, list):
        fields = fields | {"messages": list(map(_in_lower_case, entries))}
    request = checked(fields, Request)
    repairs: set[Repair] = set()
    chat = chat_fields(fields) | {"messages": _history(request.messages, context.engine, repairs)}
    return Translation(chat, OllamaSink, frozenset(repairs), needs_object_arguments=True)


def _in_lower_case(entry: Any) -> Any:
    """Ollama takes a role in any case."""
    role = as_object(entry).get("role")
    return entry | {"role": role.lower()} if isinstance(role, str) else entry


def chat_fields(request: Json) -> Json:
    """All but the messages."""
    options = as_object(request.get("options"))
    fields = {
        "model": request.get("model"),
        "tools": request.get("tools") or None,
        "response_format": _response_format(request.get("format")),
        "reasoning_effort": _effort(request.get("think")),
        "max_tokens": as_requested_count(options.get("num_predict")) or None,
        "logprobs": request.get("logprobs") or None,
        "top_logprobs": request.get("top_logprobs") or None,
        **{key: options.get(key) for key in _SAMPLING},
    }
    if request.get("stream") is not False:
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
    return {key: value for key, value in fields.items() if value is not None}


def _response_format(format: object) -> Json | None:
    if isinstance(format, dict) and format:
        return {"type": "json_schema", "json_schema": {"name": "output", "schema": format}}
    return {"type": "json_object"} if format == "json" else None


def _effort(think: object) -> str | None:
    """gpt-oss cannot do without reasoning, and Ollama sends it whatever the request says."""
    if think is False:
        return "low"
    return think if isinstance(think, str) else None


def _history(entries: list[Entry], engine: Engine, repairs: set[Repair]) -> list[Json]:
    messages = ChatMessages(engine)
    unanswered: dict[str, Call] = {}  # by the ids that are made up here, as most clients send none
    for at, entry in enumerate(entries):
        images = for_image(repairs, is_result=entry.role == "tool") if entry.images else ""
        text = "\n".join(filter(None, [entry.content, images]))
        if entry.role == "system":
            messages.add_instructions(text)
        elif entry.role == "user":
            messages.add_user(text)
        elif entry.role == "tool":
            messages.add_result(_take_id(entry, unanswered, f"messages[{at}]"), text)
        else:
            unanswered = {f"call_{at}_{index}": call for index, call in enumerate(entry.tool_calls or ())}
            _add_assistant(messages, entry, text, unanswered)
    return messages.finish()


def _add_assistant(messages: ChatMessages, entry: Entry, text: str, calls: dict[str, Call]) -> None:
    messages.add_reasoning(entry.thinking or "")
    messages.add_content(text)
    for id, call in calls.items():
        messages.add_call(id, call.function.name, dumps(call.function.arguments or {}).decode())
    messages.end_turn()


def _take_id(result: Entry, unanswered: dict[str, Call], where: str) -> str:
    """Of the call that a result answers: the one with its id, else the first with its name, else the first."""
    if not unanswered:
        raise BadRequest(where, "is the result of no call")
    candidates = list(islice(unanswered.items(), _MAX_CANDIDATES))
    by_id = (id for id, call in candidates if call.id and call.id == result.tool_call_id)
    by_name = (id for id, call in candidates if call.function.name == result.tool_name)
    id = next(by_id, None) or next(by_name, None) or candidates[0][0]
    del unanswered[id]
    return id
