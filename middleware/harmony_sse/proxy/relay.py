"""A small streaming reverse proxy, as an ASGI app."""

from __future__ import annotations

import asyncio
import ssl
from collections.abc import AsyncIterator

import aiohttp
from starlette.types import Receive, Scope, Send
from yarl import URL

from ..base.errors import Failure, Refusal
from ..exchange.client import Client
from ..exchange.host import Forwarder
from ..exchange.messages import Headers, header, is_event_stream
from ..wires import chat, wire_for
from ..wires.wire import Wire
from . import failures
from .forwarding import Destination, request_headers, response_headers

_READ_AHEAD = 4  # chunks of at most 128 KiB; past them, a slow client slows its upstream
_BLANK_LINES = (b"\n\n", b"\r\n\r\n", b"\r\r")


class Relay(Forwarder):
    def __init__(
        self,
        upstream: str,
        connect_timeout: float,
        read_timeout: float,
        transparent: bool = False,
        *,
        key: str = "",
        tls: ssl.SSLContext | None = None,
    ) -> None:
        """`transparent`: when the upstream cuts a stream, cut the client's too, and add no error event."""
        self._transparent = transparent
        self._destination = Destination(upstream)
        self._key = key
        self._tls = tls
        self._timeout = aiohttp.ClientTimeout(
            total=None, connect=connect_timeout or None, sock_read=read_timeout or None
        )
        self._session: aiohttp.ClientSession | None = None
        self._open: set[asyncio.Task[Failure | None]] = set()
        self._closing = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return
        wire = wire_for(scope["path"]) or chat.WIRE
        if failure := self._objection_to(scope):
            await Client(send, wire.error_body).refuse(failure)
            return
        call = _Call(receive, send, wire, self._transparent)
        url = self._destination.url_for(scope)
        pump = asyncio.create_task(call.pump(self._connect(), scope["method"], url, request_headers(scope, self._key)))
        self._open.add(pump)
        try:
            await call.deliver(pump)
        finally:
            self._open.discard(pump)

    def _objection_to(self, scope: Scope) -> Failure | None:
        if self._closing:
            return failures.SHUTTING_DOWN
        if sum(len(name) + len(value) for name, value in scope["headers"]) > failures.MAX_HEADER_BYTES:
            return failures.LARGE_REQUEST_HEADERS
        return None if scope["raw_path"].startswith(b"/") else failures.BAD_TARGET

    def cut_all(self) -> None:
        """End what is still open with an error."""
        self._closing = True
        for pump in self._open:
            pump.cancel()

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    def _connect(self) -> aiohttp.ClientSession:
        # Each argument overrides a default that is wrong for a proxy.
        self._session = self._session or aiohttp.ClientSession(
            # uvicorn after a 500, and llama.cpp after a stream, hang up unannounced. A request sent on such a
            # connection is lost, and could not safely be sent again. So each gets a new one.
            connector=aiohttp.TCPConnector(limit=0, force_close=True, ssl=self._tls or True),
            timeout=self._timeout,
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            max_line_size=failures.MAX_HEADER_BYTES,
            max_field_size=failures.MAX_HEADER_BYTES,
            read_bufsize=1 << 16,
        )
        return self._session


class _Call:
    """When an upstream dies, aiohttp raises ahead of bytes that it has buffered. So a task of its own reads ahead."""

    def __init__(self, receive: Receive, send: Send, wire: Wire, transparent: bool) -> None:
        self._wire = wire
        self._transparent = transparent
        self._receive = receive
        self._client = Client(send, wire.error_body)
        self._queue: asyncio.Queue[bytes | tuple[int, Headers] | None] = asyncio.Queue()
        self._room = asyncio.Semaphore(_READ_AHEAD)
        self._uploaded = asyncio.Event()

    async def pump(self, session: aiohttp.ClientSession, method: str, url: URL, sent: Headers) -> Failure | None:
        headers = [(name.decode("latin-1"), value.decode(errors="replace")) for name, value in sent]
        has_answered = False
        try:
            body = await self._body()
            async with session.request(method, url, headers=headers, data=body, allow_redirects=False) as response:
                has_answered = True
                self._queue.put_nowait((response.status, response_headers(response.raw_headers)))
                while data := await response.content.readany():
                    self._queue.put_nowait(data)
                    await self._room.acquire()
        except TimeoutError:
            return failures.SLOW
        except (aiohttp.ClientError, OSError) as error:
            return failures.CUT if has_answered else failures.before_response(error)
        return None

    async def deliver(self, pump: asyncio.Task[Failure | None]) -> None:
        client = self._client
        send = client.send
        tail = b"\n\n"  # an empty body ends between events
        pump.add_done_callback(lambda _: self._queue.put_nowait(None))
        watcher = asyncio.create_task(self._watch(pump))
        try:
            while (item := await self._queue.get()) is not None and not client.gone:
                if isinstance(item, bytes):
                    self._room.release()
                    tail = item
                    await send({"type": "http.response.body", "body": item, "more_body": True})
                else:
                    status, headers = item
                    client.use_headers(headers)
                    await client.forward({"type": "http.response.start", "status": status, "headers": headers})
            if not client.gone:
                failure = failures.SHUTTING_DOWN if pump.cancelled() else pump.result()
                await self._end(failure, tail)
        finally:
            watcher.cancel()
            pump.cancel()

    async def _end(self, failure: Failure | None, tail: bytes) -> None:
        client = self._client
        should_report = failure is failures.SHUTTING_DOWN or not self._transparent
        if failure is None:
            await client.write(b"", last=True)
        elif not client.started:
            await client.refuse(failure)
        elif should_report and self._can_append_event(tail):
            await client.write(self._wire.error_ending(failure), last=True)
        else:
            raise Refusal(failure)  # a broken connection is the only honest ending left

    def _can_append_event(self, tail: bytes) -> bool:
        headers = self._client.headers
        if header(headers, b"content-length") or header(headers, b"content-encoding"):
            return False
        return is_event_stream(headers) and tail.endswith(_BLANK_LINES)

    async def _body(self) -> bytes | AsyncIterator[bytes] | None:
        first = await self._next_part()
        if self._uploaded.is_set():
            return first or None
        return self._streamed_body(first)

    async def _streamed_body(self, first: bytes) -> AsyncIterator[bytes]:
        yield first
        while not self._uploaded.is_set():
            yield await self._next_part()

    async def _next_part(self) -> bytes:
        message = await self._receive()
        if message["type"] == "http.disconnect":
            self._client.leave()
        if not message.get("more_body"):
            self._uploaded.set()
        if self._client.gone:
            raise ConnectionAbortedError  # half a request must not pass for a whole one
        return bytes(message.get("body", b""))

    async def _watch(self, pump: asyncio.Task[Failure | None]) -> None:
        await self._uploaded.wait()
        if not self._client.gone:
            await self._receive()
        self._client.leave()
        pump.cancel()
