"""The resumes and retries for one turn that has failed: their order, and what came of each."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from ..background import in_thread
from ..harmony.read.ending import Ending
from ..repairs import Result, Step
from ..request.plan import Plan
from ..request.upstream_request import Prepared, Progress, RecoveryStep, ShownPrompt
from ..stream.reply import Reply
from .allowance import Allowance

Ask = Callable[[Prepared], Awaitable[ShownPrompt]]


class Recovery:
    def __init__(self, plan: Plan, reply: Reply, ending: Ending, allowance: Allowance, ask: Ask) -> None:
        self._ask = ask
        self.ending = ending  # of the latest generation
        self._plan = plan
        self._reply = reply
        self._allowance = allowance
        self._first_tokens = reply.generated
        self._taken: list[tuple[Step, Result]] = []
        self._under_way: RecoveryStep | None = None
        self._is_free = False  # the step that is under way
        if allowance.first.is_our_choice and not self._first_tokens:
            allowance.owe_the_chat_route()

    @property
    def extra_tokens(self) -> int:
        return max(self._reply.spent - self._first_tokens, 0)

    def steps_taken(self, *, recovered: bool) -> list[tuple[Step, Result]]:
        if self._under_way is None:
            return self._taken
        return [*self._taken, (self._under_way, "recovered" if recovered else "failed")]

    async def next_request(self) -> Prepared | None:
        if not self.ending.recoverable:
            return None
        allowance = self._allowance
        progress = self._reply.progress()
        while free_step := allowance.free_step:
            if prepared := await self._prepare(free_step, progress._replace(is_our_doing=free_step == "retry")):
                return prepared
            allowance.spend()
            self._turn_away(free_step, was_free=True)
        steps = allowance.steps(progress)
        if steps and not allowance.pay():
            self._taken.append((steps[0], "over_budget"))
            return None
        for step in steps:
            if prepared := await self._prepare(step, progress):
                return prepared
        return None

    def note_result(self, ending: Ending | None) -> None:
        """`ending` is None where the upstream's response was no turn."""
        step = self._under_way
        self._under_way = None
        if step is None:
            return
        if ending is None or self._generated_nothing(ending):
            self._turn_away(step, was_free=self._is_free)
            self._taken.append((step, "refused"))
            return
        self._taken.append((step, "recovered" if ending.good else "failed"))
        # An empty turn is no better than the error before it.
        is_empty = ending.recoverable and not ending.failure and not self._is_free
        self.ending = replace(ending, failure=self.ending.failure) if is_empty else ending

    def _turn_away(self, step: RecoveryStep, *, was_free: bool) -> None:
        self._allowance.turn_away(step, was_free=was_free)
        if was_free and step == "resume":
            self._allowance.owe_an_uncapped_turn(self._reply.progress())

    async def _prepare(self, step: RecoveryStep, progress: Progress) -> Prepared | None:
        if step == "resume":
            progress = await self._with_prompt(progress)
        if not self.ending.recoverable:
            return None
        prepared = await in_thread(self._plan.recover, step, self._allowance.first, progress)  # it may render a prompt
        if prepared:
            self._under_way = step
            self._is_free = self._allowance.free_step is not None
            self._allowance.spend()
        return prepared

    async def _with_prompt(self, progress: Progress) -> Progress:
        """Asks the upstream for it, where it has not come with the turn."""
        first = self._allowance.first
        question = await in_thread(self._plan.question_before_resume, first, progress)
        shown = await self._ask(question) if question else None
        if shown is None or not shown.prompt:
            return progress
        self._reply.note_prompt(shown.prompt, first.client_body)
        if self._reply.has_sent_a_call:  # to a tool that the upstream had added
            self.ending = Ending("tool_calls")
        return self._reply.progress()

    def _generated_nothing(self, ending: Ending) -> bool:
        failure = ending.failure
        return failure is not None and not failure.parse_error and not self._reply.generated
