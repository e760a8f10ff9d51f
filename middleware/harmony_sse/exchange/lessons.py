"""Remembers, for a while, what an upstream does not take from any client."""

from __future__ import annotations

from time import monotonic
from typing import NamedTuple

from ..request.refusals import Lesson
from .reporter import Reporter

_SECONDS = 600
_FAILURES_RUNNING = 3  # of a route, before it is left alone
_MAX_TARGETS = 1024
_MAX_NAME = 1024


class Target(NamedTuple):
    """One model of one engine. Nothing that is learnt of one is applied to another."""

    prefix: str
    route: str  # that its requests are written for
    engine: str
    model: str


class Lessons:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._until: dict[Target, dict[Lesson, float]] = {}
        self._failures: dict[Target, int] = {}

    def about(self, target: Target) -> frozenset[Lesson]:
        lessons = self._until.get(target)
        if not lessons:
            return frozenset()
        now = monotonic()
        for lesson in [lesson for lesson, until in lessons.items() if until <= now]:
            del lessons[lesson]
            self._reporter.change("%s at %s is no longer taken to refuse " + lesson.value, target.model, target.prefix)
        return frozenset(lessons)

    def learn(self, target: Target, lesson: Lesson) -> None:
        if lesson in self.about(target) or not _can_be_kept(target):
            return
        if target not in self._until and len(self._until) >= _MAX_TARGETS:
            del self._until[next(iter(self._until))]
        self._until.setdefault(target, {})[lesson] = monotonic() + _SECONDS
        message = f"%s at %s refuses {lesson.value} for {_SECONDS // 60} minutes"
        self._reporter.change(message, target.model, target.prefix)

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
        if len(self._failures) >= _MAX_TARGETS:
            del self._failures[next(iter(self._failures))]
        self._failures[target] = failures


def _is_failure_of_the_route(status: int) -> bool:
    return status in (0, 404, 405) or status >= 500  # 0: the app raised before it answered


def _can_be_kept(target: Target) -> bool:
    return len(target.model) + len(target.prefix) <= _MAX_NAME
