"""A Starlette server whose scripted model leaks Harmony, repaired by one line.

Run it: uvicorn examples.server:app --port 8000
"""

import json
import re

import anyio
from sse_starlette import EventSourceResponse
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from harmony_sse import HarmonyMiddleware

ANSWER = "<|channel|>analysis<|message|>Read it out.<|end|><|start|>assistant<|channel|>final<|message|>At 06:10."
# Malformed as real output can be: the recipient stands twice.
CALL = (
    "<|channel|>analysis<|message|>Look it up.<|end|><|start|>assistant to=functions.tide_times"
    '<|channel|>commentary to=functions.tide_times <|constrain|>json<|message|>{"port":"Brest"}<|call|>'
)


async def chat(request):
    asked = await request.json()
    wrote = CALL if asked.get("tools") and asked["messages"][-1]["role"] != "tool" else ANSWER

    def reply(kind, **choice):
        choices = [{"index": 0, "finish_reason": None, **choice}]
        return {"id": "chatcmpl-1", "object": kind, "created": 1, "model": asked["model"], "choices": choices}

    async def events():
        yield json.dumps(reply("chat.completion.chunk", delta={"role": "assistant"}))
        for token in re.findall(r"<\|\w+\|>| ?\w+|.", wrote):
            await anyio.sleep(0.01)
            yield json.dumps(reply("chat.completion.chunk", delta={"content": token}))
        yield json.dumps(reply("chat.completion.chunk", delta={}, finish_reason="stop"))
        yield "[DONE]"

    if asked.get("stream"):
        return EventSourceResponse(events())
    return JSONResponse(reply("chat.completion", message={"role": "assistant", "content": wrote}, finish_reason="stop"))


async def models(request):
    return JSONResponse({"object": "list", "data": [{"id": "gpt-oss", "object": "model"}]})


routes = [Route("/v1/chat/completions", chat, methods=["POST"]), Route("/v1/models", models)]
bare = Starlette(routes=routes)  # the same server with no repairs, to put the proxy in front of

app = Starlette(routes=routes)
app.add_middleware(HarmonyMiddleware)
