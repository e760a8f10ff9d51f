"""Draws from one exchange what holds for every client, and tells the operator what only they can mend."""

from __future__ import annotations

from ..request.refusals import Lesson
from ..request.upstream_request import COMPLETIONS, UpstreamRequest
from .assembly import Job
from .lessons import Lessons
from .reporter import Reporter

_NO_TOKENS = "{engine} returned no token ids, so text that its parser drops is lost"
_USE_COMPLETIONS = ": set source=completions (--source completions, or HARMONY_SSE_SOURCE=completions)"
_FELL_BACK = (
    "{engine} answered {answer} on /v1/completions, so a request went to its chat route, whose parser can lose text; "
    "`harmony-sse doctor` shows the engine's reason"
)


class Learner:
    __slots__ = ("_job", "_lessons", "_reporter")

    def __init__(self, job: Job, lessons: Lessons, reporter: Reporter) -> None:
        self._job = job
        self._lessons = lessons
        self._reporter = reporter

    def note_status(self, request: UpstreamRequest, status: int) -> None:
        """Call for every response."""
        target = self._job.target
        if request.context and request.route == COMPLETIONS and status == 200:
            self._lessons.learn_context(target, request.context)
        # A failure of our own choice counts only once the chat route has shown that the engine is up.
        if request.route == COMPLETIONS and not request.is_our_choice:
            self._lessons.note_completions(target, status)
        elif request.completions_status is not None and status == 200:
            self._note_fallback(request.completions_status)

    def note_first_turn(self, request: UpstreamRequest) -> None:
        if request.lesson:
            self._lessons.learn(self._job.target, request.lesson)
        if request.is_our_choice and self._job.reply.generated:
            self._lessons.note_completions(self._job.target, 200)
        if request.hides_ids:
            self._note_tap(request, has_failed=self._job.reply.lacks_ids)

    def _note_fallback(self, status: int) -> None:
        target = self._job.target
        answer = "with no output" if status == 200 else status
        self._reporter.warn_once(_FELL_BACK.format(engine=target.engine, answer=answer))
        if self._job.first.request.is_our_choice:
            self._lessons.note_completions(target, 500 if status == 200 else status)

    def _note_tap(self, request: UpstreamRequest, *, has_failed: bool) -> None:
        target = self._job.target
        ways = self._job.plan.ways
        if not has_failed and self._job.reply.generated:
            self._lessons.doubt(target, Lesson.NO_IDS)
        if not has_failed or request.route == COMPLETIONS:
            return
        if ways.would_use_completions_without_ids:
            self._lessons.learn(target, Lesson.NO_IDS)
        elif ways.settings.source != "completions":
            cure = _USE_COMPLETIONS if ways.engine.completions else ""
            self._reporter.warn_once(_NO_TOKENS.format(engine=target.engine) + cure)
