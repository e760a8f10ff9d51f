"""Passes another model's response to the client as it is, unless the sniffer finds that it is ours."""

from __future__ import annotations

from collections.abc import Awaitable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..pipeline.reply import Reply
from .attempt import Attempt
from .client import Client
from .messages import header
from .sniffer import Owner, Sniffer

_MAX_REMEMBERED = 1 << 16


class PassThrough:
    """Wraps the app for one attempt, which hears nothing unless the response is claimed."""

    def __init__(self, app: ASGIApp, attempt: Attempt, client: Client, reply: Reply, sniffer: Sniffer) -> None:
        self._app = app
        self._attempt = attempt
        self._client = client
        self._reply = reply
        self._sniffer = sniffer
        self._onward: Send | None = None  # once it is decided
        self._passed = b""  # the first events, which went out before anything was decided
        attempt.let_pass()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, self._send)
        except Exception:
            await self._let_pass(more=True)
            raise
        await self._let_pass(more=True)

    def _send(self, message: Message) -> Awaitable[None]:
        return self._onward(message) if self._onward else self._decide(message)

    async def _decide(self, message: Message) -> None:
        is_start = message["type"] == "http.response.start"
        if not is_start and message["type"] != "http.response.body":
            await self._let_pass(more=True)
            await self._client.send(message)
            return
        more = is_start or bool(message.get("more_body"))
        owner = self._sniffer.read(message)
        if owner is Owner.OURS:
            await self._claim(more=more)
        elif owner is Owner.NOT_OURS:
            await self._let_pass(more=more)
        elif is_start:
            await self._pass_start()
        elif self._client.started and self._sniffer.holds_only_textless_events:
            await self._pass_textless()

    async def _pass_start(self) -> None:
        start = self._sniffer.start
        if self._sniffer.is_stream and not header(start["headers"], b"content-length"):
            await self._client.forward(start)

    async def _pass_textless(self) -> None:
        """Pass what would need no mending if the response were claimed, and can be remembered."""
        held = self._sniffer.held
        seen = self._passed + held
        is_ping = held.startswith(b":") and b"data:" not in held  # it need not be remembered
        if self._sniffer.may_pass and len(seen) <= _MAX_REMEMBERED:
            self._passed = seen
        elif not (is_ping and self._passed):
            return
        await self._client.forward(self._sniffer.take_held(more=True))

    async def _claim(self, *, more: bool) -> None:
        self._attempt.claim()
        self._onward = self._attempt.send
        await self._onward(self._sniffer.start)
        if self._passed:
            self._reply.feed(self._passed)  # the client has these, and the reply has to know it
        await self._onward(self._sniffer.take_held(more=more))

    async def _let_pass(self, *, more: bool) -> None:
        if self._onward:
            return
        self._onward = self._client.send
        if self._sniffer.start and not self._client.started:
            await self._client.forward(self._sniffer.start)
        if self._sniffer.held or not more:
            await self._client.forward(self._sniffer.take_held(more=more))
