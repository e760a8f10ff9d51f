"""Connections to the upstream, and which requests may take one that has been used before.

Engines hang up unannounced: uvicorn after an exception, llama.cpp after a stream. A request that is sent just then
is lost. So only one that can be sent again takes a used connection, and it gets a new one if that proves dead.
"""

from __future__ import annotations

import ssl
from collections.abc import AsyncIterator
from time import monotonic
from types import SimpleNamespace
from typing import NamedTuple

import aiohttp
from yarl import URL

from . import failures

_IDLE_SECONDS = 2.0  # uvicorn closes a connection after 5
_STALE_SECONDS = 1.0  # one that dies later than this was alive, and the upstream may have acted on the request


class Request(NamedTuple):
    method: str
    url: URL
    headers: list[tuple[str, str]]
    body: bytes | AsyncIterator[bytes] | None
    may_be_repeated: bool


class Connections:
    def __init__(self, connect_timeout: float, read_timeout: float, tls: ssl.SSLContext | None) -> None:
        self._tls = tls
        self._timeout = aiohttp.ClientTimeout(
            total=None, connect=connect_timeout or None, sock_read=read_timeout or None
        )
        self._sessions: dict[bool, aiohttp.ClientSession] = {}  # by whether they keep connections

    async def send(self, request: Request) -> aiohttp.ClientResponse:
        if not request.may_be_repeated:
            return await self._send(request, None)
        began = monotonic()
        reuses: list[None] = []
        try:
            return await self._send(request, reuses)
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionError):
            if not reuses or monotonic() - began > _STALE_SECONDS:
                raise
        return await self._send(request, None)

    async def close(self) -> None:
        for session in self._sessions.values():
            await session.close()

    async def _send(self, request: Request, reuses: list[None] | None) -> aiohttp.ClientResponse:
        """With `reuses` it may take a used connection, and notes that there."""
        keeps = reuses is not None
        if keeps not in self._sessions:
            self._sessions[keeps] = self._session(keeps=keeps)
        return await self._sessions[keeps].request(
            request.method,
            request.url,
            headers=request.headers,
            data=request.body,
            allow_redirects=False,
            trace_request_ctx={"reuses": reuses},
        )

    def _session(self, *, keeps: bool) -> aiohttp.ClientSession:
        trace = aiohttp.TraceConfig()
        trace.on_connection_reuseconn.append(_note_reuse)
        tls = self._tls or True
        if keeps:
            connector = aiohttp.TCPConnector(limit=0, ssl=tls, keepalive_timeout=_IDLE_SECONDS)
        else:
            connector = aiohttp.TCPConnector(limit=0, ssl=tls, force_close=True)
        # Each argument overrides a default that is wrong for a proxy.
        return aiohttp.ClientSession(
            connector=connector,
            timeout=self._timeout,
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            max_line_size=failures.MAX_HEADER_BYTES,
            max_field_size=failures.MAX_HEADER_BYTES,
            read_bufsize=1 << 16,
            trace_configs=[trace] if keeps else None,
        )


async def _note_reuse(session: aiohttp.ClientSession, context: SimpleNamespace, _: object) -> None:
    context.trace_request_ctx["reuses"].append(None)
