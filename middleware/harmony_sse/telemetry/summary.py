"""What happens to one claimed request, gathered for its report."""

from __future__ import annotations

from collections.abc import Awaitable, Sequence
from time import monotonic
from typing import NamedTuple

from starlette.types import ASGIApp

from ..base.errors import Failure
from ..base.http import REQUEST_ID, Headers, header
from ..harmony.read.ending import EMPTY, Ending
from ..repairs import Cause, Outcome, Repair, Report, Result, Step
from ..request.upstream_request import UpstreamRequest
from ..stream.reply import Reply
from .causes import HARMLESS, cause_of_failure, cause_of_turn
from .metrics import Times
from .recording import ResponseCopy, copying
from .reporter import Reporter

_REPAIR_OF: dict[Step, Repair] = {
    "tap": Repair.TAPPED,
    "salvage": Repair.SALVAGED,
    "resume": Repair.RESUMED,
    "retry": Repair.RETRIED,
}
_Steps = Sequence[tuple[Step, Result]]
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
        is_only_empty = final.failure is None or (final.failure.code == EMPTY.code and not ending.failure)
        return cls("empty") if is_only_empty else cls("error", final.failure)


class _FailedTurn(NamedTuple):
    ending: Ending
    tokens: int
    at: float


class Summary:
    def __init__(self, reporter: Reporter, caller: Caller, *, is_observed: bool = False) -> None:
        self._copies: list[ResponseCopy] | None = [] if reporter.recorder else None
        self.is_reported = False
        self._reporter = reporter
        self._caller = caller
        self._is_observed = is_observed
        self._span = reporter.tracing.current_span() if reporter.tracing else None
        self._added: float | None = None  # seconds, before the first token
        self._failed: _FailedTurn | None = None  # the first
        self._is_open = False  # it counts as an open stream
        self._callbacks: Awaitable[object] | None = None  # what async ones have left to do

    def note_first_request(self) -> None:
        """Call for an alternative to it too: the time of a refusal is time that we have added."""
        self._added = monotonic() - self._caller.read_at

    def note_first_turn(self, ending: Ending, tokens: int, first_read_seconds: float) -> None:
        if self._added is not None:
            self._added += first_read_seconds
        if ending.recoverable:
            self._failed = _FailedTurn(ending, tokens, monotonic())

    def note_stream(self, *, is_open: bool) -> None:
        if is_open != self._is_open and self._reporter.metrics:
            self._reporter.metrics.count_open_stream(1 if is_open else -1)
        self._is_open = is_open

    def watching(self, app: ASGIApp, request: UpstreamRequest) -> ASGIApp:
        """The app, with a copy kept of its response where turns are recorded, and a span for a recovery."""
        app = copying(app, self._copies, request)
        tracing = self._reporter.tracing
        return tracing.in_span(app, self._span, request.step) if tracing and request.step else app

    def report(self, reply: Reply, verdict: Verdict, headers: Headers, taken: _Steps = ()) -> None:
        """Only the first call counts. `headers` are the response's, and `taken` the resumes and retries."""
        if self.is_reported:
            return
        self.is_reported = True
        reporter = self._reporter
        report = self._report(reply, verdict, headers, taken)
        recovery = monotonic() - self._failed.at if taken and self._failed else None
        if reporter.tracing:
            reporter.tracing.describe(self._span, report)
        if reporter.recorder and self._copies and report.outcome != "healthy":
            reporter.recorder.keep(report, reply.setup.options, self._copies)
        self._callbacks = reporter.report(report, Times(self._added, recovery))

    async def finish(self) -> None:
        if self._callbacks:
            await self._callbacks

    def _report(self, reply: Reply, verdict: Verdict, headers: Headers, taken: _Steps) -> Report:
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
            extra_tokens=max(reply.spent - self._failed.tokens, 0) if self._failed else 0,
            observed=self._is_observed,
            model=self._caller.model,
            engine=setup.model.engine.name,
            request_id=self._caller.request_id or header(headers, REQUEST_ID).decode("latin-1"),
            cause=self._cause(outcome, verdict.failure, repairs),
        )

    def _cause(self, outcome: Outcome, failure: Failure | None, repairs: set[Repair]) -> Cause | None:
        if outcome == "healthy":
            return None
        if outcome == "disconnected":
            return "client_left"
        if failure:
            return cause_of_failure(failure)
        if self._failed:
            return cause_of_turn(self._failed.ending, repairs)
        return cause_of_turn(Ending() if outcome == "empty" else None, repairs)
