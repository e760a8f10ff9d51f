"""Small requests from a command to an engine, through the relay that the proxy uses."""

from __future__ import annotations

import asyncio
import ssl
from typing import Self

from starlette.types import ASGIApp

from ..base.codec import Json, dumps, load_object
from ..base.errors import Failure, Refusal
from ..exchange.messages import fetch, local_scope, with_json_body
from ..proxy.relay import Relay

MAX_ANSWER = 16 << 20


class Upstream:
    def __init__(self, url: str, api_key: str | None, timeout: float, tls: ssl.SSLContext | None = None) -> None:
        self.relay = Relay(url, timeout, timeout, tls=tls)
        self._timeout = timeout
        self._headers = [(b"authorization", f"Bearer {api_key.strip()}".encode())] if api_key else []

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.relay.close()

    async def ask(self, route: str) -> tuple[int, Json]:
        """The status and the JSON answer of a GET."""
        status, answer = await self.call(self.relay, route)
        return status, load_object(answer) or {}

    async def call(self, app: ASGIApp, route: str, request: Json | None = None) -> tuple[int, bytes]:
        """`app` is the relay, or stands before it."""
        path = f"/v1/{route}"
        if request:
            body = dumps(request)
            scope = local_scope("POST", path, with_json_body(self._headers, len(body)))
        else:
            body = b""
            scope = local_scope("GET", path, self._headers)
        try:
            async with asyncio.timeout(self._timeout):
                return await fetch(app, scope, body, MAX_ANSWER)
        except TimeoutError:
            failure = Failure("the upstream timed out", "upstream_timeout", 504)
        except Refusal as refusal:
            failure = refusal.failure
        return failure.status, dumps(failure.body())
