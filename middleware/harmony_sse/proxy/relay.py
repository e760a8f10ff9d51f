"""A small streaming reverse proxy, as an ASGI app."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterable

import aiohttp
from starlette.types import Receive, Scope, Send
from yarl import URL

from ..base.errors import CUT_CONNECTION, TIMED_OUT, Failure, Refusal
from ..exchange.client import Client
from ..exchange.host import Forwarder
from ..exchange.messages import Headers, header, is_event_stream, without
from ..wires import chat, wire_for
from ..wires.wire import Wire

_HOP_BY_HOP = (
    b"connection", b"keep-alive", b"proxy-authenticate", b"proxy-authorization", b"proxy-connection", b"te",
    b"trailer", b"transfer-encoding", b"upgrade",
)  # fmt: skip
_READ_AHEAD = 4  # chunks of at most 128 KiB; past them, a slow client slows its upstream
_BLANK_LINES = (b"\n\n", b"\r\n\r\n", b"\r\r")

_DOWN = Failure("the upstream cannot be reached", "upstream_unavailable")
_TIMED_OUT = Failure("the upstream timed out", TIMED_OUT, 504)
_CUT = Failure("the upstream closed the connection before its response was complete", CUT_CONNECTION)
_SHUTTING_DOWN = Failure("the proxy is shutting down", "shutting_down", 503)
_BAD_TARGET = Failure("the request's target must be a path", "invalid_request", 400)


class Relay(Forwarder):
    def __init__(self, upstream: str, connect_timeout: float, read_timeout: float, transparent: bool = False) -> None:
        """`transparent`: when the upstream cuts a stream, cut the client's too, and add no error event."""
        self._transparent = transparent
        self._upstream = URL(upstream)
        self._timeout = aiohttp.ClientTimeout(
            total=None, connect=connect_timeout or None, sock_read=read_timeout or None
        )
        self._session: aiohttp.ClientSession | None = None
        self._open: set[asyncio.Task[Failure | None]] = set()
        self._closing = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
        elif self._closing:
            await Client(send).refuse(_SHUTTING_DOWN)
        elif not scope["raw_path"].startswith(b"/"):
            await Client(send).refuse(_BAD_TARGET)
        else:
            call = _Call(receive, send, wire_for(scope["path"]) or chat.WIRE, self._transparent)
            pump = asyncio.create_task(call.pump(self._connect(), self._target(scope), scope))
            self._open.add(pump)
            try:
                await call.deliver(pump)
            finally:
                self._open.discard(pump)

    def cut_all(self) -> None:
        """End what is still open with an error."""
        self._closing = True
        for pump in self._open:
            pump.cancel()

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    def _target(self, scope: Scope) -> URL:
        # Built from parts and never joined, so that no request can name another host.
        base = self._upstream
        path = base.raw_path.rstrip("/") + scope["raw_path"].decode("latin-1")
        query = scope["query_string"].decode("latin-1")
        return URL.build(scheme=base.scheme, authority=base.raw_authority, path=path, query_string=query, encoded=True)

    def _connect(self) -> aiohttp.ClientSession:
        # Each argument overrides a default that is wrong for a proxy.
        self._session = self._session or aiohttp.ClientSession(
            # uvicorn after a 500, and llama.cpp after a stream, hang up unannounced. A request sent on such a
            # connection is lost, and could not safely be sent again. So each gets a new one.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=self._timeout,
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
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

    async def pump(self, session: aiohttp.ClientSession, url: URL, scope: Scope) -> Failure | None:
        sent = without(_end_to_end(scope["headers"]), b"host", b"expect")
        headers = [(name.decode("latin-1"), value.decode(errors="replace")) for name, value in sent]
        failure = _DOWN
        try:
            body = await self._body()
            request = session.request(scope["method"], url, headers=headers, data=body, allow_redirects=False)
            async with request as response:
                failure = _CUT
                self._queue.put_nowait((response.status, _end_to_end(response.raw_headers)))
                while data := await response.content.readany():
                    self._queue.put_nowait(data)
                    await self._room.acquire()
        except TimeoutError:
            return _TIMED_OUT
        except (aiohttp.ClientError, OSError):
            return failure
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
                failure = _SHUTTING_DOWN if pump.cancelled() else pump.result()
                await self._end(failure, tail)
        finally:
            watcher.cancel()
            pump.cancel()

    async def _end(self, failure: Failure | None, tail: bytes) -> None:
        client = self._client
        should_report = failure is _SHUTTING_DOWN or not self._transparent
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


def _end_to_end(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    lowered = [(name.lower(), value) for name, value in headers]
    hop_by_hop = list(_HOP_BY_HOP)
    for name, value in lowered:
        if name == b"connection":
            hop_by_hop += [word.strip().lower() for word in value.split(b",")]
    return without(lowered, *hop_by_hop)
