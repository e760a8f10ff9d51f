"""Remembers, for a while, what has proved to hold for every client of an upstream."""

from __future__ import annotations

import math
from dataclasses import replace
from time import monotonic
from typing import Any, NamedTuple

from ..models import Model
from ..reporting.reporter import Reporter
from ..request.refusals import Lesson

_SECONDS = 600
_LASTING = (Lesson.NO_IDS,)  # to learn it again could cost a turn
_FAILURES_RUNNING = 3  # of a route, before it is left alone
_MAX_TARGETS = 1024
_MAX_NAME = 1024


class Target(NamedTuple):
    """One model of one engine. Nothing that is learnt of one is applied to another."""

    prefix: str
    route: str  # that its requests are written for
    engine: str
    model: str


class _Context(NamedTuple):
    tokens: int
    until: float


class Lessons:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._until: dict[Target, dict[Lesson, float]] = {}
        self._failures: dict[Target, int] = {}
        self._contexts: dict[Target, _Context] = {}

    def about(self, target: Target) -> frozenset[Lesson]:
        lessons = self._until.get(target)
        if not lessons:
            return frozenset()
        now = monotonic()
        for lesson in [lesson for lesson, until in lessons.items() if until <= now]:
            del lessons[lesson]
            self._reporter.change("it no longer holds that %s at %s " + lesson.value, target.model, target.prefix)
        return frozenset(lessons)

    def corrected(self, target: Target, model: Model) -> Model:
        context = self._contexts.get(target)
        if context is None or context.until <= monotonic():
            return model
        return replace(model, context=min(model.context, context.tokens))

    def learn(self, target: Target, lesson: Lesson) -> None:
        if lesson in self.about(target) or not _can_be_kept(target):
            return
        _make_room(self._until, target)
        is_lasting = lesson in _LASTING
        self._until.setdefault(target, {})[lesson] = math.inf if is_lasting else monotonic() + _SECONDS
        how_long = "" if is_lasting else f" for {_SECONDS // 60} minutes"
        self._reporter.change(f"%s at %s {lesson.value}{how_long}", target.model, target.prefix)

    def doubt(self, target: Target, lesson: Lesson) -> None:
        """A lasting lesson may no longer hold, so it ends as any other does."""
        lessons = self._until.get(target, {})
        if lesson in lessons:
            lessons[lesson] = min(lessons[lesson], monotonic() + _SECONDS)

    def learn_context(self, target: Target, tokens: int) -> None:
        if not _can_be_kept(target):
            return
        known = self._contexts.get(target)
        if known is None or known.tokens != tokens:
            message = f"%s at %s takes at most {tokens} tokens, so no more are asked of /v1/completions"
            self._reporter.change(message, target.model, target.prefix)
        _make_room(self._contexts, target)
        self._contexts[target] = _Context(tokens, monotonic() + _SECONDS)

    def note_completions(self, target: Target, status: int) -> None:
        """A 400, 401 or 429 says something of one request or one client, and so nothing of the route."""
        if status == 200:
            self._failures.pop(target, None)
        elif _is_failure_of_the_route(status) and _can_be_kept(target):
            self._note_failure(target)

    def _note_failure(self, target: Target) -> None:
        failures = self._failures.pop(target, 0) + 1
        if failures >= _FAILURES_RUNNING:
            self.learn(target, Lesson.COMPLETIONS)
            return
        _make_room(self._failures, target)
        self._failures[target] = failures


def _make_room(known: dict[Target, Any], target: Target) -> None:
    if target not in known and len(known) >= _MAX_TARGETS:
        del known[next(iter(known))]


def _is_failure_of_the_route(status: int) -> bool:
    return status in (0, 404, 405) or status >= 500  # 0: the app raised before it answered


def _can_be_kept(target: Target) -> bool:
    return len(target.model) + len(target.prefix) <= _MAX_NAME
