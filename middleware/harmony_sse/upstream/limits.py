"""What an upstream's responses show that it cannot do. That is kept for a while, and told to the operator.

One client's bad request must not change what others get. So a field counts as refused only if the refusal named it
alone, and the request then succeeded without it, and a limit on tokens only if a request that kept to it succeeded. A
route counts as missing after three 404 or 405 running. Three 5xx only rest it, for the credentials that got them.
"""

from __future__ import annotations

import math
from dataclasses import replace
from time import monotonic
from typing import Any, NamedTuple, TypeVar

from ..base.errors import NO_MARKERS
from ..engines import GENERIC, OLLAMA_CLOUD, Model, Tap, path_of
from ..request.refusals import NO_SUCH_ROUTE, Limitation
from ..request.routing import Routing
from ..request.upstream_request import ShownPrompt, UpstreamRequest
from ..stream.reply import Reply
from ..telemetry.reporter import Reporter

K = TypeVar("K")

_SECONDS = 600
_REST_SECONDS = 5
_ROUTES = (Limitation.COMPLETIONS, Limitation.PROMPT)
_LASTING = (Limitation.NO_IDS,)  # to learn it again could cost a turn
_FAILURES_RUNNING = 3  # of a route, before it is left alone
_MAX_TARGETS = 1024
_MAX_NAME = 1024

_MOVE = (
    "move harmony-sse next to the engine: give the gateway's HTTP client a HarmonyTransport, "
    "run `harmony-sse serve` between the two, or mount it in the engine"
)
_NO_TOKENS = "{engine} returned no token ids, so text that its parser drops is lost"
_USE_COMPLETIONS = (
    ": set source=completions (--source completions, or HARMONY_SSE_SOURCE=completions), "
    f"which skips any guardrail on the chat route, or, if the upstream is a gateway, {_MOVE}"
)
_IN_A_GATEWAY = (
    "the upstream gives no token ids and no resume, so most broken turns cannot be mended here. If it is a gateway, "
    f"{_MOVE}"
)
_FELL_BACK = (
    "{engine} answered {answer} on {route}, so a request went to its chat route, whose parser can lose text; "
    "`harmony-sse doctor` shows the engine's reason"
)
_WITHHELD = (
    "the token ids held text that the reply left out. That was taken for a guardrail's doing, so the turn went out as "
    "it came. If no guardrail stands between harmony-sse and the engine, say so with engine={engine} "
    "(HARMONY_SSE_ENGINE={engine})"
)
_NO_PROMPT = (
    "{engine} did not show its prompt (it answered {status}), so a request had only its chat route, and no resume; "
    f"if the upstream is a gateway, {_MOVE}"
)
_NO_TURN_START = (
    "{engine} showed a prompt that does not end where a turn begins, so a request had only its chat route, and no "
    "resume. That is as it should be for an answer to go on with; otherwise, look at the model's template"
)
_NO_MARKERS = "the raw output of {engine} has no markers, so its chat route is used, whose parser can lose text"
_IN_THE_CLOUD = "a cloud model of ollama has only its chat route, whose parser can lose text, and no resume"


class Target(NamedTuple):
    """One model of one engine, as one client reaches it. Nothing that is learnt of one model is applied to another."""

    prefix: str
    route: str  # that its requests are written for
    engine: str
    model: str
    credentials: bytes = b""  # a digest

    @property
    def for_all(self) -> Target:
        return Target(self.prefix, self.route, self.engine, self.model)


