"""One request to the wrapped app. It plays the server's part, and feeds what comes back to the reply."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable
from enum import Enum, auto

import anyio
import anyio.lowlevel
from starlette.types import ASGIApp, Message, Scope

from ..codec import load_object
from ..errors import Failure, LimitExceeded, Refusal, failure_in, failure_of, is_harmony_message
from ..harmony.ending import Ending
from ..lane import Splice
from ..plan import Leg
from ..reply import Reply
from .client import Client, is_event_stream
from .inflate import READABLE, Inflater
from .messages import Headers, header

# An app gets this long to act on a disconnect, or to end a response that has said all, before it is cancelled.
_DISCONNECT_GRACE = 0.5
_ENDING_GRACE = 2.0


class _Form(Enum):
    UNKNOWN = auto()
    STREAM = auto()
    WHOLE = auto()  # buffered: JSON, or any status but 200


class Attempt:
    __slots__ = (
        "_body", "_client", "_ended", "_form", "_inflater", "_late_sends", "_on_ending", "_over", "_reply", "_request",
        "_scope", "_splice", "_start", "_stopped", "bug", "ending", "exception", "leads", "passing",
        "plain", "status",
    )  # fmt: skip

    def __init__(
        self, client: Client, reply: Reply, on_ending: Callable[[Attempt], Awaitable[None]], *, leads: bool
    ) -> None:
        """`leads`: this attempt's response decides the form of the client's."""
        self.status = 0
        self.leads = leads
        self.plain = b""  # a buffered body, decompressed
        self.ending: Ending | None = None  # None where the response was no turn, such as a 401
        self.exception: Exception | None = None  # what the app raised
        self.bug: Exception | None = None  # what we raised
        self.passing = False  # the response is not ours, or not known to be yet
        self._client, self._reply, self._on_ending = client, reply, on_ending
        self._request: bytes | None = None
        self._start: Message = {}
        self._form = _Form.UNKNOWN
        self._body = bytearray()
        self._inflater: Inflater | None = None
        self._splice: Splice | None = None
        self._scope = anyio.CancelScope()
        self._over = anyio.Event()
        self._ended = self._stopped = False
        self._late_sends = 0

    @property
    def headers(self) -> Headers:
        return list(self._start.get("headers", ()))

    @property
    def original(self) -> bytes:
        """A buffered body as it came."""
        return bytes(self._body) if self._inflater else self.plain

    @property
    def buffered(self) -> bool:
        return self._form is _Form.WHOLE and self._ended

    @property
    def upstream_ended(self) -> bool:
        return self._ended or self._stopped or self._over.is_set()

    async def run(self, app: ASGIApp, scope: Scope, leg: Leg) -> None:
        self._request, leg.body = leg.body, b""  # it may be a second copy of a large request
        with self._scope:
            try:
                await app(scope, self.receive, self.send)
            except Exception as exception:
                self.exception = exception
        self._over.set()
        if not (self.passing or self.ending or self.bug or self._client.gone):
            await self._settle()

    def stop(self) -> None:
        """Nobody wants the rest. The app hears of it as a disconnect first, as that is what engines act on."""
        self._over.set()
        if not (self.passing or self._ended or self._reply.settings.mode == "observe"):
            self._stopped, self._splice = True, None
            self._scope.deadline = min(self._scope.deadline, anyio.current_time() + _DISCONNECT_GRACE)

    async def receive(self) -> Message:
        if self._request is not None:
            body, self._request = self._request, None
            return {"type": "http.request", "body": body, "more_body": False}
        await self._over.wait()
        return {"type": "http.disconnect"}

    def send(self, message: Message) -> Awaitable[None]:
        """Not a coroutine: most events are spliced, and then the server's own `send` is all there is to await."""
        splice = self._splice
        if splice is not None and message.get("more_body"):
            body = message.get("body")
            try:
                out = splice(body) if type(body) is bytes else None
            except Exception as bug:
                self.bug, out = bug, None
                self.stop()
            if out is body:
                return self._client.send(message)
            if out is not None:
                return self._client.send({"type": "http.response.body", "body": out, "more_body": True})
        return self._send(message)

    async def _send(self, message: Message) -> None:
        if self._stopped:
            # Cancelled in its own code, a generator closes. Cancelled in here, it would be left suspended.
            self._scope.cancel()
            self._late_sends += 1
            if self._late_sends > 1:
                await anyio.lowlevel.checkpoint()
            return
        reply, client = self._reply, self._client
        try:
            if self._form is _Form.STREAM and message.get("more_body") and not self._inflater:
                out = reply.feed(bytes(message.get("body", b"")))
                self._splice = reply.splice
                if out:
                    await client.forward({"type": "http.response.body", "body": out, "more_body": True})
            elif message["type"] == "http.response.start":
                await self._begin(message)
            elif message["type"] == "http.response.body":
                await self._take(bytes(message.get("body", b"")), bool(message.get("more_body")))
            if reply.over or self._ended or client.gone:
                # The app is about to be told to stop, which must not cut off the ending for a slow client.
                with anyio.CancelScope(shield=True):
                    await self._after_last_word()
        except Exception as bug:
            self.bug = bug
            self.stop()

    async def _begin(self, message: Message) -> None:
        self._start, self.status = {**message, "headers": list(message.get("headers", ()))}, message["status"]
        headers = self.headers
        if not self._client.started and (self.leads or self.status == 200):
            self._client.headers = headers
        encoding = header(headers, b"content-encoding").strip().lower()
        self._inflater = Inflater() if encoding in READABLE else None
        unreadable = encoding not in (b"", b"identity", *READABLE)
        if self.status != 200 or unreadable:
            self._form = _Form.WHOLE
        elif is_event_stream(headers):
            await self._choose(_Form.STREAM)

    async def _choose(self, form: _Form) -> None:
        self._form, reply = form, self._reply
        if self.leads and not reply.translates:
            reply.streaming = form is _Form.STREAM
        if form is _Form.STREAM and reply.streaming:
            await self._client.open_stream()

    async def _take(self, data: bytes, more: bool) -> None:
        reply = self._reply
        if self._form is _Form.UNKNOWN and (data.strip() or not more):
            # A content type can be wrong or missing, so the first bytes say what this is.
            streams = data.lstrip(b"\xef\xbb\xbf \r\n").startswith((b"d", b"e", b":"))
            await self._choose(_Form.STREAM if reply.asked.stream and streams else _Form.WHOLE)
        try:
            if self._form is not _Form.STREAM:
                self._buffer(data, more)
            elif self._inflater:
                inflated = self._inflater.feed(data, reply.settings.max_event_bytes, "max_event_bytes")
                await self._client.write(reply.feed(inflated))
            else:
                await self._client.write(reply.feed(data))
            self._ended = not more
        except Refusal as refusal:
            reply.fail(refusal.failure)

    def _buffer(self, data: bytes, more: bool) -> None:
        limit = self._reply.settings.max_body_bytes
        self._body += data
        if len(self._body) > limit:
            raise LimitExceeded("the response", f"max_body_bytes={limit}")
        if not more and self._inflater:
            self.plain = self._inflater.feed(bytes(self._body), limit, "max_body_bytes")
        elif not more:
            self.plain, self._body = bytes(self._body), bytearray()

    async def _after_last_word(self) -> None:
        reply = self._reply
        self._splice = None
        if self._ended:
            self._scope.deadline = math.inf  # what the app does now is its own background work
            self._over.set()
        if self._client.gone or reply.unwanted:
            self.stop()
        elif not self._ended and self._scope.deadline == math.inf and reply.settings.mode != "observe":
            self._scope.deadline = anyio.current_time() + _ENDING_GRACE
        if self._client.gone:
            return
        # A response that just stops may be followed by the exception that explains it.
        if not self.ending and (reply.over or reply.has_finished or (self.buffered and self.status == 200)):
            await self._settle()
        elif self.ending:
            await self._on_ending(self)

    async def _settle(self) -> None:
        reply = self._reply
        raised = failure_of(self.exception) if self.exception else None
        if self._form is _Form.STREAM or reply.error:
            await self._client.write(reply.end())
            if not reply.over:
                reply.error = raised
        elif self.buffered and self.status == 200:
            if (out := reply.feed_whole(self.plain)) is None:
                return
            await self._client.write(out)
        elif failure := self._failure(raised):
            reply.error = failure
        else:
            return
        self.ending = reply.conclude()
        await self._on_ending(self)

    def _failure(self, raised: Failure | None) -> Failure | None:
        """The failed turn behind a response that is no 200. None for anything else, which is not ours to touch."""
        if raised and raised.harmony:
            return raised
        if self.status == 200:
            return raised or Failure("the upstream's response was cut off", "upstream_error")
        if self.status < 500 or not self.buffered:
            return None
        failure = failure_in(load_object(self.plain) or {})
        if not failure and is_harmony_message(text := self.plain[:4096].decode(errors="replace")):
            return Failure(text, "harmony_error", 500, harmony=True)
        return failure if failure and failure.harmony else None
