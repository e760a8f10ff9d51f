"""What the wrapped app is: its engine, its model aliases, and what it has refused."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from time import monotonic

import anyio
from starlette.types import ASGIApp, Scope

from ..codec import load_object
from ..engines import ENGINES, GENERIC, Served, models_in
from ..harmony.prompt import Library
from ..plan import NO_SUCH_ROUTE
from ..settings import Settings
from .background import Background
from .library import Loader, is_local
from .messages import ABOUT_BODY, fetch, sibling, without
from .reporter import Reporter

MAX_WAIT = 2.0  # seconds, for the look-up and the vocabulary together
_QUICK = 0.25  # a look-up that fails more slowly than this is not waited for again
_LOOK_UP_SECONDS = 10.0
_REFRESH_SECONDS = 300.0
_REFUSAL_SECONDS = 600.0
_MAX_REFUSALS = 1024
_MAX_LIST_BYTES = 16 << 20


class Discovery:
    def __init__(self, app: ASGIApp, settings: Settings, reporter: Reporter) -> None:
        self._app = app
        self._settings = settings
        self._reporter = reporter
        self._named = ENGINES.get(settings.engine)
        self._models: dict[str, Served] | None = {} if self._named is GENERIC else None
        self._others = Served(self._named or GENERIC)  # for a model that is not listed
        self._stale_at = float("inf") if self._named is GENERIC else 0.0
        self._looking: anyio.Event | None = None
        self._patient = True
        self._refusals: dict[tuple[str, str], float] = {}
        self.loader = Loader()
        self._loader_deadline: float | None = None

    def warm_up(self) -> None:
        """Loading the vocabulary holds the GIL for a moment, which is best spent before any stream is open."""
        if self._wants_library(self._named is None or self._named.completions) and is_local():
            self.loader.start()

    async def served(self, model: str, scope: Scope, route: str, deadline: float) -> Served:
        if monotonic() >= self._stale_at:
            await self._refresh(scope, route, deadline)
        served = self._models.get(model, self._others) if self._models else self._others
        if not self._refusals:
            return served
        now = monotonic()
        self._refusals = {key: until for key, until in self._refusals.items() if until > now}
        return replace(served, refused=frozenset(what for name, what in self._refusals if name == model))

    def remember_refusal(self, model: str, what: str) -> None:
        if len(self._refusals) < _MAX_REFUSALS and len(model) <= 1024:
            self._refusals[model, what] = monotonic() + _REFUSAL_SECONDS

    async def library(self, served: Served, deadline: float) -> Library | None:
        loader = self.loader
        if not self._wants_library(served.engine.completions):
            return None
        loader.start()
        self._loader_deadline = self._loader_deadline or deadline
        while not loader.finished.is_set() and monotonic() < self._loader_deadline:
            await anyio.sleep(0.01)
        if loader.problem:
            self._reporter.warn_once(f"tap and resume are off, because {loader.problem}")
        return loader.library

    def _wants_library(self, engine_can_use_it: bool) -> bool:
        settings = self._settings
        recovers = engine_can_use_it and (settings.tap or settings.resume)
        return settings.mode == "repair" and (recovers or settings.source == "completions")

    async def _refresh(self, scope: Scope, route: str, deadline: float) -> None:
        waits = self._models is None and self._patient
        with anyio.move_on_after(deadline - monotonic()) as timer:
            if waits and self._looking:
                await self._looking.wait()
            # Another client's look-up may have been refused where this client's will not be.
            if monotonic() >= self._stale_at and (waits or not self._looking):
                finished = self._looking = anyio.Event()
                Background(partial(self._look_up, _models_scope(scope, route), finished))
                if waits and self._patient:
                    await finished.wait()
        self._patient &= not timer.cancelled_caught

    async def _look_up(self, scope: Scope, finished: anyio.Event) -> None:
        began, status = monotonic(), 500
        try:
            with anyio.move_on_after(_LOOK_UP_SECONDS):
                status, body = await fetch(self._app, scope, b"", _MAX_LIST_BYTES)
                self._learn(status, body)
        except Exception:  # a failed look-up never fails a request
            pass
        finally:
            self._patient &= status < 500 or monotonic() - began < _QUICK
            self._looking = None if self._looking is finished else self._looking
            finished.set()

    def _learn(self, status: int, body: bytes) -> None:
        listing = load_object(body) if status == 200 else None
        models = models_in(listing or {}, self._named)
        # These say nothing lasting: the key was wrong, or the engine is not up yet.
        if status not in (200, *NO_SUCH_ROUTE) or (listing and "data" in listing and not models):
            return
        self._models, self._stale_at = models, monotonic() + _REFRESH_SECONDS
        engines = {served.engine.name for served in models.values()}
        # llama.cpp serves its one model under any name.
        self._others = (
            replace(next(iter(models.values())), root="") if len(engines) == 1 else Served(self._named or GENERIC)
        )


def _models_scope(scope: Scope, route: str) -> Scope:
    headers = without(scope["headers"], b"content-type", b"accept", b"accept-encoding", *ABOUT_BODY)
    return {
        **sibling(scope, route, "models"),
        "method": "GET",
        "headers": headers,
        "state": dict(scope.get("state", {})),
    }
