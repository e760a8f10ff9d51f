"""Which resumes and retries one request may have, in which order, and what came of each."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

from msgspec.structs import replace

from ..harmony.read.ending import Ending
from ..repairs import Result, Step
from .plan import Plan
from .upstream_request import Prepared, Progress, RecoveryStep, UpstreamRequest

_ALWAYS_ALLOWED = 100  # a minute
_FEW = 10  # a minute; credentials with fewer are served past the budget, so that no client spends it for all


class Recovery:
    """A step is paid for from `retries` and the shared budget, unless it is free: it then follows from a choice of
    ours, such as a cap on reasoning, and not from a fault of the model's."""

    def __init__(self, plan: Plan, first: UpstreamRequest, spend_budget: Callable[[], bool]) -> None:
        self.ending = Ending()  # of the latest generation
        self._plan = plan
        self._first = first
        self._spend_budget = spend_budget
        self._generations_left = plan.settings.retries
        self._is_paid_for = False  # the budget has allowed the next generation
        self._free_step: RecoveryStep | None = None  # it comes next
        self._was_free = False  # the latest step
        self._was_for_contract = False  # the latest step
        self._taken: list[tuple[Step, Result]] = []
        self._turned_away: set[Step] = set()  # by the upstream, and so not tried again
        self._skipped: set[Step] = set()  # not possible after the latest generation

    def allows_cancel(self, progress: Progress, *, is_free: bool) -> bool:
        """Whether a generation may be cancelled, as another is then sure to be allowed."""
        steps = self._possible(progress)
        if is_free:
            self._free_step = "resume" if "resume" in steps else None
            return self._free_step is not None
        # A retry begins anew, so with less left than was spent it would not even get this far.
        budget = self._plan.options.budget
        is_retry_of_use = budget is None or budget - progress.spent > progress.spent
        has_a_step = "resume" in steps or ("retry" in steps and is_retry_of_use)
        return has_a_step and self._generations_left > 0 and self._pay()

    def note_first_turn(self, ending: Ending, generated: int) -> None:
        self.ending = ending
        if self._first.is_our_choice and not generated:
            self._free_step = "retry"  # our own choice of route has failed, so the chat route's turn is the first

    def next_step(self, progress: Progress) -> RecoveryStep | None:
        """Then call `start` or `skip`."""
        steps = self._possible(progress)
        if self._free_step in steps:
            return self._free_step
        self._free_step = None
        owes_a_grammar = "resume" in steps and self._owes_a_grammar(progress)
        self._was_for_contract = progress.due is not None
        if steps and self._generations_left and self._pay():
            return steps[0]
        if owes_a_grammar:
            self._free_step = "resume"
        elif steps and self._generations_left:
            self._taken.append((steps[0], "over_budget"))
        return self._free_step

    def request_for(self, step: RecoveryStep, progress: Progress) -> Prepared | None:
        """It can run in a thread."""
        is_our_doing = self._free_step == "retry"
        return self._plan.recover(step, self._first, progress._replace(is_our_doing=is_our_doing))

    def start(self, step: RecoveryStep) -> None:
        self._taken.append((step, "failed"))  # until `steps_taken` is told that the client got a good ending
        self._was_free = self._free_step is not None
        self._free_step = None
        self._skipped.clear()
        if not self._was_free:
            self._generations_left -= 1
            self._is_paid_for = False

    def skip(self, step: RecoveryStep) -> None:
        """No request can be made for it."""
        if self._free_step:
            self._turn_away(step, was_free=True)
        else:
            self._skipped.add(step)

    def note_result(self, ending: Ending | None, generated: int) -> None:
        """Of the step that was started. `ending` is None where the upstream's response was no turn."""
        step, _ = self._taken[-1]
        if ending is None or (_is_the_upstreams_error(ending) and not generated):
            self._taken[-1] = (step, "refused")
            self._turn_away(step, was_free=self._was_free)
            return
        # An empty turn is no better than the error before it.
        is_empty = ending.is_empty and not self._was_free
        self.ending = replace(ending, failure=self.ending.failure) if is_empty else ending

    def note_late_call(self) -> None:
        """The upstream's prompt has shown that the turn called a tool after all, one that the upstream had added."""
        self.ending = Ending("tool_calls")

    def steps_taken(self, *, recovered: bool) -> list[tuple[Step, Result]]:
        taken = list(self._taken)
        if recovered and taken and taken[-1][1] == "failed":
            taken[-1] = (taken[-1][0], "recovered")
        return taken

    def _owes_a_grammar(self, progress: Progress) -> bool:
        """Whether a call has missed a schema that the chat route would have held it to."""
        has_bad_call = progress.due is not None and bool(progress.due.tools) and self.ending.is_fallback
        is_raw = self._first.is_raw or bool(self._taken)
        return has_bad_call and is_raw and self._plan.model.engine.checks_every_call and not self._was_for_contract

    def _possible(self, progress: Progress) -> list[RecoveryStep]:
        ruled_out = self._turned_away | self._skipped
        return [step for step in self._plan.steps(self._first, progress) if step not in ruled_out]

    def _pay(self) -> bool:
        self._is_paid_for = self._is_paid_for or self._spend_budget()
        return self._is_paid_for

    def _turn_away(self, step: Step, *, was_free: bool) -> None:
        """It has generated nothing, so it does not count."""
        self._turned_away.add(step)
        if not was_free:
            self._generations_left += 1
            self._is_paid_for = True
        elif step == "resume":
            self._free_step = "retry"  # alone, the engine would have finished this turn, or held it to its grammar
        else:
            self._free_step = None
            self._generations_left = 0  # neither route gives a turn


def _is_the_upstreams_error(ending: Ending) -> bool:
    return ending.failure is not None and not ending.failure.parse_error


class RetryBudget:
    """Caps the recoveries of all requests together, so that a misconfigured engine does not get twice the load."""

    def __init__(self, share: float) -> None:
        self._share = share
        self._seconds: deque[_Second] = deque(maxlen=60)

    def note_request(self) -> None:
        self._now().counts["requests"] += 1

    def spend(self, credentials: bytes) -> bool:
        """Whether one more recovery is allowed. If so, it is counted."""
        now = self._now()
        minute = [second.counts for second in self._seconds if second.time > now.time - 60]
        budget = max(_ALWAYS_ALLOWED, self._share * sum(counts["requests"] for counts in minute))
        has_had_few = sum(counts[credentials] for counts in minute) < _FEW
        if sum(counts["recoveries"] for counts in minute) + 1 > (2 * budget if has_had_few else budget):
            return False
        now.counts.update(("recoveries", credentials))
        return True

    def _now(self) -> _Second:
        time = int(monotonic())
        if not self._seconds or self._seconds[-1].time != time:
            self._seconds.append(_Second(time, Counter()))
        return self._seconds[-1]


class _Second(NamedTuple):
    time: int
    counts: Counter[str | bytes]  # of requests, of recoveries, and of the recoveries for each credentials
