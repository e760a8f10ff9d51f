"""Reads a request, decides whether it is claimed, and chooses the plan and the reply for it."""

from __future__ import annotations

from dataclasses import replace
from time import monotonic
from typing import NamedTuple

from starlette.types import ASGIApp, Receive, Scope, Send

from ..base.codec import Json, as_text, dumps
from ..base.errors import BadRequest, LimitExceeded, Refusal
from ..engines import Served
from ..pipeline.reply import Reply
from ..request.options import Asked
from ..request.plan import Plan, Prepared
from ..request.refusals import Lesson
from ..settings import REASONING_FIELDS, Settings
from ..wires.chat.plan import ChatPlan
from ..wires.chat.reply import ChatReply
from ..wires.responses.bridge import BridgedReply
from ..wires.responses.plan import ResponsesPlan
from ..wires.responses.reply import ResponsesReply
from ..wires.responses.to_chat import NeedsRoute, to_chat
from .background import in_thread
from .body import Body, TooCostly
from .budget import RetryBudget
from .client import Client
from .discovery import MAX_WAIT, Discovery
from .exchange import BUG, Exchange, Shared
from .lessons import Lessons, Target
from .library import Libraries
from .messages import header
from .observer import Observer
from .reporter import Reporter

PATHS = ("/chat/completions", "/responses")
_FIELD_HEADER = "X-Harmony-Reasoning-Field"
_LARGE = 256 << 10  # bytes; a larger request is worked on in a thread


class _Planned(NamedTuple):
    plan: Plan[Reply]
    first: Prepared
    target: Target


class Intake:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        reporter = Reporter(settings)
        self.libraries = Libraries(settings, reporter)
        self._settings = settings
        self._discovery = Discovery(app, settings, reporter)
        self._shared = Shared(app, settings, Lessons(reporter), RetryBudget(settings.retry_budget), reporter)

    async def serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        shared = self._shared
        body = Body(receive)
        planned = None
        try:
            if not await body.read(scope, self._settings.max_body_bytes):
                return
            planned = await self._plan(body, scope)
        except TooCostly as reason:
            shared.reporter.warn_once(f"a request went on unprotected, because {reason}")
        except Exception as error:
            if not isinstance(error, Refusal):
                shared.reporter.bug(error)
            if self._settings.mode == "repair":
                failure = error.failure if isinstance(error, Refusal) else BUG
                await Client(send).refuse(replace(failure, status=413) if isinstance(error, LimitExceeded) else failure)
                return
        if planned is None:
            await shared.app(scope, body.replay, send)
        elif self._settings.mode == "observe":
            observer = Observer(planned.plan.reply, planned.first.leg, shared.reporter)
            await observer.watch(shared.app, scope, body.replay, send)
        else:
            await Exchange(shared, planned.plan, planned.target, scope, send).run(planned.first, receive)

    async def _plan(self, body: Body, scope: Scope) -> _Planned | None:
        """None for a request that is not JSON, which is the upstream's to refuse."""
        settings = self._settings
        deadline = monotonic() + MAX_WAIT
        route = "responses" if scope["path"].endswith("/responses") else "chat/completions"
        is_large = len(body.data) > _LARGE
        request = await in_thread(body.parse) if is_large else body.parse()
        if self._bridges(route):
            _check_bridgeable(request)
        if request is None:
            return None
        model = as_text(request.get("model"))
        served = await self._discovery.served(model, scope, route, deadline)
        matched = settings.claims(model, served.root)
        target = Target(scope["path"].removesuffix(route), served.engine.name, model)
        lessons = self._shared.lessons.about(target)
        asked = Asked.of(request, matched=matched, reasoning_field=self._reasoning_field(scope, matched))
        if matched and asked.choices > settings.max_choices:
            raise LimitExceeded("the number of choices", f"max_choices={settings.max_choices}")
        plan: Plan[Reply]
        if route == "responses":
            plan, request = await self._responses_plan(body.data, request, asked, served, lessons, deadline)
        else:
            library = await self.libraries.library(served.engine, deadline) if matched else None
            plan = ChatPlan(body.data, ChatReply(asked, settings, served), lessons, served, library)
        first = await in_thread(plan.first, request) if is_large or plan.is_slow(request) else plan.first(request)
        return _Planned(plan, first, target)

    async def _responses_plan(
        self, body: bytes, request: Json, asked: Asked, served: Served, lessons: frozenset[Lesson], deadline: float
    ) -> tuple[Plan[Reply], Json]:
        """The plan, and the request that it starts from."""
        settings = self._settings
        if not (self._bridges("responses") and asked.matched):
            return ResponsesPlan(body, ResponsesReply(asked, settings), lessons), request
        try:
            chat = await in_thread(to_chat, request) if len(body) > _LARGE else to_chat(request)
        except NeedsRoute as needs:
            return ResponsesPlan(body, ResponsesReply(asked, settings), lessons, needs.field), request
        library = await self.libraries.library(served.engine, deadline)
        reply = BridgedReply(replace(asked, stop_strings=bool(chat.get("stop"))), settings, served, request)
        return ChatPlan(dumps(chat), reply, lessons, served, library), chat

    def _bridges(self, route: str) -> bool:
        return route == "responses" and self._settings.responses == "bridge" and self._settings.mode == "repair"

    def _reasoning_field(self, scope: Scope, matched: bool) -> str:
        wanted = header(scope["headers"], b"x-harmony-reasoning-field").decode("latin-1").strip().lower()
        if wanted in REASONING_FIELDS:
            return wanted
        if wanted and matched and self._settings.mode == "repair":
            raise BadRequest(_FIELD_HEADER, f"must be one of {', '.join(REASONING_FIELDS)}")
        return self._settings.reasoning_field


def _check_bridgeable(request: Json | None) -> None:
    if request is None:
        raise BadRequest("body", "must be a JSON object")
    if not as_text(request.get("model")):
        raise BadRequest("model", "must be a model's name")
