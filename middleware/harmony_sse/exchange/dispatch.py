"""Reads a request, decides whether it is claimed, and hands it to an exchange or an observer."""

from __future__ import annotations

from dataclasses import replace

from starlette.types import ASGIApp, Receive, Scope, Send

from ..base.codec import dumps
from ..base.errors import Failure, LimitExceeded, Refusal
from ..settings import Settings
from ..wires.wire import Wire
from .assembly import Assembly, Count, Job
from .body import Body, TooCostly
from .budget import RetryBudget
from .client import Client
from .exchange import BUG, Exchange, Shared
from .lessons import Lessons
from .observer import Observer
from .reporter import Reporter


class Dispatcher:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        reporter = Reporter(settings)
        lessons = Lessons(reporter)
        self.assembly = Assembly(app, settings, lessons, reporter)
        self._shared = Shared(app, settings, lessons, RetryBudget(settings.retry_budget), reporter)

    async def serve(self, wire: Wire, scope: Scope, receive: Receive, send: Send) -> None:
        shared = self._shared
        is_observing = shared.settings.mode == "observe"
        body = Body(receive)
        job: Job | Count | None = None
        try:
            if not await body.read(scope, shared.settings.max_body_bytes):
                return
            job = await self.assembly.job_for(wire, body, scope)
        except TooCostly as reason:
            shared.reporter.warn_once(f"a request went on unprotected, because {reason}")
        except Exception as error:
            failure = self._failure_of(error)
            if wire.marked_by and not body.is_whole:  # it may be of another kind, which no limit of ours is for
                shared.reporter.warn_once(f"a request to /{wire.route} went on unprotected, as it is too large")
            elif not is_observing:
                await Client(send, wire.error_body).refuse(failure)
                return
        if job is None:
            await shared.app(scope, body.replay, send)
        elif isinstance(job, Count):
            await Client(send).respond_json(200, dumps({wire.count_field: job.tokens}))
        elif is_observing:
            await Observer(job, shared.reporter).watch(shared.app, scope, body.replay, send)
        else:
            await Exchange(shared, job, scope, send).run(receive)

    def _failure_of(self, error: Exception) -> Failure:
        if isinstance(error, LimitExceeded):
            return replace(error.failure, status=413)
        if isinstance(error, Refusal):
            return error.failure
        self._shared.reporter.bug(error)
        return BUG
