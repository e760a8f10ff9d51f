"""One client request, from the first attempt to its ending.

    OPENING ──▶ RECOVERING ──▶ FINISHED
       └──────────────────────────▲

OPENING lasts until the upstream has given a turn. While it refuses, the plan may have a stand-in to send.
RECOVERING lasts while the turn has failed, and a resume or a retry is allowed.
FINISHED means that the client has its ending, or has left, and that the response has been reported.

Each attempt is followed by one call of `_decide`, which makes the next attempt or finishes.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

import anyio
from starlette.types import ASGIApp, Receive, Scope, Send

from ..apis.responses.references import RenamedResponses
from ..background import Background, in_thread
from ..base.errors import Failure, Refusal
from ..base.upstream_errors import refusal_in
from ..harmony.read.ending import Ending
from ..request.refusals import ErrorResponse
from ..request.upstream_request import Prepared, ShownPrompt
from ..settings import Settings
from ..telemetry.recording import taped
from ..telemetry.reporter import Reporter
from ..telemetry.summary import Summary, Verdict
from ..upstream.calls import REPEAT, Scopes, fetch
from ..upstream.host import Host
from ..upstream.limits import KnownLimits
from .allowance import Allowance
from .attempt import Attempt
from .budget import RetryBudget
from .client import Client
from .handover import Handover
from .learner import Learner
from .recovery import Recovery
from .request import Job
from .response import Response
from .silence import Silence
from .sniffer import PassThrough
from .ticker import Ticker

BUG = Failure("harmony-sse failed while repairing this response; the server's log has the cause", "internal_error", 500)
_UNREADABLE = Failure("the upstream gave no response that could be read", "upstream_error")


@dataclass(frozen=True, slots=True)
class Shared:
    """What all the exchanges of one middleware have in common."""

    app: ASGIApp
    host: Host
    settings: Settings
    limitations: KnownLimits
    renamed: RenamedResponses
    budget: RetryBudget
    reporter: Reporter
    ticker: Ticker


class _Phase(Enum):
    OPENING = auto()
    RECOVERING = auto()
    FINISHED = auto()


class Exchange:
    def __init__(self, shared: Shared, job: Job, scope: Scope, send: Send) -> None:
        self._shared = shared
        self._job = job
        self._client = Client(send, job.api.error_body)
        self._scopes = Scopes(scope, job.api)
        self._summary = Summary(shared.reporter, job.caller)
        self._silence = Silence(self._client, shared.settings)
        self._phase = _Phase.OPENING
        self._attempt: Attempt | None = None
        self._asking: anyio.CancelScope | None = None  # of a question for the upstream's prompt
        self._handover: Handover | None = None
        self._first: Response | None = None  # the response that gave the first turn
        self._refusal: Response | None = None  # of a bridged request; it says more than the other route's will
        self._recovery: Recovery | None = None
        self._allowance: Allowance  # set with each first request
        self._unhandled: Exception | None = None
        self._callback: Awaitable[object] | None = None

    @property
    def _learner(self) -> Learner:
        shared = self._shared
        return Learner(self._job, shared.limitations, shared.reporter, shared.host, self._scopes)

    async def run(self, receive: Receive) -> None:
        watcher = Background(partial(self._watch, receive))
        clock = self._shared.ticker.clock()
        clock.add(self._tick)
        self._summary.note_stream(is_open=self._job.reply.streaming and not self._job.sniffer)
        try:
            await self._safely(partial(self._open, self._job.first))
        finally:
            self._summary.note_stream(is_open=False)
            # A cycle would keep the request until a full collection.
            self._attempt = None
            self._handover = None
            watcher.cancel()  # first, as a request that is being cancelled may not get past an `await`
            await clock.discard(self._tick)
            await watcher.wait()
        if self._callback:
            await self._callback
        if self._unhandled:
            raise self._unhandled  # for the server's log, and its own 500 where nothing was sent

    async def _watch(self, receive: Receive) -> None:
        if not await self._client.disconnects(receive):
            return
        if self._asking:
            self._asking.cancel()
        if self._attempt:
            self._attempt.stop()

    def _tick(self, seconds: float) -> None:
        if self._attempt and self._phase is not _Phase.FINISHED:
            self._silence.tick(seconds, self._attempt, self._job.reply)

    async def _open(self, prepared: Prepared) -> None:
        """Send a first request, or one that stands in for it. It may be a question that has to come before that."""
        question = prepared.request
        if question.is_question:
            shown = await self._ask(prepared)
            prepared = await in_thread(self._job.plan.after_question, question, shown)
            if prepared.request.prompt:
                self._job.reply.note_prompt(shown.prompt, question.client_body)
        if self._client.gone:
            self._report(Verdict("disconnected"))
        else:
            await self._try(prepared)

    async def _ask(self, question: Prepared) -> ShownPrompt:
        shared = self._shared
        scope = self._scopes.for_question(question.request.route, question.size)
        status, answer = 0, b""
        # Once the client has keep-alives, its own time-out no longer ends a wait.
        limit = shared.settings.stall_timeout if self._client.started else 0
        with anyio.move_on_after(limit or None) as self._asking, suppress(Exception):
            if not self._client.gone:
                status, answer = await fetch(shared.app, scope, question.take_body(), shared.settings.max_body_bytes)
        shown = await in_thread(self._job.plan.format.shown_in, answer) if status == 200 else ShownPrompt(status)
        if not self._client.gone:
            self._learner.note_shown(question.request, shown)
        return shown

    async def _try(self, prepared: Prepared) -> None:
        reply = self._job.reply
        request = prepared.request
        is_repeat = self._attempt is not None
        if not request.step:
            self._summary.note_first_request()
            self._allowance = Allowance(self._job.plan, request, self._shared.budget, self._job.caller.credentials)
        response = Response(reply, request, self._allowance)
        attempt = self._attempt = Attempt(self._client, reply, response, self._on_news)
        handover = self._handover = Handover(partial(self._safely, partial(self._decide, attempt)))
        app = taped(self._shared.app, self._summary.tape, request)
        if self._job.sniffer and not request.step:
            app = PassThrough(app, attempt, self._client, reply, self._job.sniffer)
            scope = self._scopes.original()
        else:
            scope = self._scopes.for_request(request.route, prepared.size)
        if is_repeat:
            scope[REPEAT] = request.step or "stand_in"
        try:
            with self._summary.span_for(request.step):
                await attempt.run(app, scope, prepared)
            await handover.app_has_returned()
        finally:
            await handover.close()
        if attempt.exception and not attempt.is_explained:
            self._unhandled = attempt.exception

    async def _on_news(self, attempt: Attempt) -> None:
        """A final ending goes out at once, without waiting for the app to return."""
        ending = attempt.response.ending
        if self._phase is _Phase.OPENING and ending and not ending.recoverable:
            self._accept(attempt)
            await self._finish(ending)
        elif self._phase is _Phase.RECOVERING and ending and ending.good:
            await self._finish(ending)
        if self._phase is _Phase.FINISHED and attempt.is_over:
            await self._end_stream()
        elif attempt.response.has_ended and self._handover:
            self._handover.response_has_ended(is_unexplained=attempt.response.is_unexplained)

    async def _safely(self, step: Callable[[], Awaitable[None]]) -> None:
        try:
            await step()
        except Refusal as refusal:
            await self._abort(refusal.failure)
        except Exception as bug:
            self._shared.reporter.bug(bug)
            await self._abort(BUG)

    async def _decide(self, attempt: Attempt) -> None:
        if attempt.bug:
            raise attempt.bug
        if attempt.is_passing and self._job.sniffer:
            self._shared.reporter.count_unprotected(self._job.sniffer.reason)
            return
        response = attempt.response
        if not self._client.gone:
            self._learner.note_status(response.request, response.status)
        if self._phase is not _Phase.FINISHED and not self._client.gone:
            await attempt.conclude()
            if self._recovery:
                await self._after_recovery(response, self._recovery)
            else:
                await self._after_opening(attempt)
        if self._client.gone:
            self._job.reply.catch_up()
            self._report(Verdict("disconnected"))
        await self._end_stream()

    async def _after_opening(self, attempt: Attempt) -> None:
        response = attempt.response
        if response.ending is None:
            await self._after_refusal(attempt)
            return
        self._accept(attempt)
        if response.ending.recoverable:
            self._summary.note_failed_turn(response.ending)
            self._learner.note_failed_turn()
        self._phase = _Phase.RECOVERING
        self._recovery = Recovery(self._job.plan, self._job.reply, response.ending, self._allowance, self._ask)
        await self._recover(self._recovery)

    async def _after_refusal(self, attempt: Attempt) -> None:
        """The response is no turn. Unless there is something else to send, it goes out as it came."""
        response = attempt.response
        stand_in = await self._stand_in_for(response)
        if self._client.gone:
            return
        if stand_in:
            await self._open(stand_in)
            return
        self._shared.budget.note_request()
        response = self._refusal or response
        if failure := response.fault_of_upstream(attempt.exception):
            self._report(Verdict("error", failure))
        is_in_another_format = response.status == 200 and self._job.reply.parts.is_bridged
        if response.is_buffered and not is_in_another_format:
            await self._pass_refusal(response)
        elif not attempt.exception:
            await self._client.refuse(_UNREADABLE)

    async def _pass_refusal(self, response: Response) -> None:
        job = self._job
        has_another_shape = job.reply.parts.is_bridged and job.api.error_body is not Failure.body
        if has_another_shape and response.status >= 400:
            await self._client.refuse(refusal_in(response.status, response.body))
        else:
            await self._client.respond(response.status, response.headers, response.original)

    async def _stand_in_for(self, response: Response) -> Prepared | None:
        job = self._job
        complaint = _complaint_in(response)
        stand_in = await in_thread(job.plan.instead, response.request, complaint)
        if stand_in or job.other_course is None:
            return stand_in
        other = await job.other_course(complaint)
        if other is None:
            return None
        if job.reply.parts.is_bridged and not complaint.lacks_the_route:
            self._refusal = response
        self._job = other
        return other.first

    async def _after_recovery(self, response: Response, recovery: Recovery) -> None:
        if response.ending is None:
            smaller = await in_thread(self._job.plan.with_smaller_budget, response.request, _complaint_in(response))
            if smaller and not self._client.gone:
                await self._try(smaller)
                return
        recovery.note_result(response.ending)
        await self._recover(recovery)

    def _accept(self, attempt: Attempt) -> None:
        """The upstream has given a turn for this request."""
        response = attempt.response
        self._summary.note_first_output(attempt.first_read_seconds or 0.0)
        self._first = response
        self._shared.budget.note_request()
        self._learner.note_first_turn(response.request)

    async def _recover(self, recovery: Recovery) -> None:
        prepared = await recovery.next_request()
        if self._client.gone:
            return
        if prepared:
            await self._try(prepared)
        else:
            await self._finish(recovery.ending)

    async def _finish(self, ending: Ending) -> None:
        reply = self._job.reply
        client = self._client
        body, final = reply.close(ending)
        if self._job.visit:  # before the ending goes out, as the client's next request may follow at once
            await self._job.visit.keep(reply.setup.notes)
        body += reply.finish(final)
        self._shared.renamed.note(self._job.caller.credentials, reply.id, reply.sink.upstream_id)
        self._report(Verdict.of(ending, final))
        first = self._first
        can_use_a_status = final.failure is not None and not client.started
        if reply.streaming and not can_use_a_status:
            await client.write(body)
        elif first and first.says_the_same(body, final):
            await client.respond(first.status, first.headers, first.original)
        elif final.failure:
            await client.refuse(final.failure)
        else:
            await client.respond_json(200, body)

    async def _end_stream(self) -> None:
        if self._client.started:
            await self._client.write(b"", last=True)

    async def _abort(self, failure: Failure) -> None:
        client = self._client
        if self._phase is not _Phase.FINISHED and client.started:
            await client.write(self._last_words(failure))
        self._report(Verdict("error", failure))
        await (self._end_stream() if client.started else client.refuse(failure))

    def _last_words(self, failure: Failure) -> bytes:
        try:
            return self._job.reply.sink.finish(Ending(failure=failure), None)
        except Exception:  # the bug may be in the sink
            return self._job.api.error_ending(failure)

    def _report(self, verdict: Verdict) -> None:
        if self._phase is _Phase.FINISHED:
            return
        self._phase = _Phase.FINISHED
        recovery = self._recovery
        taken = recovery.steps_taken(recovered=verdict.outcome == "healthy") if recovery else []
        extra_tokens = recovery.extra_tokens if recovery else 0
        self._summary.note_response_headers(self._client.headers)
        self._callback = self._summary.close(self._job.reply, verdict, taken, extra_tokens)


def _complaint_in(response: Response) -> ErrorResponse:
    return ErrorResponse(response.status or 500, response.body)
