"""The servers of the socket benchmarks. The query says how many events to send, and how often."""

import asyncio
import logging
import time
from urllib.parse import parse_qsl

from starlette.responses import PlainTextResponse

from harmony_sse import HarmonyMiddleware
from tests.support.harness import DONE, chunk

logging.getLogger("harmony_sse").setLevel(logging.ERROR)
HEAD, TAIL = chunk({"content": "@"}).split(b"@")


async def engine(scope, receive, send):
    """Raw Harmony reasoning, so that every event is rewritten. Each event's text is its stream and number."""
    query = {key: float(value) for key, value in parse_qsl(scope["query_string"].decode())}
    await receive()
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
    opening = chunk({"role": "assistant"}) + chunk({"content": "<|channel|>analysis<|message|>"})
    await send({"type": "http.response.body", "body": opening, "more_body": True})
    for number in range(int(query["events"])):
        due = query["start"] + number * query["gap"]
        await asyncio.sleep(due - time.monotonic())
        body = b"%b@%d:%d%b" % (HEAD, query["stream"], number, TAIL)
        await send({"type": "http.response.body", "body": body, "more_body": True})
    await asyncio.sleep(query["linger"])  # so that no stream's ending delays another's events
    ending = chunk({"content": "<|end|><|channel|>final<|message|>Done."}) + chunk({}, "stop") + DONE
    await send({"type": "http.response.body", "body": ending})


def with_and_without(app):
    wrapped = HarmonyMiddleware(app, engine="generic")

    async def choose(scope, receive, send):
        if scope["path"] == "/ready":
            await PlainTextResponse("ready")(scope, receive, send)
        elif scope["method"] == "GET":
            await PlainTextResponse("", 404)(scope, receive, send)
        else:
            await (wrapped if scope["path"].startswith("/ours") else app)(scope, receive, send)

    return choose


server = with_and_without(engine)
