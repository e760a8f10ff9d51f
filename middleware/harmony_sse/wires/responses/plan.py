"""The upstream requests for a turn that is repaired in place on /responses."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ...base.codec import Json, as_objects, as_text, dumps
from ...base.errors import BadRequest
from ...harmony.delta import Delta
from ...harmony.events import ToolCall
from ...request.efforts import use_nearest_effort
from ...request.options import with_budget, withhold_exclusion
from ...request.plan import Leg, Plan, Prepared, Recovery
from ...request.refusals import NO_SUCH_ROUTE, Change, Changes, Complaint, Lesson
from ..chat.history import clean_name, is_slow_to_clean, is_too_much_to_clean, split_leaked
from .reply import ResponsesReply
from .writer import text_of

_NO_ROUTE = re.compile(r"(?i)(file |page |route )?not (found|implemented|allowed)\.?$")


class ResponsesPlan(Plan[ResponsesReply]):
    def __init__(
        self, body: bytes, reply: ResponsesReply, lessons: frozenset[Lesson], needs_route_for: str | None = None
    ) -> None:
        """`needs_route_for`: the field that kept the request off the bridge."""
        super().__init__(body, reply, lessons)
        self._needs_route_for = needs_route_for
        self._background = False

    def is_slow(self, request: Json) -> bool:
        return self._asked.matched and is_slow_to_clean(_texts_of(request))

    def instead(self, leg: Leg, complaint: Complaint) -> Prepared | None:
        if self._needs_route_for and _lacks_the_route(complaint):
            raise BadRequest(self._needs_route_for, "needs a /responses route of the upstream's own, and it has none")
        return super().instead(leg, complaint)

    def steps(self, first: Leg) -> list[Recovery]:
        return [] if self.reply.turn.committed or self._background or self._is_out_of_budget() else ["retry"]

    def recover(self, step: Recovery, first: Leg) -> Prepared | None:
        return self._retry(first)

    def _first(self, request: Json, allowed: Changes) -> Prepared:
        self._background = bool(request.get("background"))
        return self._own_route(request, allowed)

    def _own_route(self, request: Json, allowed: Changes, budget: int | None = None) -> Prepared:
        edits = {Change.HISTORY: self._clean_input, Change.EFFORT: use_nearest_effort}
        made = frozenset(change for change, edit in edits.items() if change in allowed and edit(request))
        excluded = bool(allowed) and withhold_exclusion(request)
        leg = Leg("responses", self._body, budget or self._asked.budget, allowed=allowed, made=made)
        if budget:
            request = with_budget(request, budget)
        return Prepared(leg, dumps(request) if made or excluded or budget else self._body)

    def _clean_input(self, request: Json) -> bool:
        if is_too_much_to_clean(_texts_of(request)):
            return False
        tools, settings = self._asked.tools, self._settings
        items, cleaned, changed = as_objects(request.get("input")), [], False
        for at, item in enumerate(items):
            output = None
            if item.get("type") == "function_call":
                changed |= clean_name(item, tools)
            elif item.get("role") == "assistant":
                output = split_leaked(Delta(content=_text_in(item)), tools, settings)
            elif item.get("type") == "reasoning":
                changed |= self._clean_reasoning(item)
            if output is None:
                cleaned.append(item)
                continue
            changed = True
            if output.reasoning:
                part = {"type": "reasoning_text", "text": output.reasoning}
                cleaned.append({"type": "reasoning", "id": f"rs_{at}", "summary": [], "content": [part]})
            if output.content:
                parts = [{"type": "output_text", "text": output.content, "annotations": []}]
                cleaned.append({**item, "content": output.content if as_text(item.get("content")) else parts})
            already_items = any(following.get("type") == "function_call" for following in items[at + 1 : at + 2])
            cleaned += (
                {
                    "type": "function_call",
                    "call_id": f"call_{at}_{call.index}",
                    "name": call.name,
                    "arguments": call.arguments,
                }
                for call in output.calls
                if isinstance(call, ToolCall) and not already_items
            )
        if changed and len(items) == len(request["input"]):
            request["input"] = cleaned
        return changed

    def _clean_reasoning(self, item: Json) -> bool:
        output = split_leaked(Delta(reasoning=text_of(item)), self._asked.tools, self._settings)
        if output is not None:
            item["content"] = [{"type": "reasoning_text", "text": output.reasoning}]
        return output is not None


def _text_in(item: Json) -> str:
    return as_text(item.get("content")) or text_of(item)


def _texts_of(request: Json) -> Iterator[str]:
    for item in as_objects(request.get("input")):
        if item.get("role") == "assistant" or item.get("type") == "reasoning":
            yield _text_in(item)


def _lacks_the_route(complaint: Complaint) -> bool:
    """A 404 may also be the route's own answer about a model or an earlier response."""
    if complaint.status != 404 or not complaint.failure:
        return complaint.status in NO_SUCH_ROUTE
    message = complaint.failure.message
    return bool(_NO_ROUTE.match(message)) or "route" in message.lower()
