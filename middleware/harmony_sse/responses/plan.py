"""The upstream requests for a turn that is repaired in place on /responses."""

from __future__ import annotations

import re

from ..asked import with_budget, withhold_exclusion
from ..chat.history import clean_name, split_leaked
from ..codec import Json, as_objects, as_text, dumps, load_object, loads
from ..errors import BadRequest, failure_in
from ..harmony.ending import Ending
from ..harmony.events import ToolCall
from ..plan import NO_SUCH_ROUTE, REFUSED, Leg, Plan, Recovery
from ..repairs import Repair
from .reply import ResponsesReply
from .writer import text_of

_NO_ROUTE = re.compile(r"(?i)(file |page |route )?not (found|implemented|allowed)\.?$")


class ResponsesPlan(Plan[ResponsesReply]):
    def __init__(self, body: bytes, reply: ResponsesReply, needs_route_for: str | None = None) -> None:
        """`needs_route_for`: the field that kept the request off the bridge."""
        super().__init__(body, reply)
        self._needs_route_for = needs_route_for
        self._background = False

    def first(self, request: Json) -> Leg:
        self._background = bool(request.get("background"))
        return self._leg(request, self._asked.budget, changed=False)

    def instead(self, leg: Leg, status: int, body: bytes) -> Leg | None:
        if self._needs_route_for and status in NO_SUCH_ROUTE:
            # A 404 may also be the route's own answer about a model or an earlier response.
            failure = failure_in(load_object(body) or {})
            if status != 404 or not failure or _NO_ROUTE.match(failure.message) or "route" in failure.message.lower():
                raise BadRequest(
                    self._needs_route_for, "needs a /responses route of the upstream's own, and it has none"
                )
        if leg.added and status in REFUSED:
            self._untouched = True
            return Leg("responses", self._body, leg.budget)
        return None

    def steps(self) -> list[Recovery]:
        return [] if self.reply.turn.committed or self._background or self._out_of_budget() else ["retry"]

    def recover(self, step: Recovery, ending: Ending) -> Leg | None:
        request, budget = loads(self._body), self._asked.budget
        self.reply.reader.abandon()
        if budget:
            budget -= self._spent()
            request = with_budget(request, budget)
        leg = self._leg(request, budget, changed=bool(budget))
        leg.step = step
        return leg

    def _leg(self, request: Json, budget: int | None, changed: bool) -> Leg:
        leg = Leg("responses", dumps(request) if changed else self._body, budget)
        if self._asked.matched and self._clean_input(request):
            self.reply.repairs.add(Repair.HISTORY)
            leg.added.add("history")
        if self._untouched:
            leg.added.clear()
        elif withhold_exclusion(request) or leg.added:
            leg.body = dumps(request)
        return leg

    def _clean_input(self, request: Json) -> bool:
        tools, settings = self._asked.tools, self._settings
        items, cleaned, changed = as_objects(request.get("input")), [], False
        for at, item in enumerate(items):
            output = None
            if item.get("type") == "function_call":
                changed |= clean_name(item, tools)
            elif item.get("role") == "assistant":
                output = split_leaked(as_text(item.get("content")) or text_of(item), tools, settings)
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
