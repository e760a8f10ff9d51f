"""How many more generations one request may have, and of which kind."""

from __future__ import annotations

from ..request.plan import Plan
from ..request.upstream_request import Progress, RecoveryStep, UpstreamRequest
from ..stream.protocols import Demand
from .budget import RetryBudget


class Allowance:
    __slots__ = (
        "_budget",
        "_credentials",
        "_generations_left",
        "_is_paid_for",
        "_plan",
        "_turned_away",
        "first",
        "free_step",
    )

    def __init__(self, plan: Plan, first: UpstreamRequest, budget: RetryBudget, credentials: bytes) -> None:
        self.first = first
        self.free_step: RecoveryStep | None = None  # it comes next, and counts against no bound
        self._plan = plan
        self._budget = budget
        self._credentials = credentials
        self._generations_left = plan.settings.retries
        self._turned_away: tuple[RecoveryStep, ...] = ()
        self._is_paid_for = False  # the budget has allowed the next generation

    def steps(self, progress: Progress) -> list[RecoveryStep]:
        """The recoveries that are left, best first."""
        return self._possible(progress) if self._generations_left else []

    def pay(self) -> bool:
        """Whether the budget that all requests share allows the next generation."""
        self._is_paid_for = self._is_paid_for or self._budget.spend(self._credentials)
        return self._is_paid_for

    def reserve(self, demand: Demand, progress: Progress) -> bool:
        """Whether a generation may be cancelled, as another is sure to be allowed."""
        if not demand.is_free:
            return any(self._is_worth_a_cancel(step, progress) for step in self.steps(progress)) and self.pay()
        if "resume" in self._possible(progress):
            self.free_step = "resume"
        return self.free_step is not None

    def owe_the_chat_route(self) -> None:
        """Our own choice of route has failed before any output, so the chat route's turn is the first."""
        self.free_step = "retry"

    def owe_an_uncapped_turn(self, progress: Progress) -> None:
        """A healthy generation was cancelled for a resume that has not come about."""
        if "retry" in self._possible(progress):
            self.free_step = "retry"

    def spend(self) -> None:
        """The next generation is asked for."""
        if self.free_step:
            self.free_step = None
        else:
            self._generations_left -= 1
            self._is_paid_for = False

    def turn_away(self, step: RecoveryStep, *, was_free: bool) -> None:
        """It has generated nothing, so it does not count, and is not tried again."""
        self._turned_away += (step,)
        if not was_free:
            self._generations_left += 1
            self._is_paid_for = True
        elif step == "retry":
            self._generations_left = 0  # neither route gives a turn

    def _is_worth_a_cancel(self, step: RecoveryStep, progress: Progress) -> bool:
        """A retry begins anew, so with less left than was spent it would not even get this far."""
        budget = self._plan.options.budget
        return step == "resume" or budget is None or budget - progress.spent > progress.spent

    def _possible(self, progress: Progress) -> list[RecoveryStep]:
        return [step for step in self._plan.steps(self.first, progress) if step not in self._turned_away]
