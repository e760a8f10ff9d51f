"""How a Responses request is spelled. Each item of its input is one message of the conversation."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from ...base.codec import Json, as_object, as_text
from ...engines import Engine
from ...harmony.contract import Contract
from ...request.conversation import Conversation, Message, Options, PastCall
from ...request.refusals import Change, Changes
from .. import openai_fields
from .items import text_of
from .tools import Shapes
from .updates import as_updated


class ResponsesRequest(openai_fields.OpenAIRequest):
    route = "responses"

    def options(self, request: Json) -> Options:
        request = as_updated(request)
        options = openai_fields.options_of(request)
        kinds = frozenset(tool.kind for tool in openai_fields.tools_of(request))
        shapes = Shapes(request)
        return replace(
            options,
            tools=options.tools._replace(names=options.tools.names | shapes.names, bare_text=shapes.custom_names),
            kinds_of_tools=None if request.get("prompt") else kinds,
            may_be_retried=not request.get("background"),  # that is answered at once, and its turn is never seen here
        )

    def contract(self, request: Json, on_bad_call: str, *, checks_all: bool = False) -> Contract:
        """The items of other tools go out as they come, so to hold text or a call would change their order."""
        request = as_updated(request)
        contract = super().contract(request, on_bad_call, checks_all=checks_all)
        kinds = {tool.kind for tool in openai_fields.tools_of(request)}
        if kinds <= {"function"} and not request.get("prompt"):
            return contract
        return contract._replace(format=None) if contract.recovers_bad_calls else Contract()

    def read(self, request: Json) -> Conversation:
        messages = tuple(map(_read_item, _items(request)))
        return Conversation(request, messages, openai_fields.tools_of(request), openai_fields.effort_of(request))

    def with_history(self, conversation: Conversation, messages: Sequence[Message], engine: Engine) -> Json:
        items: list[Any] = []
        for at, (before, after) in enumerate(zip(conversation.messages, messages, strict=True)):
            items += [before.origin] if after is before else _write_items(before, after, at)
        return {**conversation.request, "input": items}

    def with_change(self, request: Json, change: Change, allowed: Changes, engine: Engine) -> Json | None:
        match change:
            case Change.AVOID_REASONING | Change.AVOID_REASONING_CONTENT:
                return _without_reasoning(request)
        return super().with_change(request, change, allowed, engine)


def _items(request: Json) -> list[Any]:
    items = request.get("input")
    return items if isinstance(items, list) else []


def _without_reasoning(request: Json) -> Json | None:
    """This format has no second place for it."""
    items = _items(request)
    kept = [item for item in items if as_object(item).get("type") != "reasoning"]
    return None if len(kept) == len(items) else {**request, "input": kept}


def _read_item(entry: Any) -> Message:
    item = as_object(entry)
    call_id = as_text(item.get("call_id"))
    match item.get("type"):
        case "function_call":
            call = PastCall(call_id, as_text(item.get("name")), text_of(item), item)
            return Message("assistant", calls=(call,), origin=item)
        case "function_call_output":
            return Message("tool", as_text(item.get("output")), call_id=call_id, origin=item)
        case "reasoning":
            return Message("assistant", reasoning=text_of(item), origin=item)
    return Message(as_text(item.get("role")), as_text(item.get("content")) or text_of(item), origin=entry)


def _write_items(before: Message, after: Message, at: int) -> Iterator[Json]:
    """What has leaked into one item becomes items of its own."""
    if after.reasoning:
        item = before.origin if before.reasoning else {"type": "reasoning", "id": f"rs_{at}", "summary": []}
        yield {**item, "content": [{"type": "reasoning_text", "text": after.reasoning}]}
    if after.text:
        item = before.origin if before.text else {"role": "assistant", "content": after.text}
        parts = [{"type": "output_text", "text": after.text, "annotations": []}]
        yield {**item, "content": after.text if as_text(item.get("content")) else parts}
    for call in after.calls:
        yield _write_call(call)


def _write_call(call: PastCall) -> Json:
    if call.origin is None:
        return {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments}
    item = {**call.origin, "name": call.name}
    if call.arguments != text_of(call.origin):  # otherwise they keep their form, which may be an object
        item["arguments"] = call.arguments
    return item
