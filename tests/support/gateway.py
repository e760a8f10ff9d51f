"""A gateway as operators write them: it guards, redacts, adds instructions and tools, and filters the reply."""

import json

import httpx
from fastapi import FastAPI, Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from harmony_sse import HarmonyMiddleware
from tests.support.harness import CHAT, tools

KEY = {"authorization": "Bearer right"}
INSTRUCTION = "Answer as the harbour master."
CARD, BANNED, SECRET = "4111-1111", "[banned]", "hunter"
ADDED_TOOL, FORBIDDEN_TOOL = "tide_times", "open_locks"


def rewritten(request):
    messages = json.loads(json.dumps(request["messages"]).replace(CARD, "XXXX"))
    offered = [*request.get("tools", []), *tools(ADDED_TOOL)]
    return {**request, "messages": [{"role": "system", "content": INSTRUCTION}, *messages], "tools": offered}


class ReplyFilter:
    """It knows the fields of the chat API, and nothing of token ids."""

    def __init__(self, request):
        self.blanked = [name for name in ("content", "reasoning") if f"[no {name}]" in json.dumps(request)]
        self.drops_calls = False

    def __call__(self, reply):
        for choice in reply.get("choices", []):
            fields = choice.get("delta") or choice.get("message") or {}
            for name in ("content", "reasoning", "reasoning_content"):
                if fields.get(name):
                    fields[name] = "" if name.split("_")[0] in self.blanked else fields[name].replace(SECRET, "***")
            self.drops_calls |= FORBIDDEN_TOOL in json.dumps(fields.get("tool_calls"))
            if self.drops_calls:
                fields.pop("tool_calls", None)
                choice["finish_reason"] = choice.get("finish_reason") and "stop"
        return reply


def gateway(engine_url, *, is_mounted):
    app = FastAPI()

    @app.post(CHAT)
    async def chat(incoming: Request):
        request = await incoming.json()
        if BANNED in json.dumps(request):
            return JSONResponse({"error": {"message": "not here"}}, 403)
        filtered = ReplyFilter(request)

        async def events():
            async with httpx.AsyncClient() as client, client.stream("POST", url, json=rewritten(request)) as reply:
                async for line in reply.aiter_lines():
                    is_chunk = line.startswith("data: {")
                    yield f"data: {json.dumps(filtered(json.loads(line[6:])))}\n" if is_chunk else f"{line}\n"

        url = engine_url + CHAT
        if request.get("stream"):
            return StreamingResponse(events(), media_type="text/event-stream")
        async with httpx.AsyncClient() as client:
            reply = await client.post(url, json=rewritten(request))
        return JSONResponse(filtered(reply.json()), reply.status_code)

    @app.api_route("/v1/models", methods=["GET"])
    @app.api_route("/{path:path}", methods=["POST"])
    async def anything_else(incoming: Request):
        headers = {"content-type": "application/json"}
        async with httpx.AsyncClient() as client:
            url = engine_url + incoming.url.path
            reply = await client.request(incoming.method, url, content=await incoming.body(), headers=headers)
        return Response(reply.content, reply.status_code, media_type=reply.headers.get("content-type"))

    if is_mounted:
        app.add_middleware(HarmonyMiddleware)

    @app.middleware("http")
    async def guard(incoming, call_next):
        has_key = incoming.headers.get("authorization") == KEY["authorization"]
        if incoming.url.path.startswith("/v1/chat") and not has_key:
            return JSONResponse({"error": {"message": "no key"}}, 401)
        return await call_next(incoming)

    return app
