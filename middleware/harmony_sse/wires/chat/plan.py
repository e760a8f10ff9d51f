"""The upstream requests for a chat turn: tapped, served from /v1/completions, resumed or retried."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace

from ...base.codec import Json, dumps
from ...engines import Served
from ...harmony.events import Answer, Reasoning
from ...harmony.transcript import Transcript
from ...request.efforts import use_nearest_effort
from ...request.options import with_budget, withhold_exclusion
from ...request.plan import Leg, Plan, Prepared, Recovery
from ...request.prompt import Library, render_prompt, render_turn
from ...request.prompt_text import Unrenderable
from ...request.refusals import NO_SUCH_ROUTE, REFUSED, Change, Changes, Complaint, Lesson
from . import history, tap
from .completions import can_honour, completion_request, forces_call, reshapes_prompt
from .reply import ChatReply

NO_TAP_CURE = "set source=completions (--source completions, or HARMONY_SSE_SOURCE=completions)"


class ChatPlan(Plan[ChatReply]):
    def __init__(
        self, body: bytes, reply: ChatReply, lessons: frozenset[Lesson], served: Served, library: Library | None
    ) -> None:
        super().__init__(body, reply, lessons)
        self._engine = served.engine
        self._context = served.context
        self._library = library
        self._completable = False

    @property
    def advice(self) -> str | None:
        if self.reply.ids_missing and self._settings.source == "chat":
            return f"{self._engine.name} returned no token ids, so text that its parser drops is lost: {NO_TAP_CURE}"
        return None

    def is_slow(self, request: Json) -> bool:
        renders = self._settings.source == "completions" and self._library is not None
        return renders or (self._asked.matched and history.is_slow_to_clean(history.texts_of(request)))

    def instead(self, leg: Leg, complaint: Complaint) -> Prepared | None:
        if leg.route != "completions":
            return super().instead(leg, complaint)
        if complaint.status not in REFUSED + NO_SUCH_ROUTE:
            return None
        self._completable = False
        return self._own_route(self._request(), leg.allowed)

    def steps(self, first: Leg) -> list[Recovery]:
        reader = self.reply.reader
        turn = reader.turn
        if self._asked.choices > 1 or self._is_out_of_budget():
            return []
        steps: list[Recovery] = []
        has_the_turn = reader.tokens or (turn.transcript and not turn.answered)
        if self._completable and self._settings.resume and has_the_turn:
            steps.append("resume")
        if not turn.committed:
            steps.append("retry")
        return steps

    def recover(self, step: Recovery, first: Leg) -> Prepared | None:
        if step == "retry":
            return self._retry(first)
        try:
            return self._resume(first)
        except Unrenderable:
            return None

    def _first(self, request: Json, allowed: Changes) -> Prepared:
        settings = self._settings
        has_the_route = self._engine.completions or settings.source == "completions"
        self._completable = has_the_route and self._may_use_completions(request)
        if self._completable and settings.resume and settings.retries:
            self.reply.keep_text()
        if not (self._completable and settings.source == "completions"):
            return self._own_route(request, allowed)
        try:
            made = self._change(request, allowed)
            prompt = self._render(request)
            leg = Leg("completions", self._body, allowed=allowed, made=made, prompt_size=len(prompt))
            return self._completions(request, leg, prompt, (), spent=0)
        except Unrenderable:
            return self._own_route(self._request(), allowed)

    def _may_use_completions(self, request: Json) -> bool:
        if not self._library or Lesson.COMPLETIONS in self._lessons:
            return False
        return self._asked.choices == 1 and can_honour(request, self._engine)

    def _own_route(self, request: Json, allowed: Changes, budget: int | None = None) -> Prepared:
        made = self._change(request, allowed)
        excluded = bool(allowed) and withhold_exclusion(request)
        leg = Leg("chat/completions", self._body, budget or self._asked.budget, allowed=allowed, made=made)
        # An engine may make a forced or legacy call out of output that is no call in Harmony.
        is_forced = forces_call(request) and not self._engine.strict_tools
        if not (reshapes_prompt(request) or is_forced or request.get("functions")):
            leg, request = self._tapped(leg, request)
        if budget:
            request = with_budget(request, budget)
        return Prepared(leg, dumps(request) if leg.made or excluded or budget else self._body)

    def _change(self, request: Json, allowed: Changes) -> Changes:
        """Returns the changes that were needed. The order matters: each may undo part of the one before."""
        engine = self._engine
        spare = None if Change.AVOID_REASONING_CONTENT in allowed else "reasoning_content"
        edits: dict[Change, Callable[[], bool]] = {
            Change.HISTORY: lambda: history.clean(request, self._asked.tools, self._settings, engine),
            Change.RENAME: lambda: history.rename_reasoning(request, engine),
            Change.AVOID_REASONING_CONTENT: lambda: history.move_reasoning(request, "reasoning_content", "reasoning"),
            Change.AVOID_REASONING: lambda: history.move_reasoning(request, "reasoning", spare),
            Change.DROP_REASONING_BESIDE_CONTENT: lambda: history.drop_reasoning_beside_content(request),
            Change.WRAP_ARGUMENTS: lambda: history.wrap_arguments(request),
            Change.EFFORT: lambda: use_nearest_effort(request),
        }
        return frozenset(change for change, edit in edits.items() if change in allowed and edit())

    def _resume(self, first: Leg) -> Prepared:
        reply = self.reply
        reader = reply.reader
        request = self._request()
        self._change(request, first.allowed)
        prompt = reply.prompt or self._render(request)
        leg = Leg("completions", self._body, step="resume", allowed=first.allowed, prompt_size=len(prompt))
        if reader.tokens:
            leg = replace(leg, continues=True)
            return self._completions(request, leg, prompt, reader.tokens.resume_ids(), reply.spent)
        turn = self._render_turn(reader.turn.transcript, self._context - len(prompt))
        leg = replace(leg, replaces=len(turn))
        spent = max(reply.spent, reply.ledger.earlier + len(turn))
        must_answer = reader.turn.must_answer_next(reader.held)
        header = self._library.vocabulary.header("final") if must_answer and self._library else []
        return self._completions(request, replace(leg, header=header), [*prompt, *turn], header, spent)

    def _render_turn(self, transcript: Transcript | None, room: int) -> list[int]:
        if transcript is None or self._library is None:
            raise Unrenderable("turn")
        reasoning = "\n".join(filter(None, [transcript.text(Reasoning), *self.reply.reader.held]))
        return render_turn(reasoning, transcript.text(Answer), self._library.vocabulary, room)

    def _completions(self, request: Json, leg: Leg, prompt: Sequence[int], turn: Sequence[int], spent: int) -> Prepared:
        budget = self._context - len(prompt) - len(turn)
        if self._asked.budget:
            budget = min(budget, self._asked.budget - spent)
        if budget < 1:
            raise Unrenderable("context")
        completion = completion_request(request, self._engine, [*prompt, *turn], budget, spent)
        leg, completion = self._tapped(replace(leg, budget=budget, prompt=array("I", prompt)), completion)
        return Prepared(leg, dumps(completion))

    def _tapped(self, leg: Leg, request: Json) -> tuple[Leg, Json]:
        if not (self._library and self._may_tap(leg)) or tap.has_own_stop_tokens(request):
            return leg, request
        leg = replace(leg, vocabulary=self._library.vocabulary)
        if tap.asks_for_ids(request):
            return leg, request
        return replace(leg, made=leg.made | {Change.TAP}), tap.with_tap(request, self._engine)

    def _may_tap(self, leg: Leg) -> bool:
        # Stop strings cut the text but not the ids, so the ids would bring back what was cut.
        if self._asked.choices > 1 or self._asked.stop_strings:
            return False
        return bool(self._engine.tap) and self._settings.tap and Change.TAP in leg.allowed

    def _render(self, request: Json) -> list[int]:
        if self._library is None:
            raise Unrenderable("library")
        return render_prompt(request, self._library, self._context)
