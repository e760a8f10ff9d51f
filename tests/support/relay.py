"""An ASGI app that passes requests on unchanged, and keeps those to the chat route."""

import json

import httpx
from starlette.requests import Request


class Relay:
    def __init__(self, upstream):
        self.upstream, self.chats = upstream, []

    async def __call__(self, scope, receive, send):
        body = await Request(scope, receive).body()
        if scope["path"] == "/v1/chat/completions":
            self.chats.append(json.loads(body))
        async with (
            httpx.AsyncClient(base_url=self.upstream, trust_env=False, verify=False, timeout=60) as client,
            client.stream(scope["method"], scope["path"], headers=scope["headers"], content=body) as reply,
        ):
            await send({"type": "http.response.start", "status": reply.status_code, "headers": reply.headers.raw})
            async for piece in reply.aiter_raw():
                await send({"type": "http.response.body", "body": piece, "more_body": True})
            await send({"type": "http.response.body"})
