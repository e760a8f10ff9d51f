"""Which requests of a client are ours, and a middleware for each origin that they go to."""

from __future__ import annotations

from typing import Any

from ..apis import api_at
from ..middleware import HarmonyMiddleware
from ..settings import Settings
from ..telemetry.reporter import Reporter
from .call import Upstream

_MAX_ORIGINS = 64
_SIGNED = "AWS4-"  # begins an `authorization` that holds a hash of the body
_NOT_REPAIRED = "a request went on unprotected, as its signature covers its body: use an API key"


class Origins:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._reporter = Reporter(settings)
        self._middlewares: dict[tuple[str, bytes], HarmonyMiddleware] = {}

    def may_claim(self, request: Any) -> bool:
        if request.method != "POST" or api_at(request.url.path, self._settings.paths) is None:
            return False
        if request.headers.get("authorization", "").startswith(_SIGNED):
            self._reporter.count_unprotected("signed")
            self._reporter.warn_once(_NOT_REPAIRED)
            return False
        return True

    def middleware_for(self, request: Any) -> HarmonyMiddleware:
        """Call on the event loop."""
        origin = (request.url.scheme, request.url.netloc)
        middleware = self._middlewares.pop(origin, None) or HarmonyMiddleware(Upstream(), self._settings)
        self._middlewares[origin] = middleware
        if len(self._middlewares) > _MAX_ORIGINS:
            del self._middlewares[next(iter(self._middlewares))]
        return middleware
