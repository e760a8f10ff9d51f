"""The transport of an async client. The middleware runs in a task beside the caller's, on asyncio or trio."""

from __future__ import annotations

import contextvars
import weakref
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from typing import Any, Self

import anyio
from starlette.types import ASGIApp, Message

from ..background import Background, from_any_thread
from ..settings import Settings
from .call import Call
from .libraries import AnyTransport, DefaultClients
from .origins import Origins

_READ_AHEAD = 16  # pieces


class AsyncHarmonyTransport(AnyTransport):  # type: ignore[misc]
    """Repairs the gpt-oss turns that an `AsyncClient` of httpx or httpx2 gets. All other traffic passes untouched.

    `transport` sends the requests, and is the place for TLS and proxy options. The rest is as for HarmonyMiddleware.
    """

    def __init__(self, transport: Any = None, settings: Settings | None = None, **options: Any) -> None:
        self.settings = Settings.of(settings, **options)
        self._inner = transport
        self._defaults = DefaultClients("AsyncClient")
        self._origins = Origins(self.settings)
        self._calls: weakref.WeakSet[_AsyncCall] = weakref.WeakSet()

    async def handle_async_request(self, request: Any) -> Any:
        if not self._origins.may_claim(request):
            return await self._send(request)
        await request.aread()
        call = _AsyncCall(request, self._send, self._origins.middleware_for(request))
        self._calls.add(call)
        return call.response_for(await call.next_message(), _Stream, call.library.AsyncByteStream)

    async def aclose(self) -> None:
        self._leave_all()
        for sender in filter(None, (self._inner, *self._defaults.take_all())):
            await sender.aclose()

    async def __aenter__(self) -> Self:
        if self._inner:
            await self._inner.__aenter__()
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._leave_all()
        await (self._inner.__aexit__(*exception) if self._inner else self.aclose())

    def _leave_all(self) -> None:
        for call in self._calls:
            call.stop()

    async def _send(self, request: Any) -> Any:
        if self._inner:
            return await self._inner.handle_async_request(request)
        return await self._defaults.send(request)


class _AsyncCall(Call):
    def __init__(self, request: Any, send: Any, middleware: ASGIApp) -> None:
        super().__init__(request)
        self._send_upstream = send
        self._outbox, self._inbox = anyio.create_memory_object_stream[Message](_READ_AHEAD)
        self._ending: Exception = self.closed_error()
        self._task = Background(partial(self._run, middleware), contextvars.copy_context())

    async def next_message(self) -> Message:
        try:
            with suppress(anyio.WouldBlock):
                return self._inbox.receive_nowait()
            return await self._inbox.receive()
        except (anyio.EndOfStream, anyio.ClosedResourceError):
            self.leave()
        except BaseException:
            self.leave()
            raise
        raise self._ending

    def leave(self) -> None:
        super().leave()
        self._inbox.close()

    def stop(self) -> None:
        """Also wakes a reader."""
        self.leave()
        self._outbox.close()

    async def close(self) -> None:
        self.leave()
        with anyio.CancelScope(shield=True):
            await self._task.wait()

    async def _run(self, middleware: ASGIApp) -> None:
        with self._outbox:
            self._ending = await self.serve(middleware)

    async def _open(self, request: Any) -> Any:
        if self._has_left:  # the transport may be closed, and would open again
            raise self.closed_error()
        return await self._send_upstream(request)

    def _pieces_of(self, request: Any, response: Any) -> _Pieces:
        return _Pieces(response)

    async def _deliver(self, message: Message) -> None:
        try:
            self._outbox.send_nowait(message)
        except anyio.WouldBlock:
            with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):  # the client has left meanwhile
                await self._outbox.send(message)


class _Pieces:
    def __init__(self, response: Any) -> None:
        self._response = response
        self._pieces: AsyncIterator[bytes] = aiter(response.stream)

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._pieces

    async def aclose(self) -> None:
        if hasattr(self._pieces, "aclose"):
            await self._pieces.aclose()
        await self._response.aclose()


class _Stream:
    """The body that the client gets. Nothing of ours refers to it, so it is collected when the client drops it."""

    def __init__(self, call: _AsyncCall) -> None:
        self._call = call
        self._has_more = True
        self._finalizer = weakref.finalize(self, from_any_thread(call.leave))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if not self._has_more:
            raise StopAsyncIteration
        message = await self._call.next_message()
        self._has_more = message.get("more_body", False)
        return bytes(message.get("body", b""))

    async def aclose(self) -> None:
        if self._finalizer.detach():
            await self._call.close()
