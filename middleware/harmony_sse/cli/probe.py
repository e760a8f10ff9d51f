"""Sends requests to an engine through the real middleware, and keeps what went between the two."""

from __future__ import annotations

import asyncio
import ssl
from dataclasses import dataclass
from typing import Self

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..apis.chat import ids, question
from ..base.codec import Json, as_objects, as_text, dumps, load_object
from ..base.errors import SLOW, OwnFailure
from ..base.http import with_json_body
from ..base.sse import payloads_in
from ..engines import path_of
from ..harmony.markers import CHANNEL, ID_OF, MARKER
from ..middleware import HarmonyMiddleware
from ..proxy.relay import Relay
from ..settings import Settings
from ..upstream.calls import QUESTION, REPEAT, fetch, local_scope
from ..upstream.host import Forwarder
from .display import Seen, assemble
from .pasted.ollama import as_chunk

MAX_ANSWER = 16 << 20
_NO_ANSWER = {"choices": [{"index": 0, "message": {"role": "assistant"}, "finish_reason": "stop"}]}


class Connection:
    """For small requests from a command to an engine, through the relay that the proxy uses."""

    def __init__(self, url: str, api_key: str | None, timeout: float, tls: ssl.SSLContext | None = None) -> None:
        self.relay = Relay(url, timeout, timeout, tls=tls)
        self._timeout = timeout
        self._headers = [(b"authorization", f"Bearer {api_key.strip()}".encode())] if api_key else []

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.relay.close()

    async def ask(self, route: str) -> tuple[int, Json]:
        """The status and the JSON answer of a GET."""
        status, answer = await self.call(self.relay, route)
        return status, load_object(answer) or {}

    async def call(self, app: ASGIApp, route: str, request: Json | None = None) -> tuple[int, bytes]:
        """`app` is the relay, or stands before it."""
        path = path_of(route)
        if request:
            body = dumps(request)
            scope = local_scope("POST", path, with_json_body(self._headers, len(body)))
        else:
            body = b""
            scope = local_scope("GET", path, self._headers)
        try:
            async with asyncio.timeout(self._timeout):
                return await fetch(app, scope, body, MAX_ANSWER)
        except TimeoutError:
            failure = SLOW
        except OwnFailure as own:
            failure = own.failure
        return failure.status, dumps(failure.body())


class EngineReply:
    """The engine's answer to one request."""

    def __init__(self, scope: Scope) -> None:
        self.is_chat = scope["path"].endswith("/chat/completions")
        self.is_question = scope.get(REPEAT) == QUESTION
        self.status = 0
        self.body = b""

    def note(self, message: Message) -> None:
        self.status = message.get("status", self.status)
        if len(self.body) < MAX_ANSWER:
            self.body += message.get("body", b"")

    @property
    def seen(self) -> Seen:
        return assemble(self.body)

    @property
    def has_tokens(self) -> bool:
        """Whether the ids of a header came."""
        return any(ID_OF[CHANNEL] in ids.take_ids(payload, choice, hide=False) for payload, choice in self._choices())

    @property
    def has_markers(self) -> bool:
        """For a raw route."""
        text = "".join(as_text(choice.get("text")) for _, choice in self._choices())
        return self.has_tokens or MARKER.search(text) is not None

    def _choices(self) -> list[tuple[Json, Json]]:
        payloads = map(as_chunk, payloads_in(self.body))
        return [(payload, choice) for payload in payloads for choice in as_objects(payload.get("choices"))]


@dataclass(frozen=True)
class ProbeResult:
    status: int
    body: bytes  # as the client gets it
    replies: list[EngineReply]
    question: EngineReply | None = None  # for the prompt, where the chat route then had to serve the request

    @property
    def seen(self) -> Seen:
        return assemble(self.body)

    @property
    def turn(self) -> EngineReply:
        """The reply that gave the first turn."""
        return next((reply for reply in self.replies if reply.status == 200 and not reply.seen.error), self.replies[-1])


class Probe:
    def __init__(self, upstream: Connection, settings: Settings) -> None:
        self._upstream = upstream
        self._listener = _Listener(upstream)
        self._middleware = HarmonyMiddleware(self._listener, settings)

    async def ask(self, request: Json, *, fail_first: bool = False) -> ProbeResult:
        """`fail_first`: the first turn is not the engine's, and has no answer."""
        replies = self._listener.begin(fail_first=fail_first)
        status, body = await self._upstream.call(self._middleware, "chat/completions", request)
        generations = [reply for reply in replies if not reply.is_question]
        was_in_vain = len(replies) > 1 and replies[0].is_question and replies[1].is_chat
        was_in_vain = was_in_vain and not question.shown_in(replies[0].body).text
        return ProbeResult(status, body, generations, replies[0] if was_in_vain else None)


class _Listener(Forwarder):
    def __init__(self, upstream: Connection) -> None:
        self._relay = upstream.relay
        self._replies: list[EngineReply] = []
        self._fails_next = False

    def begin(self, *, fail_first: bool) -> list[EngineReply]:
        self._replies = []
        self._fails_next = fail_first
        return self._replies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST":
            await self._relay(scope, receive, send)
        elif self._fails_next and scope.get(REPEAT) != QUESTION:
            self._fails_next = False
            await send({"type": "http.response.start", "status": 200, "headers": []})
            await send({"type": "http.response.body", "body": dumps(_NO_ANSWER)})
        else:
            await self._record(scope, receive, send)

    async def _record(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = EngineReply(scope)
        self._replies.append(reply)

        async def noting_send(message: Message) -> None:
            reply.note(message)
            await send(message)

        await self._relay(scope, receive, noting_send)
