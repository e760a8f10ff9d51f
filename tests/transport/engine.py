"""An engine over a socket that signs as vLLM and sends raw Harmony. The user's message says what it does."""

import json

import anyio
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, StreamingResponse

from tests.support.harness import CHAT, DONE, FINAL, HEADER_ERROR, THINK, chunk, error_event, message, stream
from tests.support.servers import wait_for

MEGABYTES = 200
WORDS = [" a", " <", " b", " <", "|", " c"] * 200


def asking(said, **fields):
    return {"model": "gpt-oss", "messages": [{"role": "user", "content": said}], "stream": True, **fields}


class Engine:
    url = ""

    def __init__(self, owner="Cerebras"):
        self.owner = owner
        self.reset()

    def reset(self):
        self.seen, self.asked, self.running, self.sent = [], [], set(), []

    @property
    def chat(self):
        return self.url + CHAT

    def wait_until_stopped(self):
        wait_for(lambda: self.asked and not self.running, 5)

    async def __call__(self, scope, receive, send):
        request = Request(scope, receive)
        self.seen.append(request)
        body = await request.body()
        if scope["path"].startswith(("/old/", "/lost/")):
            moved = scope["path"].removeprefix("/old") if "old" in scope["path"] else "/elsewhere"
            return await RedirectResponse(moved)(scope, receive, send)
        if scope["path"].endswith("/models"):
            return await JSONResponse({"data": [{"id": "gpt-oss", "owned_by": self.owner}]})(scope, receive, send)
        if not scope["path"].endswith(CHAT):
            return await JSONResponse({"got": body.decode()}, 202)(scope, receive, send)
        running, asked = self.running, json.loads(body)
        running.add(request)
        self.asked.append(asked)
        try:
            return await self._answer(asked, scope, receive, send)
        finally:
            running.discard(request)

    async def _answer(self, asked, scope, receive, send):
        said = asked["messages"][-1]["content"]
        if said == "hang":
            await receive()
        elif not asked.get("stream"):
            await JSONResponse(message(content=THINK + FINAL + said).content)(scope, receive, send)
        else:
            await StreamingResponse(self._events(said), media_type="text/event-stream")(scope, receive, send)

    async def _events(self, said):
        sent, is_first = self.sent, len(self.asked) == 1
        if said in ("fail once", "stall once") and is_first:
            yield b"".join(stream({"reasoning": "First."}, finish=None))
            await anyio.sleep(30 if said == "stall once" else 0)
            yield error_event(HEADER_ERROR) + DONE
            return
        yield b"".join(stream(THINK, FINAL, said, finish=None))
        if said == "die":
            raise RuntimeError
        for _ in range({"endless": 600, "flood": MEGABYTES}.get(said, 0)):
            sent.append(None)
            yield chunk({"content": "x" * (10**6 if said == "flood" else 1)})
            await anyio.sleep(0.02 if said == "endless" else 0)
        for word in WORDS if said == "words" else ():
            yield chunk({"content": word})
        await anyio.sleep(30 if said == "silent" else 0)
        yield chunk({}, "stop") + DONE
        await anyio.sleep(30 if said == "linger" else 0)
