"""For a request to another model: its response is ours only if its first text opens with a Harmony marker."""

from __future__ import annotations

from collections.abc import Awaitable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..chat.pieces import read_choice
from ..codec import Json, as_objects, as_text, load_object
from ..errors import Refusal
from ..harmony.markers import HEADER_MARKERS, PATIENCE
from ..reply import Reply
from ..responses.writer import TEXT_DELTAS, text_of
from ..sse import Framer, data_of
from .attempt import Attempt
from .client import Client, is_event_stream
from .inflate import READABLE, Inflater
from .messages import header

_MAX_HELD = 1 << 20  # bytes; a stream with no text by then is left alone
_MAX_REMEMBERED = 1 << 16


class Gate:
    """Wraps the app for one attempt, which hears nothing unless the response is claimed."""

    def __init__(self, app: ASGIApp, attempt: Attempt, client: Client, reply: Reply) -> None:
        self._app, self._attempt, self._client, self._reply = app, attempt, client, reply
        self._onward: Send | None = None  # once it is decided
        self._start: Message = {}
        self._streams = False
        self._held = bytearray()
        self._passed = b""  # the first events that went out before anything was decided
        self._framer = Framer(_MAX_HELD)
        self._text = ""
        self._in_item = False
        attempt.passing = True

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
        if message["type"] == "http.response.start":
            await self._begin(message)
        elif message["type"] != "http.response.body":
            await self._let_pass(more=True)
            await self._client.send(message)
        else:
            data, more = bytes(message.get("body", b"")), bool(message.get("more_body"))
            self._held += data
            try:
                claimed = self._read_events(data) if self._streams else self._read_whole(more)
            except Refusal:
                claimed = False
            if claimed:
                await self._claim(more)
            elif claimed is False or not more:
                await self._let_pass(more)
            elif self._client.started and not (self._text or self._in_item or self._framer.buffer):
                await self._pass_textless()

    async def _begin(self, message: Message) -> None:
        headers = list(message.get("headers", ()))
        self._start, self._streams = {**message, "headers": headers}, is_event_stream(headers)
        readable = (
            not header(headers, b"content-encoding") if self._streams else b"json" in header(headers, b"content-type")
        )
        if message["status"] != 200 or not readable:
            await self._let_pass(more=True)
        elif self._streams and not header(headers, b"content-length"):
            await self._client.forward(self._start)

    def _read_events(self, data: bytes) -> bool | None:
        for event in self._framer.feed(data):
            if (claimed := self._read(data_of(event) or b"", whole=False)) is not None:
                return claimed
        return False if len(self._held) > _MAX_HELD else None

    def _read_whole(self, more: bool) -> bool | None:
        limit = self._reply.settings.max_body_bytes
        if more or len(self._held) > limit:
            return None if len(self._held) <= limit else False
        body = bytes(self._held)
        if header(self._start["headers"], b"content-encoding").lower() in READABLE:
            body = Inflater().feed(body, limit, "max_body_bytes")
        return bool(self._read(body, whole=True))

    def _read(self, data: bytes, whole: bool) -> bool | None:
        payload = load_object(data) or {}
        self._in_item |= payload.get("type") == "response.output_item.added"
        text = _first_text(payload, whole)
        self._text += (text or "")[:PATIENCE]
        opening = self._text.lstrip()
        if opening.startswith(HEADER_MARKERS):
            return True
        open_yet = text is not None and len(self._text) < PATIENCE
        return None if open_yet and any(marker.startswith(opening) for marker in HEADER_MARKERS) else False

    def _take_held(self, more: bool) -> Message:
        held, self._held = bytes(self._held), bytearray()
        return {"type": "http.response.body", "body": held, "more_body": more}

    async def _pass_textless(self) -> None:
        """Pass what would need no mending if the response were claimed, and can be remembered."""
        seen = self._passed + self._held
        if len(seen) <= _MAX_REMEMBERED and (b'"role"' in seen or b'"choices"' not in seen):
            self._passed = seen
            await self._client.forward(self._take_held(more=True))
        elif self._passed and self._held.startswith(b":") and b"data:" not in self._held:
            await self._client.forward(self._take_held(more=True))  # a ping need not be remembered

    async def _claim(self, more: bool) -> None:
        self._attempt.passing, self._onward = False, self._attempt.send
        await self._onward(self._start)
        if self._passed:
            self._reply.feed(self._passed)  # the client has these, and the reply has to know it
        await self._onward(self._take_held(more))

    async def _let_pass(self, more: bool) -> None:
        if self._onward:
            return
        self._onward = self._client.send
        if self._start and not self._client.started:
            await self._client.forward(self._start)
        if self._held or not more:
            await self._client.forward(self._take_held(more))


def _first_text(payload: Json, whole: bool) -> str | None:
    """The payload's text. None where it shows that the response is about something else."""
    if payload.get("type") in TEXT_DELTAS:
        return as_text(payload.get("delta"))
    if as_text(payload.get("type")).endswith((".delta", ".done")):
        return None
    for item in as_objects(payload.get("output")):
        return text_of(item)
    for choice in as_objects(payload.get("choices")):
        piece = read_choice(b"", payload, choice, intact=True, whole=whole)
        return piece.reasoning or piece.content or (None if piece.calls or piece.finish else "")
    return ""
