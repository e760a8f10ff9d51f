"""Reads a request, decides whether it is claimed, and hands it to an exchange or an observer."""

from __future__ import annotations

from dataclasses import replace

from starlette.types import ASGIApp, Receive, Scope, Send

from ..apis.api import Api
from ..apis.responses.references import RenamedResponses
from ..base.codec import dumps
from ..base.errors import Failure, LimitExceeded, Refusal
from ..settings import Settings
from ..telemetry.reporter import Reporter
from ..upstream.host import Host
from ..upstream.limits import KnownLimits
from .body import Body, BodyBudget, TooCostly
from .budget import RetryBudget
from .client import Client
from .exchange import BUG, Exchange, Shared
from .observer import Observer
from .request import Assembly, Count, Job
from .ticker import Ticker


class Dispatcher:
    def __init__(self, app: ASGIApp, settings: Settings, *, is_added: bool) -> None:
        host = Host(app, is_added=is_added)
        reporter = Reporter(settings)
        limitations = KnownLimits(reporter)
        renamed = RenamedResponses()
        budget = RetryBudget(settings.retry_budget)
        self.assembly = Assembly(app, host, settings, limitations, renamed, reporter)
        self._shared = Shared(app, host, settings, limitations, renamed, budget, reporter, Ticker(settings))
        self._room = BodyBudget(settings.max_total_body_bytes)

    async def serve(self, api: Api, scope: Scope, receive: Receive, send: Send) -> None:
        body = Body(receive, self._room)
        try:
            await self._serve(api, body, scope, receive, send)
        finally:
            body.close()

    async def _serve(self, api: Api, body: Body, scope: Scope, receive: Receive, send: Send) -> None:
        shared = self._shared
        is_observing = shared.settings.mode == "observe"
        may_be_other = bool(api.marks_at(scope["path"]))
        job: Job | Count | None = None
        try:
            if not await body.read(scope, shared.settings.max_body_bytes, may_be_other=may_be_other):
                return
            job = await self.assembly.job_for(api, body, scope)
        except Exception as error:
            failure = self._failure_of(error)
            # No limit of ours is for a request of another kind, nor its cost for one to another model.
            may_pass = isinstance(error, TooCostly) or (may_be_other and not body.is_whole)
            if not is_observing and (not may_pass or await self.assembly.claims_unread(api, body, scope)):
                await Client(send, api.error_body).refuse(failure)
                return
            if isinstance(error, TooCostly):
                self._note_too_large(error.why)
            elif not body.is_whole:
                self._note_too_large("it is over max_body_bytes, or max_total_body_bytes was used up")
        if job is None:
            await shared.app(scope, body.replay, send)
        elif isinstance(job, Count):
            await Client(send).respond_json(200, dumps({api.count_field: job.tokens}))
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
