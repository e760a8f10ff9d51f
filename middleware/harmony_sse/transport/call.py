"""One request of an httpx client, on its way through the middleware.

A call is the server in front of the middleware, and it sends what the app behind it is asked. That always goes to the
origin of the client's own request, with its time-outs. Whatever the inner transport raises reaches the client as it
is, unless the turn is recovered.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from dataclasses import replace
from time import monotonic
from typing import Any, Protocol

import anyio
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..base.errors import CUT, SLOW, UNREACHABLE, OwnFailure
from ..base.http import ABOUT_BODY, is_stream, without
from ..stream.template import Splice
from ..upstream.calls import SHORT_WAY, local_scope
from ..upstream.discovery import LOOK_UP_SECONDS
from ..upstream.host import Forwarder
from .libraries import as_subclass, library_of

_CALL = "harmony_sse.call"  # in the scope
_TIMEOUTS = ("connect", "read", "write", "pool")


class Pieces(Protocol):
    """The body of an upstream's response, as it was sent."""

    def __aiter__(self) -> AsyncIterator[bytes]: ...

    async def aclose(self) -> None:
        """Closes the response, which stops the engine."""


class Upstream(Forwarder):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await scope[_CALL].forward(scope, receive, send)


class Call(ABC):
    def __init__(self, request: Any) -> None:
        """Its body has been read."""
        self.request = request
        self.library = library_of(request)
        self._is_body_read = False
        self._has_left = False
        self._left: anyio.Event | None = None  # it can be made only on the event loop
        self._has_started = False  # the client's response
        self._error: Exception | None = None  # the latest of the inner transport's
        self._first_answer_at: float | None = None
        self._http_version = b"HTTP/1.1"
        self._short_way: Splice | None = None  # for the latest request upstream

    @abstractmethod
    async def _open(self, request: Any) -> Any:
        """The upstream's response, with its body unread."""

    @abstractmethod
    def _pieces_of(self, request: Any, response: Any) -> Pieces: ...

    @abstractmethod
    async def _deliver(self, message: Message) -> None:
        """To the client."""

    # The server's side

    async def serve(self, middleware: ASGIApp) -> Exception:
        """Returns what the client is to get if its response has not ended."""
        url = self.request.url
        path, _, query = url.raw_path.partition(b"?")
        scope = local_scope("POST", url.path, list(self.request.headers.raw))
        scope = {**scope, "scheme": url.scheme, "raw_path": path, "query_string": query}
        scope |= {_CALL: self, SHORT_WAY: None}
        try:
            await middleware(scope, self._receive, self._send)
        except OwnFailure as own:
            return self._error or own
        except Exception as error:
            return error
        return self._error or self.closed_error()

    def closed_error(self) -> Exception:
        error: Exception = self.library.ReadError("the response was closed", request=self.request)
        return error

    def leave(self) -> None:
        """Call on the event loop."""
        self._has_left = True
        if self._left:
            self._left.set()

    def response_for(self, start: Message, stream_kind: type, base: type) -> Any:
        stream = as_subclass(stream_kind, base)(self)
        extensions = {"http_version": self._http_version}
        return self.library.Response(start["status"], headers=start["headers"], stream=stream, extensions=extensions)

    async def _receive(self) -> Message:
        if not self._is_body_read:
            self._is_body_read = True
            return {"type": "http.request", "body": self.request.content}
        if not self._has_left:
            self._left = self._left or anyio.Event()
            await self._left.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message: Message) -> None:
        self._has_started = True
        if not self._has_left:
            await self._deliver(message)

    # The app's side

    async def forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = self._request_for(scope, await _body_from(receive))
        if request.method == "POST":
            is_unread = send == self._send  # the middleware has stepped aside
            self._short_way = _unchanged if is_unread else scope[SHORT_WAY]
        failure = None
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(_cancel_on_disconnect, receive, tasks.cancel_scope)
            try:
                await self._relay(request, send)
            except Exception as error:  # in here, so that it does not become a group
                failure = error
            tasks.cancel_scope.cancel()
        if failure:
            raise failure

    def _request_for(self, scope: Scope, body: bytes) -> Any:
        own = self.request
        target = scope["raw_path"] + (b"?" + scope["query_string"] if scope["query_string"] else b"")
        url = own.url if target == own.url.raw_path else own.url.copy_with(raw_path=target)
        extensions = own.extensions
        if scope["method"] == "GET":
            timeouts = {name: min(self._timeout(name) or LOOK_UP_SECONDS, LOOK_UP_SECONDS) for name in _TIMEOUTS}
            extensions = {**extensions, "timeout": timeouts}
        stream = self.library.ByteStream(body)
        request = self.library.Request(
            scope["method"], url, headers=scope["headers"], stream=stream, extensions=extensions
        )
        request.read()  # for an inner transport that looks at its `content`
        return request

    async def _relay(self, request: Any, send: Send) -> None:
        if request.method == "GET":  # a look-up, of which the client hears nothing
            await self._pass_on(request, await self._open(request), send)
            return
        response = None
        try:
            response = await self._open_in_time(request)
            await self._pass_on(request, response, send)
        except Exception as error:
            self._error = error
            failure = SLOW if self._has_timed_out else CUT if response else UNREACHABLE
            raise OwnFailure(replace(failure, breaks_off=True)) from None

    async def _open_in_time(self, request: Any) -> Any:
        if self._error and self._has_timed_out:
            raise self._error  # the client has waited as long as it wanted to
        library = self.library
        try:
            response = await self._open(request)
        except (library.RemoteProtocolError, library.ReadError, library.WriteError):
            if self._first_answer_at is None:
                raise
            response = await self._open(request)  # engines hang up unannounced after an error, or after a stream
        self._first_answer_at = self._first_answer_at or monotonic()
        self._http_version = response.extensions.get("http_version", self._http_version)
        return response

    async def _pass_on(self, request: Any, response: Any, send: Send) -> None:
        headers = list(response.headers.raw)
        if response.is_stream_consumed:  # the inner transport has read it, and decoded it
            headers = without(headers, *ABOUT_BODY)
            await send({"type": "http.response.start", "status": response.status_code, "headers": headers})
            await send({"type": "http.response.body", "body": response.content})
            return
        is_timed = request.method == "POST" and is_stream(headers)
        pieces = self._pieces_of(request, response)
        try:
            await send({"type": "http.response.start", "status": response.status_code, "headers": headers})
            async for piece in pieces:
                if is_timed and not self._has_started:
                    self._check_the_clients_wait()
                await send({"type": "http.response.body", "body": piece, "more_body": True})
        finally:
            with anyio.CancelScope(shield=True):
                await pieces.aclose()  # before the end, so that the next request finds room in the pool
        await send({"type": "http.response.body"})

    def _check_the_clients_wait(self) -> None:
        """It has asked for one body, and so expects its time-out to bound the whole generation."""
        limit = self._timeout("read")
        if limit and self._first_answer_at and monotonic() - self._first_answer_at > limit:
            raise self.library.ReadTimeout("timed out", request=self.request)

    @property
    def _has_timed_out(self) -> bool:
        return isinstance(self._error, self.library.TimeoutException)

    def _timeout(self, name: str) -> float | None:
        seconds: float | None = self.request.extensions.get("timeout", {}).get(name)
        return seconds


def _unchanged(event: bytes) -> bytes:
    return event


async def _body_from(receive: Receive) -> bytes:
    """The middleware gives a body in one piece, as it was given it."""
    body: bytes = (await receive()).get("body", b"")
    return body


async def _cancel_on_disconnect(receive: Receive, scope: anyio.CancelScope) -> None:
    await receive()
    scope.cancel()
