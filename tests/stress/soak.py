"""`python -m tests.stress.soak [REQUESTS]`: mixed requests through `harmony-sse serve`, 200 at a time."""

import asyncio
import json
import os
import random
import re
import sys
from collections import Counter

import aiohttp

from harmony_sse.cli.display import assemble
from tests.support.contracts import PORT, calling, tool
from tests.support.harness import (
    CALL,
    FINAL,
    HEADER_ERROR,
    THINK,
    Upstream,
    call_delta,
    error_event,
    message,
    stream,
    tools,
)
from tests.support.servers import on_uvicorn, proxy
from tests.support.tapped import FAIL, completion, tapped

KINDS = {"parsed": 25, "raw": 20, "tapped": 15, "call": 10, "whole": 10, "bridged": 10}
KINDS |= {"resumed": 2.5, "error": 2.5, "dies": 2.5, "leaves": 2.5, "breach": 2.5}
MAX_GROWTH = 8  # MB, after the first tenth of the requests


def script(request):
    """Each request's `user` is its kind and its own mark, which is all that it may get back."""
    kind, mark = request["user"].split()
    if "prompt" in request and kind == "breach":
        return completion(f'{{"port":"{mark}"}}<|call|>')(request)
    if "prompt" in request:
        return completion(f"<|channel|>final<|message|>{mark}<|return|>")(request)
    plays = {
        "parsed": lambda: stream({"reasoning": "So"}, *mark),
        "tapped": lambda: tapped(f"<|channel|>final<|message|>{mark}<|return|>"),
        "call": lambda: stream(call_delta("[", "tides"), call_delta(json.dumps(mark) + "]")),
        "whole": lambda: message(content=THINK + FINAL + mark),
        "breach": lambda: tapped(calling('{"port":42}')),
        "resumed": lambda: tapped(THINK, FAIL),
        "error": lambda: [*stream(mark, finish=None), error_event(HEADER_ERROR)],
        "dies": lambda: [*stream(CALL, mark, finish=None), ConnectionError()],
        "leaves": lambda: [*stream(FINAL, mark, finish=None), lambda: asyncio.sleep(0.5)],
    }
    return plays.get(kind, lambda: stream(THINK, FINAL, *mark))()


async def upstream(scope, receive, send):
    await Upstream([script], "vllm")(scope, receive, send)


async def one(session, number):
    kind, mark = random.Random(number).choices(list(KINDS), list(KINDS.values()))[0], f"m{number}x"
    request = {"model": "gpt-oss", "user": f"{kind} {mark}", "stream": kind != "whole"}
    request |= (
        {"input": "Go."}
        if kind == "bridged"
        else {"messages": [{"role": "user", "content": "Go."}], "tools": tools("tides")}
    )
    if kind == "breach":
        request["tools"] = [tool(parameters=PORT | {"title": mark}, strict=True)]  # so each is compiled anew
    async with session.post("/v1/responses" if kind == "bridged" else "/v1/chat/completions", json=request) as reply:
        if kind == "leaves":
            await reply.content.readany()
            reply.close()
            return kind
        body = await reply.read()
    seen = assemble(body)
    assert set(re.findall(r"m\d+x", str(seen))) <= {mark}, "text crossed between streams"
    if kind in ("error", "dies"):
        assert seen.error and not seen.tool_calls, body
    else:
        result = seen.tool_calls[0]["arguments"] if kind in ("call", "breach") else seen.content
        assert not seen.error and mark in result, body
    return kind


async def soak(front, total):
    numbers, kinds, sizes = iter(range(total)), Counter(), []

    async def worker(session):
        for number in numbers:
            kinds.update([await one(session, number)])
            if (number + 1) % (total // 10) == 0:
                files = len(os.listdir(f"/proc/{front.child.pid}/fd"))
                sizes.append(front.status("VmRSS") / 1024)
                print(f"{number + 1:8} requests: {sizes[-1]:.1f} MB, {files} open files", flush=True)

    async with (
        aiohttp.ClientSession(front.url, connector=aiohttp.TCPConnector(limit=0)) as session,
        asyncio.timeout(3000),
    ):
        await asyncio.gather(*(worker(session) for _ in range(200)))
    await asyncio.sleep(5)
    print(dict(kinds), f"\nafterwards: {len(os.listdir(f'/proc/{front.child.pid}/fd'))} open files")
    assert sizes[-1] - sizes[0] < MAX_GROWTH, "memory grows with the number of requests"


if __name__ == "__main__":
    with (
        on_uvicorn("tests.stress.soak:upstream", "--lifespan", "off", "--log-level", "critical") as back,
        proxy(back.url, "--responses", "bridge") as front,
    ):
        asyncio.run(soak(front, int(sys.argv[1]) if sys.argv[1:] else 100_000))
        assert "Traceback" not in front.log, front.log[front.log.index("Traceback") :][:3000]
