"""Small requests from a command to an engine, through the relay that the proxy uses."""

from __future__ import annotations

import asyncio
from typing import Self

from ..base.codec import Json, dumps, load_object
from ..base.errors import Failure, Refusal
from ..exchange.messages import fetch, local_scope, with_json_body
from ..proxy.relay import Relay

_MAX_ANSWER = 16 << 20


class Upstream:
    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        self._relay = Relay(url, timeout, timeout)
        self._timeout = timeout
        self._headers = [(b"authorization", f"Bearer {api_key.strip()}".encode())] if api_key else []

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._relay.close()

    async def ask(self, route: str, request: Json | None = None) -> tuple[int, Json]:
        """The status and the JSON answer. With no request it is a GET."""
        path = f"/v1/{route}"
        if request:
            body = dumps(request)
            scope = local_scope("POST", path, with_json_body(self._headers, len(body)))
        else:
            body = b""
            scope = local_scope("GET", path, self._headers)
        try:
            async with asyncio.timeout(self._timeout):
                status, answer = await fetch(self._relay, scope, body, _MAX_ANSWER)
            return status, load_object(answer) or {}
        except TimeoutError:
            return 504, Failure("the upstream timed out", "upstream_timeout").body()
        except Refusal as refusal:
            return refusal.failure.status, refusal.failure.body()
