"""The resumes and retries for one turn that has failed: their order, and their bounds."""

from __future__ import annotations

from dataclasses import replace

from ..harmony.ending import Ending
from ..pipeline.reply import Reply
from ..repairs import Result, Step
from ..request.plan import Plan
from ..request.upstream_request import Prepared, RecoveryStep, UpstreamRequest
from .background import in_thread
from .budget import RetryBudget


class Recovery:
    def __init__(self, plan: Plan, reply: Reply, first: UpstreamRequest, ending: Ending, budget: RetryBudget) -> None:
        self.ending = ending  # of the latest generation
        self._plan = plan
        self._reply = reply
        self._first = first
        self._budget = budget
        self._generations_left = reply.setup.settings.retries
        self._first_tokens = reply.generated
        self._taken: list[tuple[Step, Result]] = []
        self._under_way: RecoveryStep | None = None
        self._turned_away: list[RecoveryStep] = []
        self._is_paid_for = False  # the budget has allowed the next generation
        # Where our own choice of route has failed before any output, the chat route's turn is the first, and is free.
        self._is_owed_the_chat_route = first.is_our_choice and not self._first_tokens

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
        progress = self._reply.progress()
        if self._is_owed_the_chat_route:
            self._under_way = "retry"
            return await in_thread(self._plan.recover, "retry", self._first, progress)
        if not self._generations_left:
            return None
        steps = [step for step in self._plan.steps(self._first, progress) if step not in self._turned_away]
        if not steps or not self._pay_for(steps[0]):
            return None
        for step in steps:
            if prepared := await in_thread(self._plan.recover, step, self._first, progress):  # it may render a prompt
                self._under_way = step
                return prepared
        return None

    def note_result(self, ending: Ending | None) -> None:
        """`ending` is None where the upstream's response was no turn."""
        step = self._under_way
        was_free = self._is_owed_the_chat_route
        self._under_way = None
        self._is_owed_the_chat_route = False
        if step is None:
            return
        if ending is None or self._generated_nothing(ending):
            self._turned_away.append(step)
            self._taken.append((step, "refused"))
            if was_free:
                self._generations_left = 0  # neither route gives a turn
            return
        if not was_free:
            self._generations_left -= 1
        self._is_paid_for = False
        self._taken.append((step, "recovered" if ending.good else "failed"))
        # An empty turn is no better than the error before it.
        is_empty = ending.recoverable and not ending.failure and not was_free
        self.ending = replace(ending, failure=self.ending.failure) if is_empty else ending

    def _generated_nothing(self, ending: Ending) -> bool:
        failure = ending.failure
        return failure is not None and not failure.parse_error and not self._reply.generated

    def _pay_for(self, step: RecoveryStep) -> bool:
        self._is_paid_for = self._is_paid_for or self._budget.spend()
        if not self._is_paid_for:
            self._taken.append((step, "over_budget"))
        return self._is_paid_for
