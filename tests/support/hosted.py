"""One engine in several hosts' stacks, for servers to import by name."""

from fastapi import FastAPI
from starlette.applications import Starlette
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Mount

from harmony_sse import HarmonyMiddleware
from tests.support.harness import FINAL, HEADER_ERROR, THINK, HarmonyError, message, stream

ANSWER = "It is 144. " * 60  # long enough to be compressed
seen = set()


async def chat(request):
    """Each user's first turn fails, and the second leaks."""
    asked = await request.json()
    fails = asked["user"] not in seen
    seen.add(asked["user"])

    async def events():
        for packet in stream({"reasoning": "First."}, finish=None) if fails else stream(THINK, FINAL, ANSWER):
            yield packet
        if fails:
            raise HarmonyError(HEADER_ERROR)

    if asked.get("stream"):
        return StreamingResponse(events(), media_type="text/event-stream")
    if fails:
        raise HarmonyError(HEADER_ERROR)
    return JSONResponse(message(content=THINK + FINAL + ANSWER).content)


async def _pass(request, call_next):
    return await call_next(request)


def build(framework, place):
    app = framework()
    app.add_route("/v1/chat/completions", chat, methods=["POST"])
    if place == "inside":
        app.add_middleware(HarmonyMiddleware)
    app.add_middleware(BaseHTTPMiddleware, dispatch=_pass)
    app.add_middleware(GZipMiddleware)
    app.add_middleware(CORSMiddleware, allow_origins=["*"])
    if place == "outside":
        app.add_middleware(HarmonyMiddleware)
    return HarmonyMiddleware(app) if place == "around" else app


STACKS = {
    f"/{f.__name__}-{place}": (f, place) for f in (Starlette, FastAPI) for place in ("inside", "outside", "around")
}
app = Starlette(routes=[Mount(path, build(*stack)) for path, stack in STACKS.items()])
