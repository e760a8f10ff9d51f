"""The upstream requests for a chat turn: tapped, served from /v1/completions, resumed or retried."""

from __future__ import annotations

from array import array
from collections.abc import Sequence

from ..asked import with_budget, withhold_exclusion
from ..codec import Json, dumps, loads
from ..engines import Served
from ..harmony.ending import Ending
from ..harmony.events import Answer, Reasoning
from ..harmony.prompt import Library, Unrenderable, render_prompt, render_turn
from ..plan import NO_SUCH_ROUTE, REFUSED, Leg, Plan, Recovery
from ..repairs import Repair
from . import tap
from .completions import can_honour, completion_request, forces_call, reshapes_prompt
from .history import clean_history, rename_reasoning
from .reply import ChatReply

NO_TAP_CURE = "set source=completions (--source completions, or HARMONY_SSE_SOURCE=completions)"


class ChatPlan(Plan[ChatReply]):
    def __init__(self, body: bytes, reply: ChatReply, served: Served, library: Library | None) -> None:
        super().__init__(body, reply)
        self._engine = served.engine
        self._context = served.context
        self._refused = served.refused
        self._library = library
        self._completable = False

    @property
    def renders(self) -> bool:
        return self._settings.source == "completions" and not self._untouched

    @property
    def advice(self) -> str | None:
        if self.reply.ids_missing and self._settings.source == "chat":
            return f"{self._engine.name} returned no token ids, so text that its parser drops is lost: {NO_TAP_CURE}"
        return None

    def first(self, request: Json) -> Leg:
        settings = self._settings
        self._completable = (
            self._library is not None
            and (self._engine.completions or settings.source == "completions")
            and self._asked.choices == 1
            and "completions" not in self._refused
            and can_honour(request, self._engine)
        )
        self.reply.keeps_text = self._completable and settings.resume and settings.retries > 0
        changes = self._clean(request)
        prompt = self._render(request) if self.renders and self._completable else None
        leg = self._completion_leg(request, prompt, (), spent=0) if prompt else None
        return leg or self._chat_leg(request, changes)

    def instead(self, leg: Leg, status: int, body: bytes) -> Leg | None:
        if leg.route == "completions" and status in REFUSED + NO_SUCH_ROUTE:
            self._completable = False
            stand_in = self._chat_leg(*self._request())
            stand_in.blames = "completions" if status in NO_SUCH_ROUTE else None
            return stand_in
        if leg.added and status in REFUSED:
            self._untouched = True
            names_tap = b"token_ids" in body or b"nvext" in body or b"extra_fields" in body
            blames = "history" if "history" in leg.added and not names_tap else "tap"
            return Leg("chat/completions", self._body, self._asked.budget, blames=blames)
        return None

    def steps(self) -> list[Recovery]:
        reader = self.reply.reader
        turn = reader.turn
        if self._asked.choices > 1 or self._out_of_budget():
            return []
        from_text = turn.kept is not None and not turn.answered
        resume = self._completable and self._settings.resume and (reader.resumable or from_text)
        steps: list[Recovery] = ["resume"] if resume else []
        return steps if turn.committed else [*steps, "retry"]

    def recover(self, step: Recovery, ending: Ending) -> Leg | None:
        request, changes = self._request()
        leg = self._resume(request, ending) if step == "resume" else self._retry(request, changes)
        if leg:
            leg.step = step
        return leg

    def _retry(self, request: Json, changes: set[str]) -> Leg | None:
        reader, budget = self.reply.reader, self._asked.budget
        if reader.turn.committed:
            return None
        reader.abandon()
        if budget and self._spent():
            budget -= self._spent()
            request, changes = with_budget(request, budget), changes | {"budget"}
        leg = self._chat_leg(request, changes)
        leg.budget = budget
        return leg

    def _resume(self, request: Json, ending: Ending) -> Leg | None:
        reply = self.reply
        reader, prompt = reply.reader, reply.prompt or self._render(request)
        if not prompt or not self._library:
            return None
        if reader.resumable and reader.tokens:
            reader.tokens.rewind(model_stopped=ending.failure is None)
            leg = self._completion_leg(request, prompt, reader.tokens.ids, self._spent())
            if leg:
                leg.continues = True
        else:
            reader.abandon()
            if (kept := reader.turn.kept) is None:
                return None
            turn = render_turn(kept[Reasoning].decode(), kept[Answer].decode(), self._library.vocabulary)
            kept[Reasoning].clear()  # from here on it is part of the prompt
            kept[Answer].clear()
            reply.at_least = len(turn)
            leg = self._completion_leg(request, [*prompt, *turn], (), self._spent())
        reply.ledger.prompt = reply.ledger.prompt or len(prompt)
        return leg

    def _request(self) -> tuple[Json, set[str]]:
        """The request again: only its bytes are kept while the response streams."""
        request = loads(self._body)
        return request, self._clean(request)

    def _clean(self, request: Json) -> set[str]:
        settings = self._settings
        changes: set[str] = set()
        if self._untouched:
            if settings.mode == "observe" and self._asked.matched:
                self._clean_history(request)  # to count it; the request's own bytes are sent
            return changes
        if "history" not in self._refused and self._clean_history(request) | rename_reasoning(request, self._engine):
            changes.add("history")
        if withhold_exclusion(request):
            changes.add("exclusion")
        return changes

    def _clean_history(self, request: Json) -> bool:
        leaked = clean_history(request, self._asked.tools, self._settings, self._engine)
        if leaked:
            self.reply.repairs.add(Repair.HISTORY)
        return leaked

    def _chat_leg(self, request: Json, changes: set[str]) -> Leg:
        leg = Leg("chat/completions", self._body, self._asked.budget, added=changes & {"history"})
        # An engine may make a forced or legacy call out of output that is no call in Harmony.
        forced = forces_call(request) and not self._engine.strict_tools
        if not (self._untouched or reshapes_prompt(request) or forced or request.get("functions")):
            request = self._tapped(request, leg)
        if changes or leg.hide_ids:
            leg.body = dumps(request)
        return leg

    def _completion_leg(self, request: Json, prompt: Sequence[int], turn: Sequence[int], spent: int) -> Leg | None:
        budget = self._context - len(prompt) - len(turn)
        if self._asked.budget:
            budget = min(budget, self._asked.budget - spent)
        if budget < 1:
            return None
        leg = Leg("completions", b"", budget, prompt=array("I", prompt))
        made = completion_request(request, self._engine, [*prompt, *turn], budget, spent)
        leg.body = dumps(self._tapped(made, leg))
        return leg

    def _tapped(self, request: Json, leg: Leg) -> Json:
        # Stop strings cut the text but not the ids, so the ids would bring back what was cut.
        possible = self._engine.tap and self._asked.choices == 1 and not self._asked.stop_strings
        if not (possible and self._library and self._settings.tap) or "tap" in self._refused:
            return request
        leg.vocabulary = self._library.vocabulary
        if tap.asks_for_ids(request):
            return request
        leg.hide_ids = True
        leg.added.add("tap")
        return tap.with_tap(request, self._engine)

    def _render(self, request: Json) -> list[int] | None:
        try:
            return render_prompt(request, self._library.encoding) if self._library else None
        except Unrenderable:
            return None
