"""Reads a request, decides whether it is claimed, and hands it to an exchange or an observer."""

from __future__ import annotations

from dataclasses import replace

from starlette.types import ASGIApp, Receive, Scope, Send

from ..base.codec import dumps
from ..base.errors import Failure, LimitExceeded, Refusal
from ..reporting.reporter import Reporter
from ..settings import Settings
from ..wires.wire import Wire
from .assembly import Assembly
from .body import Body, Room
from .budget import RetryBudget
from .client import Client
from .costly import TooCostly
from .exchange import BUG, Exchange, Shared
from .host import Host
from .job import Count, Job
from .lessons import Lessons
from .observer import Observer
from .renamed import RenamedResponses
from .ticker import Ticker


class Dispatcher:
    def __init__(self, app: ASGIApp, settings: Settings, *, is_added: bool) -> None:
        host = Host(app, is_added=is_added)
        reporter = Reporter(settings)
        lessons = Lessons(reporter)
        renamed = RenamedResponses()
        budget = RetryBudget(settings.retry_budget)
        self.assembly = Assembly(app, host, settings, lessons, renamed, reporter)
        self._shared = Shared(app, host, settings, lessons, renamed, budget, reporter, Ticker(settings))
        self._room = Room(settings.max_total_body_bytes)

    async def serve(self, wire: Wire, scope: Scope, receive: Receive, send: Send) -> None:
        body = Body(receive, self._room)
        try:
            await self._serve(wire, body, scope, receive, send)
        finally:
            body.close()

    async def _serve(self, wire: Wire, body: Body, scope: Scope, receive: Receive, send: Send) -> None:
        shared = self._shared
        is_observing = shared.settings.mode == "observe"
        may_be_other = bool(wire.marks_at(scope["path"]))
        job: Job | Count | None = None
        try:
            if not await body.read(scope, shared.settings.max_body_bytes, may_be_other=may_be_other):
                return
            job = await self.assembly.job_for(wire, body, scope)
        except Exception as error:
            failure = self._failure_of(error)
            # No limit of ours is for a request of another kind, nor its cost for one to another model.
            may_pass = isinstance(error, TooCostly) or (may_be_other and not body.is_whole)
            if not is_observing and (not may_pass or await self.assembly.claims_unread(wire, body, scope)):
                await Client(send, wire.error_body).refuse(failure)
                return
            if isinstance(error, TooCostly):
                self._note_too_large(error.why)
            elif not body.is_whole:
                self._note_too_large("it is over max_body_bytes, or max_total_body_bytes was used up")
        if job is None:
            await shared.app(scope, body.replay, send)
        elif isinstance(job, Count):
            await Client(send).respond_json(200, dumps({wire.count_field: job.tokens}))
        elif is_observing:
            await Observer(job, shared.reporter).watch(shared.app, scope, body.replay, send)
        else:
            await Exchange(shared, job, scope, send).run(receive)

    def _note_too_large(self, reason: str) -> None:
        self._shared.reporter.count_unprotected("too_large")
        self._shared.reporter.warn_once(f"a request went on unread, because {reason}")

    def _failure_of(self, error: Exception) -> Failure:
        if isinstance(error, LimitExceeded):
            return replace(error.failure, status=413)
        if isinstance(error, Refusal):
            return error.failure
        self._shared.reporter.bug(error)
        return BUG
