"""Draws from one exchange what holds for every client, and tells the operator what only they can mend."""

from __future__ import annotations

from ..engines import GENERIC
from ..request.refusals import NO_SUCH_ROUTE, Limitation
from ..request.upstream_request import COMPLETIONS, ShownPrompt, UpstreamRequest
from ..telemetry.reporter import Reporter
from ..upstream.calls import Scopes
from ..upstream.host import Host, Served
from ..upstream.limits import KnownLimits
from .request import Job

_NO_TOKENS = "{engine} returned no token ids, so text that its parser drops is lost"
_USE_COMPLETIONS = (
    ": set source=completions (--source completions, or HARMONY_SSE_SOURCE=completions), "
    "or, if the upstream is a gateway, move harmony-sse next to the engine"
)
_IN_A_GATEWAY = (
    "the upstream gives no token ids and has no /v1/completions, so most broken turns cannot be mended here. If it is "
    "a gateway, move harmony-sse next to the engine: run `harmony-sse serve` between the two, or mount it in the engine"
)
_FELL_BACK = (
    "{engine} answered {answer} on /v1/completions, so a request went to its chat route, whose parser can lose text; "
    "`harmony-sse doctor` shows the engine's reason"
)
_WITHHELD = (
    "the token ids held text that the reply left out. That was taken for a guardrail's doing, so the turn went out as "
    "it came. If no guardrail stands between harmony-sse and the engine, say so with engine={engine} "
    "(HARMONY_SSE_ENGINE={engine})"
)
_NO_PROMPT = (
    "{engine} did not show its prompt (it answered {status}), so a request had only its chat route, and no resume; "
    "if the upstream is a gateway, move harmony-sse next to the engine"
)


class Learner:
    __slots__ = ("_host", "_job", "_limitations", "_reporter", "_scopes")

    def __init__(self, job: Job, limitations: KnownLimits, reporter: Reporter, host: Host, scopes: Scopes) -> None:
        self._host = host
        self._scopes = scopes
        self._job = job
        self._limitations = limitations
        self._reporter = reporter

    def note_status(self, request: UpstreamRequest, status: int) -> None:
        """Call for every response."""
        target = self._job.target
        if request.context and request.route == COMPLETIONS and status == 200:
            self._limitations.learn_context(target, request.context)
        is_resume_without_ids = request.step == "resume" and not request.continues_ids
        if is_resume_without_ids and status in NO_SUCH_ROUTE:
            self._reporter.warn_once(_IN_A_GATEWAY)
        # A failure of our own choice counts only once the chat route has shown that the engine is up.
        if request.route == COMPLETIONS and not request.is_our_choice:
            self._note_route(Limitation.COMPLETIONS, status, has_worked=status == 200)
        elif request.completions_status is not None and status == 200:
            self._note_fallback(request.completions_status)
        elif request.question_status is not None and status == 200:
            self._note_no_prompt(request.question_status)

    def note_shown(self, question: UpstreamRequest, shown: ShownPrompt) -> None:
        if shown.has_ids:
            self._limitations.forget(self._job.target, Limitation.NO_IDS)
        if shown.prompt:
            self._note_route(Limitation.PROMPT, shown.status, has_worked=True)
        elif not question.is_our_choice:
            self._note_no_prompt(shown.status)

    def note_first_turn(self, request: UpstreamRequest) -> None:
        if request.limitation:
            self._limitations.learn(self._job.target, request.limitation)
        if request.is_our_choice and self._job.reply.generated:
            self._note_route(Limitation.COMPLETIONS, 200, has_worked=True)
        if request.hides_ids:
            self._note_tap(request, has_failed=self._job.reply.lacks_ids)
        if self._job.reply.has_withheld:
            self._reporter.count_unprotected("withheld")
            self._reporter.warn_once(_WITHHELD.format(engine=self._job.target.engine))
        self._note_protection(request)

    def note_failed_turn(self) -> None:
        """An engine that is not known may be a gateway too."""
        if self._job.plan.model.engine is GENERIC and self._lacks_completions:
            self._reporter.warn_once(_IN_A_GATEWAY)

    @property
    def _lacks_completions(self) -> bool:
        is_missing = self._host.served(self._scopes.beside(COMPLETIONS)) is Served.NOT
        return is_missing or Limitation.COMPLETIONS in self._job.plan.routing.limitations

    def _note_protection(self, request: UpstreamRequest) -> None:
        """Only a request that could have had a step says whether that is on."""
        routing = self._job.plan.routing
        name = routing.engine.name
        lacks_ids = self._job.reply.lacks_ids
        if routing.is_fit_for_tap:
            self._reporter.note_protection(name, "tap", is_on=request.tap is not None and not lacks_ids)
        if routing.is_fit_for_completions:
            self._reporter.note_protection(name, "resume", is_on=request.may_resume)
        if request.route == COMPLETIONS:
            return
        if lacks_ids:
            self._reporter.count_unprotected("no_token_ids")
        elif request.tap is None and routing.settings.tap and routing.engine.tap:
            lacks_library = routing.is_fit_for_tap and routing.engine.completions and not routing.has_library
            self._reporter.count_unprotected("no_vocabulary" if lacks_library else "no_tap")

    def _note_fallback(self, status: int) -> None:
        target = self._job.target
        answer = "with no output" if status == 200 else status
        self._reporter.warn_once(_FELL_BACK.format(engine=target.engine, answer=answer))
        if self._job.first.request.is_our_choice:
            self._note_route(Limitation.COMPLETIONS, status, has_worked=False)

    def _note_no_prompt(self, status: int) -> None:
        self._reporter.warn_once(_NO_PROMPT.format(engine=self._job.target.engine, status=status))
        self._note_route(Limitation.PROMPT, status, has_worked=False)

    def _note_route(self, route: Limitation, status: int, *, has_worked: bool) -> None:
        job = self._job
        if has_worked:
            self._limitations.note_success(job.target, route, job.caller.credentials)
        else:
            self._limitations.note_failure(job.target, route, job.caller.credentials, status)

    def _note_tap(self, request: UpstreamRequest, *, has_failed: bool) -> None:
        target = self._job.target
        routing = self._job.plan.routing
        if not has_failed or request.route == COMPLETIONS:
            return
        if routing.engine.completions and self._lacks_completions:
            self._reporter.warn_once(_IN_A_GATEWAY)
        elif routing.would_use_completions_without_ids:
            self._limitations.learn(target, Limitation.NO_IDS)
        elif routing.settings.source != "completions":
            cure = _USE_COMPLETIONS if routing.engine.completions else ""
            self._reporter.warn_once(_NO_TOKENS.format(engine=target.engine) + cure)
