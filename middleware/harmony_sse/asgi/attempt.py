"""One request to the wrapped app. It plays the server's part, and streams to the client what a Response makes of it.

The app runs in a task of its own. So the exchange can go on while the app still does its background work.
"""

from __future__ import annotations

import contextvars
import math
from functools import partial
from time import monotonic

import anyio.lowlevel
from starlette.types import ASGIApp, Message, Scope

from ..background import Background
from ..base.errors import STALLED, Failure, OwnFailure
from ..base.upstream_errors import failure_of
from ..request.upstream_request import Prepared
from ..settings import Settings
from ..stream.reply import Reply
from ..stream.template import Splice
from .client import Client
from .response import Response
from .sniffer import Sniffer

# Seconds that an app gets before it is cancelled: to act on a disconnect, and to end a response that has said all.
_DISCONNECT_GRACE = 0.5
_ENDING_GRACE = 2.0
# Seconds after its response in which an app may still raise an exception.
_EXCEPTION_GRACE = 0.1
_UNEXPLAINED_GRACE = 2.0  # the turn may depend on it, and under load it can take long to pass the layers between

_TICKS_A_LIMIT = 4
_SHORTEST_TICK = 0.01  # seconds
_JUST_NOW = -1.0  # the next tick is no whole one
_SENDING = -math.inf  # the app waits for the client, so it is not the one that is silent


