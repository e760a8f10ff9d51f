"""For a request to another model: its response is ours only if its first text opens with a Harmony marker."""

from __future__ import annotations

from collections.abc import Awaitable
from enum import Enum, auto

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..apis.api import Peeker
from ..base.codec import load_object
from ..base.errors import OwnFailure
from ..base.http import NDJSON, READABLE, Inflater, has_type, header
from ..base.ndjson import LineFramer
from ..base.sse import Framer, data_of
from ..harmony.markers import HEADER_MARKERS, PATIENCE
from ..request.refusals import NO_SUCH_ROUTE
from ..telemetry.metrics import Unprotected
from .client import Client
from .response import Response

_MAX_HELD = 1 << 20  # bytes; a stream with no text by then is left alone
_MAX_REMEMBERED = 1 << 16


class Owner(Enum):
    UNKNOWN = auto()
    OURS = auto()
    NOT_OURS = auto()


class Sniffer:
    """Holds the response until it is known whose it is."""

    reason: Unprotected = "not_claimed"  # if it passes

    def __init__(self, peeker: Peeker, stream_type: bytes, max_body_bytes: int) -> None:
        self._stream_type = stream_type
        self.start: Message = {}
        self.is_stream = False
        self.has_claimed = False
        self.has_declined = False
        self.held = bytearray()
        self._max_body_bytes = max_body_bytes
        self._framer = (LineFramer if stream_type == NDJSON else Framer)(_MAX_HELD)
        self._text = ""
        self._peeker = peeker

    @property
    def holds_only_textless_events(self) -> bool:
        return self.is_stream and not self._text and not self._framer.buffer

    @property
    def may_pass(self) -> bool:
        """Whether those would need no mending if the response were claimed."""
        return self._peeker.may_pass

    def read(self, message: Message) -> Owner:
        owner = self._read(message)
        self.has_claimed = owner is Owner.OURS
        self.has_declined = owner is Owner.NOT_OURS
        return owner

    def take_held(self, *, more: bool) -> Message:
        held = bytes(self.held)
        self.held = bytearray()
        return {"type": "http.response.body", "body": held, "more_body": more}

    def _read(self, message: Message) -> Owner:
        if message["type"] == "http.response.start":
            return self._start(message)
        data = bytes(message.get("body", b""))
        more = bool(message.get("more_body"))
        self.held += data
        try:
            owner = self._read_events(data) if self.is_stream else self._read_whole(more)
        except OwnFailure:
            return Owner.NOT_OURS
        return Owner.NOT_OURS if owner is Owner.UNKNOWN and not more else owner

    def _start(self, message: Message) -> Owner:
        headers = list(message.get("headers", ()))
        self.start = {**message, "headers": headers}
        self.is_stream = has_type(headers, self._stream_type)
        if self.is_stream:
            is_readable = not header(headers, b"content-encoding")
        else:
            is_readable = b"json" in header(headers, b"content-type") and not has_type(headers, NDJSON)
        return Owner.UNKNOWN if message["status"] == 200 and is_readable else Owner.NOT_OURS

    def _read_events(self, data: bytes) -> Owner:
        for event in self._framer.feed(data):
            owner = self._read_payload(event if self._stream_type == NDJSON else data_of(event) or b"", whole=False)
            if owner is not Owner.UNKNOWN:
                return owner
        return Owner.NOT_OURS if len(self.held) > _MAX_HELD else Owner.UNKNOWN

    def _read_whole(self, more: bool) -> Owner:
        if len(self.held) > self._max_body_bytes:
            return Owner.NOT_OURS
        if more:
            return Owner.UNKNOWN
        body = bytes(self.held)
        if header(self.start["headers"], b"content-encoding").lower() in READABLE:
            body = Inflater().feed(body, self._max_body_bytes, "max_body_bytes")
        return self._read_payload(body, whole=True)

    def _read_payload(self, data: bytes, *, whole: bool) -> Owner:
        text = self._peeker.first_text(load_object(data) or {}, whole=whole)
        self._text += (text or "")[:PATIENCE]
        opening = self._text.lstrip()
        if opening.startswith(HEADER_MARKERS):
            return Owner.OURS
        if text is None or len(self._text) >= PATIENCE:
            return Owner.NOT_OURS
        may_become_a_marker = any(marker.startswith(opening) for marker in HEADER_MARKERS)
        return Owner.UNKNOWN if may_become_a_marker else Owner.NOT_OURS


class RouteSniffer(Sniffer):
    """For a response in a format that is not read here. It is ours only if it may say that there is no such route."""

    reason = "own_route"

    def _read(self, message: Message) -> Owner:
        self.start = message
        return Owner.OURS if message.get("status") in NO_SUCH_ROUTE else Owner.NOT_OURS


class FormatSniffer(Sniffer):
    """For a claimed model, on a path that may have another format. A response is ours if it has the right one."""

    reason = "own_route"

    def _start(self, message: Message) -> Owner:
        owner = super()._start(message)
        may_be_put_right = message["status"] in (*NO_SUCH_ROUTE, 500)  # by the bridge, or by a retry
        return Owner.OURS if may_be_put_right else owner

    def _read_payload(self, data: bytes, *, whole: bool) -> Owner:
        is_a_turn = self._peeker.first_text(load_object(data) or {}, whole=whole) is not None
        return Owner.OURS if is_a_turn else Owner.NOT_OURS


class PassThrough:
    """Wraps the app for one attempt, and passes its response to the client unless the sniffer claims it."""

    def __init__(self, app: ASGIApp, client: Client, response: Response, sniffer: Sniffer) -> None:
        self._app = app
        self._client = client
        self._response = response
        self._sniffer = sniffer
        self._onward: Send | None = None  # once it is decided
        self._passed = b""  # the first events, which went out before anything was decided

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        def routed(message: Message) -> Awaitable[None]:
            return self._onward(message) if self._onward else self._decide(send, message)

        try:
            await self._app(scope, receive, routed)
        except Exception:
            await self._let_pass(more=True)
            raise
        await self._let_pass(more=True)

    async def _decide(self, send: Send, message: Message) -> None:
        is_start = message["type"] == "http.response.start"
        if not is_start and message["type"] != "http.response.body":
            await self._let_pass(more=True)
            await self._client.send(message)
            return
        more = is_start or bool(message.get("more_body"))
        owner = self._sniffer.read(message)
        if owner is Owner.OURS:
            await self._claim(send, more=more)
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

    async def _claim(self, send: Send, *, more: bool) -> None:
        self._onward = send
        await self._onward(self._sniffer.start)
        if self._passed:
            self._response.feed(self._passed)  # the client has these, and the reply has to know it
        await self._onward(self._sniffer.take_held(more=more))

    async def _let_pass(self, *, more: bool) -> None:
        if self._onward:
            return
        self._onward = self._client.send
        if self._sniffer.start and not self._client.started:
            await self._client.forward(self._sniffer.start)
        if self._sniffer.held or not more:
            await self._client.forward(self._sniffer.take_held(more=more))
