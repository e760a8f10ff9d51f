"""Remembers, for a while, what has proved to hold for every client of an upstream, and which routes rest for one."""

from __future__ import annotations

import math
from dataclasses import replace
from time import monotonic
from typing import Any, NamedTuple, TypeVar

from ..engines import Model
from ..request.refusals import NO_SUCH_ROUTE, Limitation
from ..telemetry.reporter import Reporter

K = TypeVar("K")

_SECONDS = 600
_REST_SECONDS = 5
_ROUTES = (Limitation.COMPLETIONS, Limitation.PROMPT)
_LASTING = (Limitation.NO_IDS,)  # to learn it again could cost a turn
_FAILURES_RUNNING = 3  # of a route, before it is left alone
_MAX_TARGETS = 1024
_MAX_NAME = 1024


class Target(NamedTuple):
    """One model of one engine. Nothing that is learnt of one is applied to another."""

    prefix: str
    route: str  # that its requests are written for
    engine: str
    model: str


class _Route(NamedTuple):
    target: Target
    limitation: Limitation
    credentials: bytes | None  # None for every client


class _Context(NamedTuple):
    tokens: int
    until: float


class KnownLimits:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._until: dict[Target, dict[Limitation, float]] = {}
        self._failures: dict[_Route, int] = {}
        self._rests: dict[_Route, float] = {}  # until when
        self._contexts: dict[Target, _Context] = {}

    def about(self, target: Target, credentials: bytes) -> frozenset[Limitation]:
        """What holds for every client, and the routes that rest for this one."""
        if not self._until and not self._rests:
            return frozenset()
        now = monotonic()
        resting = [
            limitation for limitation in _ROUTES if self._rests.get(_Route(target, limitation, credentials), 0) > now
        ]
        return self._shared(target).union(resting)

    def corrected(self, target: Target, model: Model) -> Model:
        context = self._contexts.get(target)
        if context is None or context.until <= monotonic():
            return model
        return replace(model, context=min(model.context, context.tokens))

    def learn(self, target: Target, limitation: Limitation) -> None:
        if limitation in self._shared(target) or not _can_be_kept(target):
            return
        _make_room(self._until, target)
        is_lasting = limitation in _LASTING
        self._until.setdefault(target, {})[limitation] = math.inf if is_lasting else monotonic() + _SECONDS
        how_long = "" if is_lasting else f" for {_SECONDS // 60} minutes"
        self._reporter.change(f"%s at %s {limitation.value}{how_long}", target.model, target.prefix)

    def forget(self, target: Target, limitation: Limitation) -> None:
        if self._until.get(target, {}).pop(limitation, None):
            self._reporter.change("it no longer holds that %s at %s " + limitation.value, target.model, target.prefix)

    def learn_context(self, target: Target, tokens: int) -> None:
        if not _can_be_kept(target):
            return
        known = self._contexts.get(target)
        if known is None or known.tokens != tokens:
            message = f"%s at %s takes at most {tokens} tokens, so no more are asked of /v1/completions"
            self._reporter.change(message, target.model, target.prefix)
        _make_room(self._contexts, target)
        self._contexts[target] = _Context(tokens, monotonic() + _SECONDS)

    def note_success(self, target: Target, route: Limitation, credentials: bytes) -> None:
        """`route` is the lesson that would leave it alone."""
        self._failures.pop(_Route(target, route, credentials), None)
        self._failures.pop(_Route(target, route, None), None)

    def note_failure(self, target: Target, route: Limitation, credentials: bytes, status: int) -> None:
        """Only a route that is missing is so for every client. A 400, 401 or 429 says nothing of the route.

        The status is 0 where the app raised, and 200 where the answer was of no use.
        """
        if status in NO_SUCH_ROUTE:
            if self._fails_again(_Route(target, route, None)):
                self.learn(target, route)
        elif status in (0, 200) or status >= 500:
            own = _Route(target, route, credentials)
            if self._fails_again(own):
                is_lasting = status == 200 and route is Limitation.PROMPT
                _make_room(self._rests, own)
                self._rests[own] = monotonic() + (_SECONDS if is_lasting else _REST_SECONDS)

    def _fails_again(self, route: _Route) -> bool:
        """Counts the failure. Returns whether that was one too many."""
        failures = self._failures.pop(route, 0) + 1
        if failures < _FAILURES_RUNNING and _can_be_kept(route.target):
            _make_room(self._failures, route)
            self._failures[route] = failures
        return failures >= _FAILURES_RUNNING

    def _shared(self, target: Target) -> frozenset[Limitation]:
        limitations = self._until.get(target, {})
        now = monotonic()
        for limitation in [limitation for limitation, until in limitations.items() if until <= now]:
            self.forget(target, limitation)
        return frozenset(limitations)


def _make_room(known: dict[K, Any], key: K) -> None:
    if key not in known and len(known) >= _MAX_TARGETS:
        del known[next(iter(known))]


def _can_be_kept(target: Target) -> bool:
    return len(target.model) + len(target.prefix) <= _MAX_NAME
