"""A small streaming reverse proxy, as an ASGI app."""

from __future__ import annotations

import asyncio
import ssl
from collections.abc import AsyncIterator

import aiohttp
from starlette.types import Receive, Scope, Send

from ..apis import api_for, chat
from ..apis.api import Api
from ..asgi.client import Client
from ..base.errors import CUT, SLOW, Failure, OwnFailure
from ..base.http import EVENT_STREAM, NDJSON, has_type, header
from ..engines import LLAMACPP, NDJSON_ROUTES
from ..upstream.host import Forwarder
from .connections import MAX_HEADER_BYTES, Connections, Request, failure_to_connect
from .forwarding import BaseUrl, request_headers, response_headers

_SHUTTING_DOWN = Failure("the proxy is shutting down", "shutting_down", 503)
_BAD_TARGET = Failure("the request's target must be a path", "invalid_request", 400)
_LARGE_REQUEST_HEADERS = Failure(
    f"the request's headers are over {MAX_HEADER_BYTES >> 10} KiB", "headers_too_large", 431
)
_WITHOUT_TRACE = ("/completions", *NDJSON_ROUTES, LLAMACPP.prompt_route)
_ENDS_OF_EVENTS = {EVENT_STREAM: (b"\n\n", b"\r\n\r\n", b"\r\r"), NDJSON: (b"\n",)}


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
        self._base_url = BaseUrl(upstream)
        self._key = key
        self._connections = Connections(connect_timeout, read_timeout, tls)
        self._open: set[_Call] = set()
        self._closing = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return
        api = api_for(scope["path"])
        if failure := self._objection_to(scope):
            await Client(send, api or chat.API).refuse(failure)
            return
        call = _Call(receive, send, api or chat.API, self._transparent)
        sent = request_headers(scope, self._key)
        headers = [(name.decode("latin-1"), value.decode(errors="replace")) for name, value in sent]
        # Such a request leaves nothing behind in the upstream, so at worst a second one generates again.
        may_be_repeated = scope["path"].endswith(_WITHOUT_TRACE) and not self._transparent
        request = Request(scope["method"], self._base_url.url_for(scope), headers, None, may_be_repeated)
        self._open.add(call)
        try:
            await call.run(self._connections, request)
        finally:
            self._open.discard(call)

    def _objection_to(self, scope: Scope) -> Failure | None:
        if self._closing:
            return _SHUTTING_DOWN
        if sum(len(name) + len(value) for name, value in scope["headers"]) > MAX_HEADER_BYTES:
            return _LARGE_REQUEST_HEADERS
        return None if scope["raw_path"].startswith(b"/") else _BAD_TARGET

    def cut_all(self) -> None:
        """End what is still open with an error."""
        self._closing = True
        for call in self._open:
            call.stop()

    async def close(self) -> None:
        await self._connections.close()


class _Call:
    """One request. A task of its own waits for the response's head, so that it can be cancelled.

    The body is relayed in the caller's task, which waits for a slow client. To stop that, the response is closed.
    """

    def __init__(self, receive: Receive, send: Send, api: Api, transparent: bool) -> None:
        self._api = api
        self._transparent = transparent
        self._receive = receive
        self._client = Client(send, api)
        self._uploaded = asyncio.Event()
        self._opening: asyncio.Task[None] | None = None
        self._response: aiohttp.ClientResponse | None = None
        self._is_stopped = False
        self._tail = b"\n\n"  # the last bytes that went out; an empty body ends between events

    async def run(self, connections: Connections, request: Request) -> None:
        self._opening = asyncio.create_task(self._open(connections, request))
        watcher = asyncio.create_task(self._watch())
        try:
            await asyncio.wait([self._opening])
            failure = await self._relay(self._opening)
            if not self._client.gone:
                await self._end(failure)
        finally:
            watcher.cancel()
            self.stop()

    def stop(self) -> None:
        """It cancels no send, as that may be carrying the end of a turn to a slow client."""
        self._is_stopped = True
        if self._response:
            self._response.close()  # a connection whose response was read whole has been handed back already
        elif self._opening:
            self._opening.cancel()

    async def _open(self, connections: Connections, request: Request) -> None:
        body = await self._body()
        may_be_repeated = request.may_be_repeated and isinstance(body, bytes)
        self._response = await connections.send(request._replace(body=body, may_be_repeated=may_be_repeated))

    async def _relay(self, opening: asyncio.Task[None]) -> Failure | None:
        """What went wrong, if anything. A call is stopped only for a shut-down, or for a client that has left."""
        if opening.cancelled():
            return _SHUTTING_DOWN
        try:
            opening.result()
            if self._response:
                await self._pass_on(self._response)
        except TimeoutError:
            return SLOW
        except (aiohttp.ClientError, OSError) as error:
            # aiohttp raises one shared object for every closed response, whose traceback would keep each request.
            error.__traceback__ = None
            if self._is_stopped:
                return _SHUTTING_DOWN
            return CUT if self._response else failure_to_connect(error)
        return None

    async def _pass_on(self, response: aiohttp.ClientResponse) -> None:
        client = self._client
        headers = response_headers(response.raw_headers)
        client.use_headers(headers)
        await client.forward({"type": "http.response.start", "status": response.status, "headers": headers})
        send = client.send
        content = response.content
        try:
            while (data := await content.readany()) and not client.gone:
                self._tail = data
                await send({"type": "http.response.body", "body": data, "more_body": True})
        except aiohttp.ClientError:
            if not client.gone and (rest := _unread(content)):
                self._tail = rest
                await send({"type": "http.response.body", "body": rest, "more_body": True})
            raise

    async def _end(self, failure: Failure | None) -> None:
        client = self._client
        should_report = failure is _SHUTTING_DOWN or not self._transparent
        if failure is None:
            await client.write(b"", last=True)
        elif not client.started:
            await client.refuse(failure)
        elif should_report and self._can_append_event():
            await client.write(self._api.error_ending(failure), last=True)
        else:
            raise OwnFailure(failure)  # a broken connection is the only honest ending left

    def _can_append_event(self) -> bool:
        headers = self._client.headers
        stream_type = self._api.stream_type
        if header(headers, b"content-length") or header(headers, b"content-encoding"):
            return False
        return has_type(headers, stream_type) and self._tail.endswith(_ENDS_OF_EVENTS[stream_type])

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

    async def _watch(self) -> None:
        await self._uploaded.wait()
        if self._client.gone or await self._client.disconnects(self._receive):
            self.stop()


def _unread(content: aiohttp.StreamReader) -> bytes:
    """When an upstream dies, aiohttp raises ahead of the bytes that it has buffered."""
    content.set_exception(None)  # type: ignore[arg-type]
    return content.read_nowait()
