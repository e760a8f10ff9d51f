"""Drives an ASGI app with no server and no sockets."""

import asyncio
import gc
import json
import tracemalloc

from harmony_sse.base.http import with_json_body
from harmony_sse.upstream.calls import QUESTION, REPEAT, local_scope
from harmony_sse.upstream.host import Forwarder

REQUEST = {"model": "gpt-oss", "messages": [{"role": "user", "content": "Go."}], "stream": True}
PROMPT = b'{"tokens": [200006, 173781]}'
PROMPT_AS_TEXT = b'{"prompt": "<|start|>user<|message|>Go.<|end|><|start|>assistant"}'


class _Engine(Forwarder):
    """It counts as the engine itself, and not as a gateway, so the defaults are that engine's."""

    def __init__(self, app):
        self.app = app

    def __call__(self, scope, receive, send):
        return self.app(scope, receive, send)


def engine(stream, gate=None):
    """Plays a stream as fast as it is taken. With a `gate`, it waits there before the last events."""
    parts = [{"type": "http.response.body", "body": packet, "more_body": True} for packet in stream.packets]
    listing = json.dumps({"data": stream.cards}).encode()

    async def app(scope, receive, send):
        await receive()
        kind = stream.kind if scope["method"] == "POST" else b"application/json"
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", kind)]})
        if scope.get(REPEAT) == QUESTION:
            prompt = PROMPT if scope["path"].endswith("/tokenize") else PROMPT_AS_TEXT
            return await send({"type": "http.response.body", "body": prompt})
        if scope["method"] != "POST":
            return await send({"type": "http.response.body", "body": listing})
        for at in range(len(parts) - 3):
            await send(parts[at])
        if gate:
            await gate()
        for part in parts[-3:]:
            await send(part)
        return await send({"type": "http.response.body", "body": b""})

    return _Engine(app)


async def _discard(message):
    return None


async def call(app, path, body, send=_discard):
    inbox = [{"type": "http.request", "body": body}]

    async def receive():
        return inbox.pop() if inbox else await asyncio.Future()

    await app(local_scope("POST", path, with_json_body([], len(body))), receive, send)


async def output(app, path, body):
    parts = []

    async def send(message):
        parts.append(message.get("body", b""))

    await call(app, path, body, send)
    return b"".join(parts)


async def bytes_per_stream(stream, wrap, count=30):
    """With `count` streams held open just before their ends."""
    opened, waiting = asyncio.Event(), []

    async def gate():
        waiting.append(None)
        await opened.wait()

    app, body = wrap(engine(stream, gate)), json.dumps(REQUEST).encode()
    opened.set()
    await call(app, stream.path, body)  # fills the caches that all streams share
    opened.clear()
    gc.collect()
    tracemalloc.start()
    tasks = [asyncio.create_task(call(app, stream.path, body)) for _ in range(count)]
    while len(waiting) <= count:
        await asyncio.sleep(0.01)
    gc.collect()
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    opened.set()
    await asyncio.gather(*tasks)
    return size / count
