"""Run by a clean environment's Python: the base install mounts and repairs."""

import json

import anyio
from starlette.applications import Starlette
from starlette.responses import StreamingResponse
from starlette.routing import Route

from harmony_sse import HarmonyMiddleware
from harmony_sse.upstream.calls import fetch, local_scope

WROTE = ["<|channel|>analysis<|message|>", "a", "b", "c", "<|end|><|channel|>final<|message|>", "Hi", "<|return|>"]


async def chat(request):
    events = [f"data: {json.dumps({'choices': [{'index': 0, 'delta': {'content': text}}]})}\n\n" for text in WROTE]
    return StreamingResponse(iter(events), media_type="text/event-stream")


app = Starlette(routes=[Route("/v1/chat/completions", chat, methods=["POST"])])
app.add_middleware(HarmonyMiddleware)
scope = local_scope("POST", "/v1/chat/completions", [])
request = {"model": "gpt-oss", "messages": [{"role": "user", "content": "Hi"}], "stream": True}
_, body = anyio.run(fetch, app, scope, json.dumps(request).encode(), 1 << 20)
assert b'{"content":"Hi"}' in body and b"<|" not in body and body.endswith(b"[DONE]\n\n"), body
