"""The ASGI entry point: settings, start-up, and which traffic is ours."""

from __future__ import annotations

import traceback
from dataclasses import replace
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send

from .apis import api_at
from .asgi.dispatch import Dispatcher
from .settings import Settings


class HarmonyMiddleware:
    """Repairs the gpt-oss turns that `app` serves. All other traffic passes untouched.

    `options` are the fields of Settings. HARMONY_SSE_* variables fill in the rest, unless a
    whole `settings` object is given.
    """

    def __init__(self, app: ASGIApp, settings: Settings | None = None, **options: Any) -> None:
        self.app = app
        self._problem: ValueError | None = None
        is_added = _built_by_starlette()
        try:
            self.settings = replace(settings, **options) if settings else Settings.load(**options)
        except ValueError as problem:
            if not is_added:
                raise
            self._problem = problem
            self.settings = Settings()
        self._dispatcher = Dispatcher(app, self.settings, is_added=is_added)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_post = scope["type"] == "http" and scope["method"] == "POST"
        api = api_at(scope["path"], self.settings.paths) if is_post else None
        if self._problem:
            await self._refuse_to_start(self._problem, scope, receive, send)
        elif api:
            await self._dispatcher.serve(api, scope, receive, send)
        else:
            if scope["type"] == "lifespan":
                self._dispatcher.assembly.libraries.warm_up()
            await self.app(scope, receive, send)

    @staticmethod
    async def _refuse_to_start(problem: ValueError, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await receive()
            await send({"type": "lifespan.startup.failed", "message": f"harmony-sse: {problem}"})
        raise problem.with_traceback(None)  # or it would grow with each request


def _built_by_starlette() -> bool:
    """`add_middleware` builds us inside the lifespan call, where servers take an exception for "no lifespan
    support" and start all the same. There, a wrong setting has to be reported through the protocol."""
    return any(frame.f_code.co_name == "build_middleware_stack" for frame, _ in traceback.walk_stack(None))
