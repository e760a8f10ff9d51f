"""The transport of a sync client.

The middleware runs on an event loop in one thread, which all callers share. All that blocks is handed back to the
caller's own thread, which does it while it waits: so Ctrl-C interrupts it, and nothing is read ahead of the client.
A plain event takes the short way, and never leaves that thread.
"""

from __future__ import annotations

import asyncio
import math
import os
import socket
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple, Self

import anyio
from starlette.types import Message

from ..background import SLOW_WORK, in_thread
from ..settings import Settings
from ..stream.template import Splice
from .call import Call
from .libraries import AnyTransport, DefaultClients
from .loop_thread import LoopThread
from .origins import Origins

_CLOSING_SECONDS = 5  # that a caller waits for the middleware to finish, such as for a slow callback


class _Process(NamedTuple):
    """What a forked process must not share with its parent."""

    id: int
    loop: LoopThread
    origins: Origins
    defaults: DefaultClients


def _new_process(settings: Settings) -> _Process:
    return _Process(os.getpid(), LoopThread(), Origins(settings), DefaultClients("Client"))


class HarmonyTransport(AnyTransport):  # type: ignore[misc]
    """Repairs the gpt-oss turns that a `Client` of httpx or httpx2 gets. All other traffic passes untouched.

    `transport` sends the requests, and is the place for TLS and proxy options. The rest is as for HarmonyMiddleware.
    """

    def __init__(self, transport: Any = None, settings: Settings | None = None, **options: Any) -> None:
        self.settings = Settings.of(settings, **options)
        self._inner = transport
        self._latest = _new_process(self.settings)

    def handle_request(self, request: Any) -> Any:
        process = self._process
        if not process.origins.may_claim(request):
            return self._send(request)
        request.read()
        call = _BlockingCall(request, self._send, process.loop, is_timed=bool(self.settings.stall_timeout))
        process.loop.start(partial(call.run, process.origins), call.finish)
        return call.response_for(call.next_message(), _Stream, call.library.SyncByteStream)

    def close(self) -> None:
        self._process.loop.stop(_CLOSING_SECONDS)
        for sender in filter(None, (self._inner, *self._process.defaults.take_all())):
            sender.close()

    def __enter__(self) -> Self:
        if self._inner:
            self._inner.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._inner:
            self._process.loop.stop(_CLOSING_SECONDS)
            self._inner.__exit__(*exception)
        else:
            self.close()

    @property
    def _process(self) -> _Process:
        if self._latest.id != os.getpid():
            self._latest = _new_process(self.settings)
        return self._latest

    def _send(self, request: Any) -> Any:
        if self._inner:
            return self._inner.handle_request(request)
        return self._process.defaults.send(request)


class _Job(NamedTuple):
    work: Callable[[], Any]
    result: asyncio.Future[Any]
    undo: Callable[[Any], object] | None  # for a result that nobody waits for any more


class _Ready(NamedTuple):
    body: bytes  # for the client