class Attempt:
    def __init__(self, client: Client, reply: Reply, response: Response, sniffer: Sniffer | None) -> None:
        """With a `sniffer`, nothing comes here until it has claimed the response."""
        self.response = response
        self.exception: Exception | None = None  # what the app raised
        self.first_read_seconds: float | None = None  # that the first bytes of the body took here
        self._client = client
        self._reply = reply
        self._sniffer = sniffer
        self._body: bytes | None = None
        self._bug: Exception | None = None  # what we raised
        self._is_stopped = False  # nobody wants the rest
        self._is_streaming = False  # both streams are open, so a packet concerns only the reply
        self._splice: Splice | None = None
        self._unsent = b""  # what has come out since the response said all
        self._silent_ticks = _JUST_NOW
        self._context = contextvars.copy_context()
        self._scope = anyio.CancelScope()
        self._task: Background | None = None
        self._disconnect = anyio.Event()  # for the app
        # Each of these implies those before it.
        self._said_all = anyio.Event()
        self._ended = anyio.Event()
        self._returned = anyio.Event()

    @property
    def is_passing(self) -> bool:
        """Whether the response is another model's, or not known to be ours yet."""
        return self._sniffer is not None and not self._sniffer.has_claimed

    @property
    def unexplained_exception(self) -> Exception | None:
        """What the app raised, unless that is only a failed turn, or the proxy's own word for a cut connection."""
        exception = self.exception
        if exception is None or self.response.request.is_question:
            return None
        is_known = isinstance(exception, OwnFailure) or failure_of(exception).parse_error is not None
        return None if is_known and self.response.ending else exception

    # The exchange's side

    async def run(self, app: ASGIApp, scope: Scope, prepared: Prepared) -> None:
        """Returns once the response has been judged. A final ending does not wait for the app to return."""
        response = self.response
        self._body = prepared.take_body()
        self._task = Background(partial(self._call, app, scope), self._context)
        await self._wait_for(self._said_all)
        await self._write(self._take_unsent())
        if not response.is_final:
            await self._wait_for(self._ended)
            await self._wait_for_exception()
        if self._returned.is_set():
            self._share_context()
        if self._bug:
            raise self._bug
        if not (response.ending or self._client.gone or self.is_passing):
            await self._write(response.conclude(self.exception))

    async def rest(self) -> bytes:
        """What a stream still gets after its ending, such as a gateway's `[DONE]`."""
        if not self._is_stopped and not self._ended.is_set():
            await self._ended.wait()
        return self._take_unsent()

    async def wait_for_app(self) -> None:
        if not self._returned.is_set():
            await self._returned.wait()
        self._share_context()

    def stop(self) -> None:
        """The app hears of it as a disconnect first, as that is what engines act on."""
        self._disconnect.set()
        if not (self._is_stopped or self.is_passing or self.response.has_ended):
            self._is_stopped = True
            self._is_streaming = False
            self._cancel_within(_DISCONNECT_GRACE)

    async def cancel(self) -> None:
        """The request's own task is being cancelled, which must reach the app as if it ran there."""
        if self._task and not self._returned.is_set():
            self._task.cancel()
            self._cancel_within(_DISCONNECT_GRACE)
            with anyio.CancelScope(shield=True):
                await self._task.wait()

    async def _wait_for(self, event: anyio.Event) -> None:
        """Without a `stall_timeout` a silent engine looks silent, as only the client's own time-out can end that."""
        settings = self._reply.setup.settings
        while not event.is_set():
            if not settings.stall_timeout:
                await event.wait()
                return
            shortest = min(settings.stall_timeout, settings.keepalive or math.inf)
            tick = max(shortest / _TICKS_A_LIMIT, _SHORTEST_TICK)
            with anyio.move_on_after(tick) as timer:
                await event.wait()
            if timer.cancelled_caught and not self.is_passing:
                await self._note_silence(tick, settings)

    async def _note_silence(self, tick: float, settings: Settings) -> None:
        self._silent_ticks += 1
        response = self.response
        has_begun = response.is_stream or self._client.started
        is_read = not (self._is_stopped or self._ended.is_set())
        if has_begun and is_read and self._silent_ticks * tick >= settings.stall_timeout:
            self._splice = None
            if response.is_stream:  # otherwise it has given nothing, and counts as turned away
                problem = f"the upstream was silent for stall_timeout={settings.stall_timeout:g} s"
                response.fail(Failure(problem, STALLED, 504))
            self.stop()
        elif self._client.started and settings.keepalive and self._silent_ticks > 0:
            ticks_between = max(math.ceil(settings.keepalive / tick) - 1, 1)
            if self._silent_ticks % ticks_between == 0:
                await self._client.write(self._reply.sink.keep_alive())

    async def _wait_for_exception(self) -> None:
        if not self._returned.is_set():
            with anyio.move_on_after(_UNEXPLAINED_GRACE if self.response.is_unexplained else _EXCEPTION_GRACE):
                await self._wait_for(self._returned)

    def _share_context(self) -> None:
        """Outer layers see what the app has set, as they would without us."""
        for variable, value in self._context.items():
            variable.set(value)

    def _take_unsent(self) -> bytes:
        out = self._unsent
        self._unsent = b""
        return out

    # The app's side

    async def _call(self, app: ASGIApp, scope: Scope) -> None:
        try:
            with self._scope:
                await app(scope, self._receive, self._send)
        except Exception as exception:
            self.exception = exception
        finally:
            for event in (self._disconnect, self._said_all, self._ended, self._returned):
                event.set()

    async def _receive(self) -> Message:
        body = self._body
        if body is not None:
            self._body = None
            return {"type": "http.request", "body": body, "more_body": False}
        await self._disconnect.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message: Message) -> None:
        """Each event of a healthy stream comes through here, so the common case takes no other step."""
        try:
            splice = self._splice
            body = message.get("body")
            if not self._is_streaming or type(body) is not bytes or not message.get("more_body"):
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
            self._bug = bug
            self.stop()
            return
        self._silent_ticks = _SENDING
        try:
            if out is body:
                await self._client.send(message)
            elif out:
                await self._client.send({"type": "http.response.body", "body": out, "more_body": True})
        except OSError:
            self._client.leave()
            self.stop()
        self._silent_ticks = _JUST_NOW

    def short_way(self, body: bytes) -> bytes | None:
        """See SHORT_WAY. Another thread may call it, while the app waits."""
        if self._sniffer and self._sniffer.has_declined:
            return body
        try:
            return self._splice(body) if self._splice and self._is_streaming else None
        except Exception as bug:
            self._bug = bug
            self._is_streaming = False
            return None

    async def _read(self, message: Message) -> None:
        response = self.response
        if self._bug and not self._is_stopped:
            self.stop()
        elif self._is_stopped:
            await self._cancel_in_app()
        elif response.has_ended:
            return
        elif self._said_all.is_set():
            self._unsent = response.read(message) or self._unsent
            self._note_last_word()
        else:
            began = monotonic()
            out = response.read(message)
            if self.first_read_seconds is None and message.get("body"):
                self.first_read_seconds = monotonic() - began
            await self._pass_on(out)

    async def _pass_on(self, out: bytes) -> None:
        response = self.response
        self._silent_ticks = _SENDING
        await self._write(out)
        self._silent_ticks = _JUST_NOW
        has_begun = self._client.started and self.first_read_seconds is not None
        self._is_streaming = False
        if self._client.gone:
            self.stop()
        elif response.has_said_all:
            self._unsent = response.conclude(None)
            self._note_last_word()
        elif has_begun and response.is_plain_stream and not self._is_stopped:
            self._is_streaming = True
            self._splice = response.splice
        if response.has_ended:
            self._note_last_word()

    async def _write(self, out: bytes) -> None:
        client = self._client
        response = self.response
        if not client.started and not response.request.is_question:
            if response.status == 200 or not response.request.step:
                client.use_headers(response.headers)
            if response.is_stream and self._reply.streaming:
                await client.open_stream()
        await client.write(out)

    def _note_last_word(self) -> None:
        self._said_all.set()
        if self.response.has_ended:
            self._scope.deadline = math.inf  # what the app does now is its own background work
            self._disconnect.set()
            self._ended.set()
        elif self.response.is_unwanted:
            self.stop()
        else:
            self._cancel_within(_ENDING_GRACE)

    def _cancel_within(self, seconds: float) -> None:
        """The sync transport takes a deadline for the sign that no more text is wanted."""
        self._scope.deadline = min(self._scope.deadline, anyio.current_time() + seconds)

    async def _cancel_in_app(self) -> None:
        """Cancelled in its own code, a generator closes. Cancelled in here, it would be left suspended."""
        had_its_chance = self._scope.cancel_called
        self._scope.cancel()
        if had_its_chance:
            await anyio.lowlevel.checkpoint()
