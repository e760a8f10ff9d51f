"""Reads a request, decides whether it is claimed, and chooses the plan and the reply for it."""

from __future__ import annotations

from dataclasses import replace
from time import monotonic

import anyio.to_thread
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..asked import Asked
from ..chat.plan import ChatPlan
from ..chat.reply import ChatReply
from ..codec import Json, as_text, dumps, load_object
from ..errors import BadRequest, LimitExceeded, Refusal
from ..plan import Leg, Plan
from ..reply import Reply
from ..responses.bridge import BridgedReply
from ..responses.plan import ResponsesPlan
from ..responses.reply import ResponsesReply
from ..responses.to_chat import NeedsRoute, to_chat
from ..settings import REASONING_FIELDS, Settings
from .budget import RetryBudget
from .client import Client
from .discovery import MAX_WAIT, Discovery
from .exchange import BUG, Exchange, Shared
from .messages import header
from .reporter import Reporter

PATHS = ("/chat/completions", "/responses")
_FIELD_HEADER = "X-Harmony-Reasoning-Field"


class Intake:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        reporter = Reporter(settings)
        self.discovery = Discovery(app, settings, reporter)
        self._settings = settings
        self._shared = Shared(app, settings, self.discovery, RetryBudget(settings.retry_budget), reporter)

    async def serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = "responses" if scope["path"].endswith("/responses") else "chat/completions"
        body = _Body(receive)
        try:
            if not await body.read(scope, self._settings.max_body_bytes):
                return
            planned = await self._plan(body.data, scope, route)
        except Exception as error:
            if not isinstance(error, Refusal):
                self._shared.reporter.bug(error)
            if self._settings.mode == "repair":
                failure = error.failure if isinstance(error, Refusal) else BUG
                await Client(send).refuse(replace(failure, status=413) if isinstance(error, LimitExceeded) else failure)
                return
            planned = None
        if planned is None:
            await self._shared.app(scope, body.replay, send)
        else:
            await Exchange(self._shared, planned[0], scope, route, receive, send).run(planned[1])

    async def _plan(self, body: bytes, scope: Scope, route: str) -> tuple[Plan[Reply], Leg] | None:
        """None for a request that is not JSON, which is the upstream's to refuse."""
        settings, deadline = self._settings, monotonic() + MAX_WAIT
        bridging = route == "responses" and settings.responses == "bridge" and settings.mode == "repair"
        if (request := load_object(body)) is None:
            if bridging:
                raise BadRequest("body", "must be a JSON object")
            return None
        model = as_text(request.get("model"))
        if bridging and not model:
            raise BadRequest("model", "must be a model's name")
        served = await self.discovery.served(model, scope, route, deadline)
        matched = settings.claims(model, served.root)
        asked = Asked.of(request, matched=matched, reasoning_field=self._reasoning_field(scope, matched))
        if matched and asked.choices > settings.max_choices:
            raise LimitExceeded("the number of choices", f"max_choices={settings.max_choices}")
        chat: Json | None = None if route == "responses" else request
        needs_route_for = None
        if bridging and matched:
            try:
                chat = to_chat(request)
            except NeedsRoute as needs:
                needs_route_for = needs.field
        plan: Plan[Reply]
        if chat is None:
            plan = ResponsesPlan(body, ResponsesReply(asked, settings), needs_route_for)
            return plan, plan.first(request)
        library = await self.discovery.library(served, deadline) if matched else None
        if chat is request:
            plan = ChatPlan(body, ChatReply(asked, settings, served), served, library)
        else:
            reply = BridgedReply(replace(asked, stop_strings=bool(chat.get("stop"))), settings, served, request)
            plan = ChatPlan(dumps(chat), reply, served, library)
        return plan, await anyio.to_thread.run_sync(plan.first, chat) if plan.renders else plan.first(chat)

    def _reasoning_field(self, scope: Scope, matched: bool) -> str:
        wanted = header(scope["headers"], b"x-harmony-reasoning-field").decode("latin-1").strip().lower()
        if wanted in REASONING_FIELDS:
            return wanted
        if wanted and matched and self._settings.mode == "repair":
            raise BadRequest(_FIELD_HEADER, f"must be one of {', '.join(REASONING_FIELDS)}")
        return self._settings.reasoning_field


class _Body:
    """A request's body, which can be played again to the app."""

    __slots__ = ("_more", "_receive", "_replayed", "data")

    def __init__(self, receive: Receive) -> None:
        self.data = b""
        self._receive = receive
        self._more = True
        self._replayed = False

    async def read(self, scope: Scope, limit: int) -> bool:
        """False where the client left first."""
        declared = header(scope["headers"], b"content-length")
        size, parts = 0, []
        too_large = declared.isdigit() and (len(declared) > 18 or int(declared) > limit)
        while self._more and not too_large:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                return False
            parts.append(message.get("body", b""))
            size += len(parts[-1])
            self._more, too_large = message.get("more_body", False), size > limit
        self.data = b"".join(parts)
        if too_large:
            raise LimitExceeded("the request", f"max_body_bytes={limit}")
        return True

    async def replay(self) -> Message:
        if self._replayed or (self._more and not self.data):
            return await self._receive()
        self._replayed = True
        return {"type": "http.request", "body": self.data, "more_body": self._more}
