"""Connections to the upstream, and which requests may take one that has been used before.

Engines hang up unannounced: uvicorn after an exception, llama.cpp after a stream. A request that is sent just then
is lost. So only one that can be sent again takes a used connection, and it gets a new one if that proves dead.
"""

from __future__ import annotations

import errno
import ssl
from collections.abc import AsyncIterator
from functools import cached_property
from time import monotonic
from types import SimpleNamespace
from typing import NamedTuple

import aiohttp
from yarl import URL

from ..base.errors import CUT_CONNECTION, UNREACHABLE, Failure

MAX_HEADER_BYTES = 128 << 10  # all those of a request, and each of a response

_IDLE_SECONDS = 2.0  # uvicorn closes a connection after 5
_STALE_SECONDS = 1.0  # one that dies later than this was alive, and the upstream may have acted on the request


def failure_to_connect(error: Exception) -> Failure:
    """None quotes the upstream's address."""
    number = getattr(error, "errno", None)
    if isinstance(error, aiohttp.ClientSSLError):
        return _down("TLS failed; for a private authority, pass --ca-file", "upstream_tls")
    if number in (errno.EMFILE, errno.ENFILE):
        return _down("the proxy is out of file descriptors; raise its limit (ulimit -n)", "out_of_descriptors")
    if number == errno.ECONNREFUSED:
        return _down("the connection was refused", "upstream_refused")
    if isinstance(error, aiohttp.ClientResponseError) and error.message.startswith(
        ("Got more than", "Too many headers")
    ):
        return Failure("the upstream's headers are too large", "upstream_unavailable", cause="headers_too_large")
    if isinstance(error, aiohttp.ServerDisconnectedError) or number in (errno.ECONNRESET, errno.EPIPE):
        return _down("it closed the connection without an answer", CUT_CONNECTION)
    return UNREACHABLE


def _down(why: str, cause: str) -> Failure:
    return Failure(f"the upstream cannot be reached: {why}", "upstream_unavailable", cause=cause)


class Request(NamedTuple):
    method: str
    url: URL
    headers: list[tuple[str, str]]
    body: bytes | AsyncIterator[bytes] | None
    may_be_repeated: bool


class Connections:
    def __init__(self, connect_timeout: float, read_timeout: float, tls: ssl.SSLContext | None) -> None:
        self._tls: ssl.SSLContext | bool = tls or True
        self._timeout = aiohttp.ClientTimeout(
            total=None, connect=connect_timeout or None, sock_read=read_timeout or None
        )
        self._sessions: list[aiohttp.ClientSession] = []

    async def send(self, request: Request) -> aiohttp.ClientResponse:
        reuses: list[object] = []
        if request.may_be_repeated:
            began = monotonic()
            try:
                return await _send(self._keeping, request, reuses)
            except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionError) as error:
                was_stale = bool(reuses) and monotonic() - began <= _STALE_SECONDS
                if not was_stale or _had_begun_to_answer(error):
                    raise
        return await _send(self._closing, request, reuses)

    async def close(self) -> None:
        for session in self._sessions:
            await session.close()

    # A session can be made only inside the event loop.

    @cached_property
    def _keeping(self) -> aiohttp.ClientSession:
        traces = aiohttp.TraceConfig()
        traces.on_connection_reuseconn.append(_note_reuse)
        return self._session(aiohttp.TCPConnector(limit=0, ssl=self._tls, keepalive_timeout=_IDLE_SECONDS), [traces])

    @cached_property
    def _closing(self) -> aiohttp.ClientSession:
        return self._session(aiohttp.TCPConnector(limit=0, ssl=self._tls, force_close=True), [])

    def _session(self, connector: aiohttp.TCPConnector, traces: list[aiohttp.TraceConfig]) -> aiohttp.ClientSession:
        # Each argument overrides a default that is wrong for a proxy.
        session = aiohttp.ClientSession(
            connector=connector,
            timeout=self._timeout,
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
            read_bufsize=1 << 16,
            trace_configs=traces,
        )
        self._sessions.append(session)
        return session


async def _send(session: aiohttp.ClientSession, request: Request, reuses: list[object]) -> aiohttp.ClientResponse:
    return await session.request(
        request.method,
        request.url,
        headers=request.headers,
        data=request.body,
        allow_redirects=False,
        trace_request_ctx={"reuses": reuses},
    )


async def _note_reuse(session: aiohttp.ClientSession, context: SimpleNamespace, reuse: object) -> None:
    context.trace_request_ctx["reuses"].append(reuse)


def _had_begun_to_answer(error: Exception) -> bool:
    """Then the error holds the part of the head that came, in place of a text."""
    return isinstance(error, aiohttp.ServerDisconnectedError) and not isinstance(error.message, str)
