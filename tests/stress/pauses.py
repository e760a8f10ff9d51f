"""`python -m tests.stress.pauses`: the longest that one awkward request holds up the event loop."""

import asyncio
import json
import logging
import signal
import sys
import time
from pydoc_data.topics import topics

from harmony_sse import HarmonyMiddleware
from harmony_sse.base import schemas
from tests.support.contracts import tool
from tests.support.harness import CALL, FINAL, SSE, Body, Upstream, post, request_with, stream
from tests.support.schemas import HOSTILE

MIB = 1 << 20
PROSE = "".join(topics.values())[:450_000]
GLUED = {"role": "tool", "name": "a" + " " * 120 + "json" * 33}
SCHEMA = {"type": "object", "properties": {"a": {"type": "array", "default": [[]] * 30_000}}}
DEFAULTS = {"type": "function", "function": {"name": "f", "parameters": SCHEMA}}
LISTING = Body({"data": [{"id": "gpt-oss", "owned_by": "sglang"}]})


def saying(text, role="user", times=1):
    return json.dumps(request_with({"messages": [{"role": role, "content": text}] * times})).encode()


def holding(value, model=b"gpt-oss"):
    return b'{"model":"%b","stream":true,"messages":[{"role":"user","content":"Go."}],"x":%b}' % (model, value)


def describing(text, times=1):
    tools = [{"type": "function", "function": {"name": f"t{n}", "description": text}} for n in range(times)]
    return json.dumps(request_with({"tools": tools})).encode()


REQUESTS = {
    "100,000 = in the prompt": lambda: saying("=" * 100_000),
    "1.1 million spaces": lambda: saying(" " * 1_100_000),
    "500 runs of 3,000 =": lambda: saying(("=" * 3000 + " a") * 500),
    "100,000 = in a tool's description": lambda: describing("=" * 100_000),
    "30,000 of [], as a tool's default": lambda: json.dumps(request_with({"tools": [DEFAULTS]})).encode(),
    "900 tool names of header words": lambda: json.dumps(request_with({"messages": [GLUED] * 900})).encode(),
    "230 KB of tools": lambda: describing(PROSE[:900], 230),
    "a prompt of 100,000 tokens of prose": lambda: saying(PROSE),
    "20,000 one-word messages": lambda: saying("word", times=20_000),
    "300,000 one-word messages": lambda: saying("word", times=300_000),
    "1 MB of <|start|> in the history": lambda: saying("<|start|>" * 116_000, "assistant"),
    "9,000 markers in the history": lambda: saying("<|channel|>a " * 9000, "assistant"),
    "1 MB of backticks in leaked history": lambda: saying(FINAL + "` " * 500_000, "assistant"),
    "99,000 of [],": lambda: holding(b"[%b[]]" % (b"[]," * 99_000)),
    "63 MiB of [], for another model": lambda: holding(b"[%b[]]" % (b"[]," * 21 * MIB), b"llama"),
    "15 MiB of commas and quotes in a string": lambda: holding(b'"%b"' % (b',\\"' * 5 * MIB)),
    "15 MiB of escapes": lambda: holding(b'"%b"' % (b"\\n" * 15 * (MIB // 2))),
    "199,000 of 1e300": lambda: holding(b"[%b1]" % (b"1e300," * 199_000)),
    "15 MiB of long integers": lambda: holding(b"[%b1]" % ((b"7" * 4000 + b",") * 3900)),
}
FIRST_TURNS = {"60,000 dots in the model's reasoning": stream(*[{"reasoning": "." * 60}] * 1000)}


async def longest_pause(body, first):
    """Every turn fails, so that a resume is planned too."""
    turns = [first]
    schemas._compiled.cache_clear()

    async def engine(scope, receive, send):
        await receive()
        script = LISTING if scope["method"] == "GET" else Body(turns.pop() if turns else stream("Hi"), kind=SSE)
        await Upstream([]).play(script, send)

    app = HarmonyMiddleware(engine, source="completions")
    request = asyncio.create_task(post(app, body))
    longest = 0
    while not request.done():
        began = time.perf_counter()
        await asyncio.sleep(0.001)
        longest = max(longest, time.perf_counter() - began)
    assert request.result().status in (200, 413)
    assert request.result().ended is True
    return longest


def yardstick():
    body = saying("word", times=300_000)
    began = time.perf_counter()
    json.loads(body)
    return time.perf_counter() - began


def main():
    logging.disable(logging.WARNING)
    signal.alarm(600)
    asyncio.run(longest_pause(saying("Go."), stream()))  # it loads the vocabulary
    limit = sorted(yardstick() for _ in range(3))[1]
    cases = {name: (make, stream()) for name, make in REQUESTS.items()}
    cases |= {name: (lambda: saying("Go."), first) for name, first in FIRST_TURNS.items()}
    for name, (schema, arguments) in HOSTILE.items():
        strict = json.dumps(request_with({"tools": [tool(parameters=schema, strict=True)]})).encode()
        cases[f"a schema: {name}"] = (lambda strict=strict: strict, stream(CALL, arguments))
    worst = 0
    for name, (make, first) in cases.items():
        body = make()
        pause = sorted(asyncio.run(longest_pause(body, first)) for _ in range(3))[1]
        worst = max(worst, pause)
        print(f"{name:48}{pause * 1e3:6.0f} ms")
    print(f"the longest pause is {worst * 1e3:.0f} ms; json.loads of 300,000 one-word messages takes {limit * 1e3:.0f}")
    sys.exit(worst > limit)


if __name__ == "__main__":
    main()