_Route = tuple[Target, Limitation]  # a route, by the limitation that would leave it alone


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

    def of(self, target: Target) -> frozenset[Limitation]:
        """What holds for every client, and the routes that rest for this one."""
        if not self._until and not self._rests:
            return frozenset()
        now = monotonic()
        resting = [route for route in _ROUTES if self._rests.get((target, route), 0) > now]
        return self._for_all(target).union(resting)

    def corrected(self, target: Target, model: Model) -> Model:
        context = self._contexts.get(target.for_all) if self._contexts else None
        if context is None or context.until <= monotonic():
            return model
        return replace(model, context=min(model.context, context.tokens))

    def note_status(self, target: Target, routing: Routing, request: UpstreamRequest, status: int) -> None:
        """Call for every response to a request for a turn."""
        if request.context and request.is_raw and status == 200:
            self._learn_context(target, request.context)
        is_resume_without_ids = request.step == "resume" and not (request.continues_ids or request.is_for_contract)
        if is_resume_without_ids and status in NO_SUCH_ROUTE:
            self._reporter.warn_once(_IN_A_GATEWAY)
        # A failure of our own choice counts only once the chat route has shown that the engine is up.
        if request.is_raw and not request.is_our_choice:
            self._note_route(target, Limitation.COMPLETIONS, status, has_worked=status == 200)
        elif request.completions_status is not None and status == 200:
            self._note_fallback(target, routing, request.completions_status)
        elif request.question_status is not None and status == 200:
            self._note_no_prompt(target, request.question_status)

    def note_shown_prompt(self, target: Target, question: UpstreamRequest, shown: ShownPrompt) -> None:
        if shown.has_ids:
            self._forget(target, Limitation.NO_IDS)
        if shown.text and not shown.prompt:
            self._reporter.warn_once(_NO_TURN_START.format(engine=target.engine))
        if shown.prompt or shown.text:
            self._note_route(target, Limitation.PROMPT, shown.status, has_worked=True)
        elif not question.is_our_choice:
            self._note_no_prompt(target, shown.status)

    def note_first_turn(self, target: Target, routing: Routing, request: UpstreamRequest, reply: Reply) -> None:
        if request.limitation:
            self._learn(target, request.limitation)
        if reply.generation.failure and reply.generation.failure.code == NO_MARKERS:
            self._rest(target, Limitation.COMPLETIONS, _SECONDS)
            self._reporter.warn_once(_NO_MARKERS.format(engine=target.engine))
        if routing.engine is OLLAMA_CLOUD:
            self._reporter.count_unprotected("no_tap")
            self._reporter.warn_once(_IN_THE_CLOUD)
        if request.is_our_choice and reply.generated:
            self._note_route(target, Limitation.COMPLETIONS, 200, has_worked=True)
        if request.hides_ids and not request.is_raw and reply.lacks_ids:
            self._note_no_ids(target, routing)
        if reply.has_withheld:
            self._reporter.count_unprotected("withheld")
            self._reporter.warn_once(_WITHHELD.format(engine=target.engine))
        self._note_protection(routing, request, lacks_ids=reply.lacks_ids)

    def note_failed_turn(self, routing: Routing) -> None:
        """An engine that is not known may be a gateway too."""
        if routing.engine is GENERIC and (_lacks_completions(routing) or routing.settings.source != "completions"):
            self._reporter.warn_once(_IN_A_GATEWAY)

    def _note_protection(self, routing: Routing, request: UpstreamRequest, *, lacks_ids: bool) -> None:
        """Only a request that could have had a step says whether that is on."""
        engine = routing.engine
        if routing.is_fit_for_tap:
            self._reporter.note_protection(engine.name, "tap", is_on=request.tap is not None and not lacks_ids)
        if routing.is_fit_for_completions:
            self._reporter.note_protection(engine.name, "resume", is_on=request.may_resume)
        if request.is_raw:
            return
        if lacks_ids:
            self._reporter.count_unprotected("no_token_ids")
        elif request.tap is None and routing.settings.tap and (engine.tap or engine.completions_tap is Tap.TEXT):
            lacks_library = routing.is_fit_for_tap and engine.needs_vocabulary and not routing.has_library
            self._reporter.count_unprotected("no_vocabulary" if lacks_library else "no_tap")

    def _note_no_ids(self, target: Target, routing: Routing) -> None:
        if routing.engine.completions and _lacks_completions(routing):
            self._reporter.warn_once(_IN_A_GATEWAY)
        elif routing.would_use_completions_without_ids:
            self._learn(target, Limitation.NO_IDS)
        elif routing.settings.source != "completions":
            cure = _USE_COMPLETIONS if routing.engine.completions else ""
            self._reporter.warn_once(_NO_TOKENS.format(engine=target.engine) + cure)

    def _note_fallback(self, target: Target, routing: Routing, status: int) -> None:
        if Limitation.COMPLETIONS in self.of(target):
            return  # the cause has been told
        answer = "with no output" if status == 200 else status
        self._reporter.warn_once(
            _FELL_BACK.format(engine=target.engine, answer=answer, route=path_of(routing.engine.raw_route))
        )
        if routing.settings.source == "auto":
            self._note_route(target, Limitation.COMPLETIONS, status, has_worked=False)

    def _note_no_prompt(self, target: Target, status: int) -> None:
        self._reporter.warn_once(_NO_PROMPT.format(engine=target.engine, status=status))
        self._note_route(target, Limitation.PROMPT, status, has_worked=False)

    def _note_route(self, target: Target, route: Limitation, status: int, *, has_worked: bool) -> None:
        """Only a route that is missing is so for every client. A 400, 401 or 429 says nothing of the route.

        The status is 0 where the app raised, and 200 where the answer was of no use.
        """
        if has_worked:
            self._failures.pop((target, route), None)
            self._failures.pop((target.for_all, route), None)
        elif status in NO_SUCH_ROUTE:
            if self._fails_again(target.for_all, route):
                self._learn(target, route)
        elif (status in (0, 200) or status >= 500) and self._fails_again(target, route):
            is_lasting = status == 200 and route is Limitation.PROMPT
            self._rest(target, route, _SECONDS if is_lasting else _REST_SECONDS)

    def _rest(self, target: Target, route: Limitation, seconds: float) -> None:
        if _can_be_kept(target):
            _make_room(self._rests, (target, route))
            self._rests[target, route] = monotonic() + seconds

    def _fails_again(self, target: Target, route: Limitation) -> bool:
        """Counts the failure. Returns whether that was one too many."""
        failures = self._failures.pop((target, route), 0) + 1
        if failures < _FAILURES_RUNNING and _can_be_kept(target):
            _make_room(self._failures, (target, route))
            self._failures[target, route] = failures
        return failures >= _FAILURES_RUNNING

    def _learn(self, target: Target, limitation: Limitation) -> None:
        if limitation in self._for_all(target) or not _can_be_kept(target):
            return
        _make_room(self._until, target.for_all)
        is_lasting = limitation in _LASTING
        self._until.setdefault(target.for_all, {})[limitation] = math.inf if is_lasting else monotonic() + _SECONDS
        how_long = "" if is_lasting else f" for {_SECONDS // 60} minutes"
        self._reporter.change(f"%s at %s {limitation.value}{how_long}", target.model, target.prefix)

    def _learn_context(self, target: Target, tokens: int) -> None:
        if not _can_be_kept(target):
            return
        known = self._contexts.get(target.for_all)
        if known is None or known.tokens != tokens:
            message = f"%s at %s takes at most {tokens} tokens, so no more are asked of /v1/completions"
            self._reporter.change(message, target.model, target.prefix)
        _make_room(self._contexts, target.for_all)
        self._contexts[target.for_all] = _Context(tokens, monotonic() + _SECONDS)

    def _forget(self, target: Target, limitation: Limitation) -> None:
        if self._until.get(target.for_all, {}).pop(limitation, None):
            self._reporter.change("it no longer holds that %s at %s " + limitation.value, target.model, target.prefix)

    def _for_all(self, target: Target) -> frozenset[Limitation]:
        limitations = self._until.get(target.for_all, {})
        now = monotonic()
        for expired in [limitation for limitation, until in limitations.items() if until <= now]:
            self._forget(target, expired)
        return frozenset(limitations)


def _lacks_completions(routing: Routing) -> bool:
    return not routing.mount.has_completions or Limitation.COMPLETIONS in routing.limitations


def _make_room(known: dict[K, Any], key: K) -> None:
    if key not in known and len(known) >= _MAX_TARGETS:
        del known[next(iter(known))]


def _can_be_kept(target: Target) -> bool:
    return len(target.model) + len(target.prefix) <= _MAX_NAME
