"""The ASGI entry point: which traffic is ours, and whether it is repaired, observed or refused."""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send

from .apis import api_at
from .apis.api import Api
from .asgi.body import Body, TooCostly
from .asgi.client import Client
from .asgi.exchange import Exchange
from .asgi.observer import Observer, for_observing
from .asgi.request import Shared, claims_unread, read_request
from .base.codec import dumps
from .base.errors import Failure, LimitExceeded
from .settings import Settings
from .upstream.host import is_inner_layers
from .upstream.vocabulary import load_library

_OVER_A_LIMIT = "it is over max_body_bytes, or max_total_body_bytes was used up"


class HarmonyMiddleware:
    """Repairs the gpt-oss turns that `app` serves. All other traffic passes untouched.

    `options` are the fields of Settings. HARMONY_SSE_* variables fill in the rest, unless a
    whole `settings` object is given.
    """

    _load_library = staticmethod(load_library)

    def __init__(self, app: ASGIApp, settings: Settings | None = None, **options: Any) -> None:
        self.app = app
        self._problem: ValueError | None = None
        try:
            self.settings = Settings.of(settings, **options)
        except ValueError as problem:
            # `add_middleware` builds us inside the lifespan call, where servers take an exception for "no lifespan
            # support" and start all the same. There, a wrong setting has to be reported through the protocol.
            if not is_inner_layers(app):
                raise
            self._problem = problem
            self.settings = Settings()
        self._is_observing = self.settings.mode == "observe"
        in_effect = for_observing(self.settings) if self._is_observing else self.settings
        self._shared = Shared(app, in_effect, self._load_library)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_post = scope["type"] == "http" and scope["method"] == "POST"
        api = api_at(scope["path"], self.settings.paths) if is_post else None
        if self._problem:
            await _refuse_to_start(self._problem, scope, receive, send)
        elif api:
            with closing(Body(receive, self._shared.body_budget)) as body:
                await self._serve(api, body, scope, receive, send)
        else:
            if scope["type"] == "lifespan":
                self._shared.libraries.warm_up()
            await self.app(scope, receive, send)

    async def _serve(self, api: Api, body: Body, scope: Scope, receive: Receive, send: Send) -> None:
        request = None
        try:
            if not await body.read(scope, self.settings.max_body_bytes, may_be_other=bool(api.marks_at(scope["path"]))):
                return
            request = await read_request(self._shared, api, body, scope)
        except Exception as error:
            if failure := await self._refusal_for(error, api, body, scope):
                await Client(send, api).refuse(failure)
                return
        if request is None:
            await self.app(scope, body.replay, send)
        elif isinstance(request, int):
            await Client(send, api).respond_json(200, dumps({api.count_field: request}))
        elif self._is_observing:
            await Observer(request).watch(scope, body.replay, send)
        else:
            await Exchange(request, send).run(receive)

    async def _refusal_for(self, error: Exception, api: Api, body: Body, scope: Scope) -> Failure | None:
        """None where the request goes on unread."""
        reporter = self._shared.reporter
        failure = reporter.failure_of(error)
        # No limit of ours is for a request of another kind, nor its cost for one to another model.
        may_pass = isinstance(error, TooCostly) or (bool(api.marks_at(scope["path"])) and not body.is_whole)
        if not self._is_observing and (not may_pass or await claims_unread(self._shared, api, body, scope)):
            return replace(failure, status=413) if isinstance(error, LimitExceeded) else failure
        if isinstance(error, TooCostly) or not body.is_whole:
            why = error.why if isinstance(error, TooCostly) else _OVER_A_LIMIT
            reporter.count_unprotected("too_large")
            reporter.warn_once(f"a request went on unread, because {why}")
        return None


async def _refuse_to_start(problem: ValueError, scope: Scope, receive: Receive, send: Send) -> None:
    if scope["type"] == "lifespan":
        await receive()
        await send({"type": "lifespan.startup.failed", "message": f"harmony-sse: {problem}"})
    raise problem.with_traceback(None)  # or it would grow with each request
