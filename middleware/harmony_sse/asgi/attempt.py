"""One request to the wrapped app. It plays the server's part, and passes what comes back to a Response.

READING    the app's messages are read
STOPPED    nobody wants the rest. The app hears a disconnect, and is cancelled if it goes on
PASSING    the response is another model's, or not known to be ours yet
"""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable
from enum import Enum, auto
from time import monotonic

import anyio
import anyio.lowlevel
from starlette.types import ASGIApp, Message, Scope

from ..base.errors import Failure, Refusal
from ..base.upstream_errors import failure_of
from ..request.upstream_request import Prepared
from ..stream.reply import Reply
from ..stream.template import Splice
from .client import Client
from .response import Response

# An app gets this long to act on a disconnect, or to end a response that has said all, before it is cancelled.
_DISCONNECT_GRACE = 0.5
_ENDING_GRACE = 2.0


class _Phase(Enum):
    READING = auto()
    STOPPED = auto()
    PASSING = auto()


class _Pulse(Enum):
    STILL = auto()
    STIRRED = auto()  # the app has sent something since it was last asked
    SENDING = auto()  # it waits for the client, so it is not the one that is silent


_STIRRED = _Pulse.STIRRED  # a global is quicker to look up, which each event does
_SENDING = _Pulse.SENDING


class Attempt:
    __slots__ = (
        "_body", "_client", "_disconnect", "_has_returned", "_is_flowing", "_on_news", "_phase", "_pulse", "_reply",
        "_scope", "_splice", "bug", "exception", "first_read_seconds", "response",
    )  # fmt: skip

    def __init__(
        self, client: Client, reply: Reply, response: Response, on_news: Callable[[Attempt], Awaitable[None]]
    ) -> None:
        """`on_news` is told, while the app still runs, when the turn has an ending or the response has ended."""
        self.response = response
        self.exception: Exception | None = None  # what the app raised
        self.bug: Exception | None = None  # what we raised
        self.first_read_seconds: float | None = None  # that the first bytes of the body took here
        self._pulse = _Pulse.STIRRED
        self._client = client
        self._reply = reply
        self._body: bytes | None = None
        self._on_news = on_news
        self._phase = _Phase.READING
        self._has_returned = False
        self._is_flowing = False  # both streams are open, so a packet concerns only the reply
        self._splice: Splice | None = None
        self._scope = anyio.CancelScope()
        self._disconnect = anyio.Event()

    @property
    def is_passing(self) -> bool:
        return self._phase is _Phase.PASSING

    @property
    def is_explained(self) -> bool:
        """Whether what the app raised is only a failed turn, or the proxy's own word for a cut connection."""
        if self.exception is None or self.response.ending is None:
            return False
        return isinstance(self.exception, Refusal) or failure_of(self.exception).parse_error is not None

    @property
    def is_over(self) -> bool:
        """Whether no more of the response will be read."""
        return self._has_returned or self.response.has_ended or self._phase is _Phase.STOPPED

    async def run(self, app: ASGIApp, scope: Scope, prepared: Prepared) -> None:
        self._body = prepared.take_body()
        with self._scope:
            try:
                await app(scope, self.receive, self.send)
            except Exception as exception:
                self.exception = exception
        self._has_returned = True
        self._disconnect.set()

    async def conclude(self) -> None:
        """Judge the response as it stands."""
        if not self.response.ending:
            await self._write(self.response.conclude(self.exception))

    def has_stirred(self) -> bool:
        """Since this was last asked."""
        pulse = self._pulse
        if pulse is _STIRRED:
            self._pulse = _Pulse.STILL
        return pulse is not _Pulse.STILL

    def give_up(self, failure: Failure) -> None:
        self._splice = None
        if self.response.is_stream:  # otherwise it has given nothing, and counts as turned away
            self.response.fail(failure)
        self.stop()

    def fail_with(self, bug: Exception) -> None:
        self.bug = bug
        self.stop()

    def let_pass(self) -> None:
        self._phase = _Phase.PASSING

    def claim(self) -> None:
        self._phase = _Phase.READING

    def stop(self) -> None:
        """The app hears of it as a disconnect first, as that is what engines act on."""
        self._disconnect.set()
        if self._phase is _Phase.READING and not self.response.has_ended:
            self._phase = _Phase.STOPPED
            self._is_flowing = False
            self._cancel_within(_DISCONNECT_GRACE)

    async def receive(self) -> Message:
        body = self._body
        if body is not None:
            self._body = None
            return {"type": "http.request", "body": body, "more_body": False}
        await self._disconnect.wait()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        try:
            splice = self._splice
            body = message.get("body")
            if not self._is_flowing or type(body) is not bytes or not message.get("more_body"):
                await self._read(message)
                return
            out = splice(body) if splice else None
            if out is None:
                out = self.response.feed(body)
                self._splice = self.response.splice
                if self._reply.generation.is_over:
                    await self._pass_on(out)
                    return
        except Exception as bug:
            self.fail_with(bug)
            return
        self._pulse = _SENDING
        try:
            if out is body:
                await self._client.send(message)
            elif out:
                await self._client.send({"type": "http.response.body", "body": out, "more_body": True})
        except OSError:
            self._client.leave()
            self.stop()
        self._pulse = _STIRRED

    async def _read(self, message: Message) -> None:
        if self._phase is _Phase.STOPPED:
            await self._cancel()
        elif not self.response.has_ended:
            began = monotonic()
            out = self.response.read(message)
            if self.first_read_seconds is None and message.get("body"):
                self.first_read_seconds = monotonic() - began
            await self._pass_on(out)

    async def _pass_on(self, out: bytes) -> None:
        response = self.response
        self._pulse = _SENDING
        await self._write(out)
        self._pulse = _STIRRED
        if response.has_said_all or response.has_ended or self._client.gone:
            # The app is about to be told to stop, which must not cut off the ending for a slow client.
            with anyio.CancelScope(shield=True):
                await self._after_last_word()
        elif self._may_flow:
            self._is_flowing = True
            self._splice = self.response.splice

    @property
    def _may_flow(self) -> bool:
        has_begun = self._client.started and self.first_read_seconds is not None
        return has_begun and self.response.is_plain_stream and self._phase is not _Phase.STOPPED

    async def _write(self, out: bytes) -> None:
        client = self._client
        response = self.response
        if not client.started:
            if response.status == 200 or not response.request.step:
                client.use_headers(response.headers)
            if response.is_stream and self._reply.streaming:
                await client.open_stream()
        await client.write(out)

    async def _after_last_word(self) -> None:
        response = self.response
        self._is_flowing = False
        if response.has_ended:
            self._scope.deadline = math.inf  # what the app does now is its own background work
            self._disconnect.set()
        elif self._client.gone or response.is_unwanted:
            self.stop()
        else:
            self._cancel_within(_ENDING_GRACE)
        if self._client.gone:
            return
        if response.has_said_all:
            await self.conclude()
        await self._on_news(self)

    def _cancel_within(self, seconds: float) -> None:
        self._scope.deadline = min(self._scope.deadline, anyio.current_time() + seconds)

    async def _cancel(self) -> None:
        """Cancelled in its own code, a generator closes. Cancelled in here, it would be left suspended."""
        had_its_chance = self._scope.cancel_called
        self._scope.cancel()
        if had_its_chance:
            await anyio.lowlevel.checkpoint()