class _BlockingCall(Call):
    def __init__(self, request: Any, send: Callable[[Any], Any], loop: LoopThread, *, is_timed: bool) -> None:
        """`is_timed`: the engine's silence is measured, so the time that the client takes must not count."""
        super().__init__(request)
        self._send_upstream = send
        self._loop = loop
        self._is_timed = is_timed
        self._inbox: SimpleQueue[Message | _Job | Exception] = SimpleQueue()
        self._computing: set[_Job] = set()  # the jobs that are no I/O
        self._ending = self.closed_error()
        self._is_done = threading.Event()

    # On the caller's thread

    def next_message(self) -> Message:
        try:
            while isinstance(item := self._inbox.get(), _Job):
                if (body := self._do(item)) is not None:
                    return {"type": "http.response.body", "body": body, "more_body": True}
        except BaseException:
            self.close()
            raise
        if isinstance(item, Exception):
            self._inbox.put(item)  # for any later read
            raise item
        return item

    def drop(self) -> None:
        self._loop.call_soon(self.leave)

    def close(self) -> None:
        self.drop()
        if self._loop.can_be_waited_for:
            self._is_done.wait(_CLOSING_SECONDS)

    def _do(self, job: _Job) -> bytes | None:
        """Returns what has come by the short way."""
        if job.result.done():
            return None
        value, error = _outcome_of(job.work)
        if type(value) is _Ready:
            self._inbox.put(job)  # the middleware still waits for a piece
            return value.body
        self._loop.call_soon(_settle, job, value, error)
        return None

    # On the event loop

    async def run(self, origins: Origins) -> None:
        SLOW_WORK.set(self._compute)
        self._ending = await self.serve(origins.middleware_for(self.request))

    def finish(self) -> None:
        self._inbox.put(self._ending)
        self._is_done.set()

    def leave(self) -> None:
        super().leave()
        for job in self._computing:
            _settle(job, *_outcome_of(job.work))

    async def _open(self, request: Any) -> Any:
        work = partial(self._send_upstream, request)
        if request.method == "GET":  # a look-up may go on beside the request, and after it
            return await in_thread(work, may_abandon=True)
        return await self._hand_over(work, lambda response: response.close()).result

    def _pieces_of(self, request: Any, response: Any) -> _Pieces:
        needs_a_thread = request.method == "GET" or (self._is_timed and not _can_be_interrupted(response))
        short_way = None if needs_a_thread or self._is_timed else self._short_way
        return _Pieces(response, partial(self._read, needs_a_thread), short_way)

    async def _deliver(self, message: Message) -> None:
        self._inbox.put(message)
        if self._is_timed and message.get("more_body"):
            await self._compute(lambda: None)

    async def _read(self, needs_a_thread: bool, pieces: _Pieces) -> Any:
        has_said_all = anyio.current_effective_deadline() < math.inf  # so the caller must be free to take the ending
        if needs_a_thread or has_said_all:
            return await in_thread(pieces.read, may_abandon=True)
        return await self._hand_over(pieces.read_for_client).result

    async def _compute(self, work: Callable[[], Any]) -> Any:
        if self._has_left:
            return work()
        job = self._hand_over(work)
        self._computing.add(job)
        try:
            return await job.result
        finally:
            self._computing.discard(job)

    def _hand_over(self, work: Callable[[], Any], undo: Callable[[Any], object] | None = None) -> _Job:
        job = _Job(work, asyncio.get_running_loop().create_future(), undo)
        self._inbox.put(job)
        return job


def _outcome_of(work: Callable[[], Any]) -> tuple[Any, Exception | None]:
    try:
        return work(), None
    except Exception as error:
        return None, error


def _settle(job: _Job, value: Any, error: Exception | None) -> None:
    if job.result.done():
        if job.undo and error is None:
            job.undo(value)
    elif error:
        job.result.set_exception(error)
    else:
        job.result.set_result(value)


class _Pieces:
    """They are read on one thread, and may be closed from another meanwhile."""

    def __init__(self, response: Any, wait_for: Callable[[_Pieces], Any], short_way: Splice | None) -> None:
        self._response = response
        self._wait_for = wait_for
        self._short_way = short_way
        self._pieces: Iterator[bytes] = iter(response.stream)
        self._lock = threading.Lock()
        self._is_reading = False
        self._is_closed = False

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while (piece := await self._wait_for(self)) is not None:
            yield piece

    async def aclose(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._is_reading:
                self._interrupt()
                return
        self._response.close()

    def read_for_client(self) -> _Ready | bytes | None:
        piece = self.read()
        with self._lock:  # once they are closed, the middleware goes on with the reply
            body = self._short_way(piece) if piece and self._short_way and not self._is_closed else None
        return piece if body is None else _Ready(body)

    def read(self) -> bytes | None:
        with self._lock:
            if self._is_closed:
                return None
            self._is_reading = True
        try:
            return next(self._pieces, None)
        finally:
            with self._lock:
                self._is_reading = False
                was_closed = self._is_closed
            if was_closed:
                self._response.close()

    def _interrupt(self) -> None:
        """To close a socket does not wake its reader."""
        if _can_be_interrupted(self._response):
            with suppress(OSError, TypeError):
                connection = self._response.extensions["network_stream"].get_extra_info("socket")
                socket.socket.shutdown(connection, socket.SHUT_RDWR)


def _can_be_interrupted(response: Any) -> bool:
    """Under HTTP/2 its socket has other requests too."""
    return "network_stream" in response.extensions and response.extensions.get("http_version") != b"HTTP/2"


class _Stream:
    """The body that the client gets. Nothing of ours refers to it, so it is collected when the client drops it."""

    def __init__(self, call: _BlockingCall) -> None:
        self._call = call
        self._finalizer = weakref.finalize(self, call.drop)

    def __iter__(self) -> Iterator[bytes]:
        has_more = True
        while has_more:
            message = self._call.next_message()
            has_more = message.get("more_body", False)
            yield message.get("body", b"")

    def close(self) -> None:
        if self._finalizer.detach():
            self._call.close()
