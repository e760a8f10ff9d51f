"""Keeps the account of one claimed request, and closes it with a report."""

from __future__ import annotations

from collections.abc import Awaitable, Sequence
from contextlib import AbstractContextManager, nullcontext
from time import monotonic
from typing import NamedTuple

from ..base.errors import Failure
from ..base.http import REQUEST_ID, Headers, header
from ..harmony.read.ending import Ending
from ..repairs import Cause, Outcome, Repair, Report, Result, Step
from ..stream.reply import Reply
from .causes import HARMLESS, cause_of_failure, cause_of_turn
from .metrics import Times
from .recording import Tape
from .reporter import Reporter

_REPAIR_OF: dict[Step, Repair] = {
    "tap": Repair.TAPPED,
    "salvage": Repair.SALVAGED,
    "resume": Repair.RESUMED,
    "retry": Repair.RETRIED,
}
_PLACE_OF = {repair: at for at, repair in enumerate(Repair)}  # in a report


class Caller(NamedTuple):
    """What is known of a request before the upstream has it."""

    model: str
    request_id: str
    credentials: bytes  # a digest
    read_at: float  # when its body was whole


class Verdict(NamedTuple):
    outcome: Outcome  # "healthy" stands for any good ending
    failure: Failure | None = None  # that the client got

    @classmethod
    def of(cls, ending: Ending, final: Ending) -> Verdict:
        """`ending` is the model's, and `final` what the client got for it."""
        if ending.good and not final.is_fallback:
            return cls("healthy")
        return cls("error", final.failure) if ending.failure and final.failure else cls("empty")


class Summary:
    __slots__ = ("_added", "_caller", "_failed", "_failed_at", "_is_open", "_reporter", "_span", "tape")

    def __init__(self, reporter: Reporter, caller: Caller) -> None:
        self.tape: Tape | None = [] if reporter.recorder else None
        self._reporter = reporter
        self._caller = caller
        self._span = reporter.tracing.current_span() if reporter.tracing else None
        self._added: float | None = None
        self._failed: Ending | None = None
        self._failed_at: float | None = None
        self._is_open = False  # it counts as an open stream

    def note_first_request(self) -> None:
        """Call for a stand-in too: the time of a refusal is time that we have added."""
        self._added = monotonic() - self._caller.read_at

    def note_first_output(self, seconds: float) -> None:
        """What it took here to read the upstream's first bytes."""
        if self._added is not None and self._failed is None:
            self._added += seconds

    def note_response_headers(self, headers: Headers) -> None:
        """The upstream's id for the request counts where the client has given none."""
        if not self._caller.request_id:
            self._caller = self._caller._replace(request_id=header(headers, REQUEST_ID).decode("latin-1"))

    def note_failed_turn(self, ending: Ending) -> None:
        if self._failed is None:
            self._failed = ending
            self._failed_at = monotonic()

    def note_stream(self, *, is_open: bool) -> None:
        if is_open != self._is_open and self._reporter.metrics:
            self._reporter.metrics.count_open_stream(1 if is_open else -1)
        self._is_open = is_open

    def span_for(self, step: str | None) -> AbstractContextManager[object]:
        tracing = self._reporter.tracing
        return tracing.child(self._span, step) if tracing and step else nullcontext()

    def close(
        self, reply: Reply, verdict: Verdict, taken: Sequence[tuple[Step, Result]] = (), extra_tokens: int = 0
    ) -> Awaitable[object] | None:
        """`taken` are the resumes and retries. Returns what async callbacks have left to do."""
        reporter = self._reporter
        report = self._report(reply, verdict, taken, extra_tokens)
        recovery = monotonic() - self._failed_at if taken and self._failed_at else None
        if reporter.tracing:
            reporter.tracing.describe(self._span, report)
        if reporter.recorder and self.tape and report.outcome != "healthy":
            reporter.recorder.keep(report, reply.setup.options, self.tape)
        return reporter.report(report, Times(self._added, recovery))

    def _report(
        self, reply: Reply, verdict: Verdict, taken: Sequence[tuple[Step, Result]], extra_tokens: int
    ) -> Report:
        setup = reply.setup
        generated = [step for step, result in taken if result in ("recovered", "failed")]
        repairs = setup.repairs | {_REPAIR_OF[step] for step in generated}
        result: Result = "recovered" if verdict.outcome == "healthy" else "failed"
        # The tap and salvage generate nothing, so the reply alone knows of them.
        free = [(step, result) for step, repair in _REPAIR_OF.items() if repair in setup.repairs]
        was_only_capped = Repair.REASONING_CAP in repairs and generated == ["resume"]
        is_sound = (setup.repairs if was_only_capped else repairs) <= HARMLESS
        outcome = "repaired" if verdict.outcome == "healthy" and not is_sound else verdict.outcome
        return Report(
            id=reply.id,
            api=reply.parts.api,
            outcome=outcome,
            repairs=tuple(sorted(repairs, key=_PLACE_OF.__getitem__)),
            recoveries=(*free, *taken),
            extra_tokens=extra_tokens,
            observed=setup.settings.mode == "observe",
            model=self._caller.model,
            engine=setup.model.engine.name,
            request_id=self._caller.request_id,
            cause=self._cause(outcome, verdict.failure, repairs),
        )

    def _cause(self, outcome: Outcome, failure: Failure | None, repairs: set[Repair]) -> Cause | None:
        if outcome == "healthy":
            return None
        if outcome == "disconnected":
            return "client_left"
        if failure:
            return cause_of_failure(failure)
        return cause_of_turn(self._failed or (Ending() if outcome == "empty" else None), repairs)
