"""`python -m tests.stress.scaling`: under a cap on memory, the default limits, and the cost of awkward shapes."""

import asyncio
import gzip
import json
import logging
import resource
import signal
import sys
import time

from harmony_sse import HarmonyMiddleware
from tests.support.harness import (
    CALL,
    CHAT,
    FINAL,
    SSE,
    THINK,
    Body,
    call_delta,
    chunk,
    message,
    request_with,
    stream,
    tools,
)
from tests.support.inprocess import output

MIB = 1 << 20
GZIP = ((b"content-encoding", b"gzip"),)
ASK = request_with({"tools": tools("tides")})


def in_pieces(text, size=8):
    return [text[at : at + size] for at in range(0, len(text), size)]


def texts(make):
    """The shape as many small deltas, and as one."""
    return [lambda n: stream(*in_pieces(make(n))), lambda n: stream(make(n))]


SHAPES = {
    "marker prefixes": texts(lambda n: FINAL + "<|" * n),
    "marker prefixes, parsed": texts(lambda n: "a" + "<|e" * n),
    "backticks": texts(lambda n: FINAL + "`" * 2 * n + "<|end|>"),
    "spans of every length": texts(
        lambda n: FINAL + "".join(f"{'`' * (i % 60 + 1)}<|message|>" for i in range(n // 20))
    ),
    "fences that never close": texts(lambda n: (FINAL + "```x\n<|end|>") * (n // 25)),
    "markers in one fence": texts(lambda n: FINAL + "```\n" + "<|end|>" * (n // 3) + "\n```"),
    "a header that never closes": texts(lambda n: "<|channel|>" + "a " * n),
    "header markers only": texts(lambda n: "<|channel|>" * (n // 5)),
    "starts only": texts(lambda n: "<|start|>" * (n // 20)),
    "thousands of messages": texts(lambda n: THINK * (n // 10) + FINAL + "a"),
    "unlabelled text": texts(lambda n: THINK + "a " * n),
    "stripped headers": texts(lambda n: "analysisA" + "assistantfinalB" * (n // 10)),
    "long arguments": texts(lambda n: CALL + json.dumps({"a": ['x"<|end|>'] * (n // 5)})),
    "long parsed arguments": [lambda n: stream(call_delta("[", "tides"), *[call_delta("{}", "tides")] * (n // 8))],
    "markers in parsed reasoning": [lambda n: stream({"reasoning": "So " + "<|end|>a" * (n // 5)}, "Hi")],
    "one event in 8-byte packets": [lambda n: in_pieces(b"".join(stream("a" * 4 * n)))],
}
PAST_LIMITS = {
    "max_body_bytes, request": lambda: (stream("a"), b" " * (64 * MIB + 1)),
    "max_body_bytes, response": lambda: (message(content="x" * 64 * MIB), None),
    "max_body_bytes, 1 GiB in gzip": lambda: (Body(gzip.compress(bytes(16 * MIB)) * 64, headers=GZIP), None),
    "max_event_bytes": lambda: ([b"data: ", *[b"x" * MIB] * 16], None),
    "max_event_bytes, 1 GiB in gzip": lambda: (Body(gzip.compress(bytes(16 * MIB)) * 64, kind=SSE, headers=GZIP), None),
    "max_arguments_bytes": lambda: (stream(CALL, *["x" * MIB] * 8, "x"), None),
    "max_calls": lambda: (stream(*[CALL + "{}<|call|>"] * 129), None),
    "max_choices": lambda: ([chunk({"content": "x"}, index=index) for index in range(129)], None),
    "nesting, event": lambda: ([b"data: " + b"[" * MIB + b"\n\n"], None),
}


def play(script, request=None):
    """CPU seconds, and the response."""
    script = script if isinstance(script, Body) else Body(script, kind=SSE)
    packets = script.content if isinstance(script.content, list | bytes) else json.dumps(script.content).encode()

    async def app(scope, receive, send):
        await send(
            {"type": "http.response.start", "status": 200, "headers": [(b"content-type", script.kind), *script.headers]}
        )
        for packet in packets if isinstance(packets, list) else [packets]:
            await send({"type": "http.response.body", "body": packet, "more_body": True})
        await send({"type": "http.response.body", "body": b""})

    began = time.process_time()
    body = asyncio.run(
        output(HarmonyMiddleware(app, engine="generic", retries=0), CHAT, request or json.dumps(ASK).encode())
    )
    return time.process_time() - began, body


def main():
    logging.disable(logging.WARNING)
    resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
    signal.alarm(600)
    for name, make in PAST_LIMITS.items():
        seconds, body = play(*make())
        assert name.split(",")[0].encode() in body[-400:], name
        print(f"refused in {seconds * 1e3:5.0f} ms: {name}")
    worst = 0
    for name, makers in SHAPES.items():
        costs = [[min(play(script)[0] for script in [make(n)] * 3) for n in (20_000, 200_000)] for make in makers]
        worst = max(worst, *(large / small for small, large in costs))
        print(f"{name:30}", *(f"x{large / small:4.1f} ({large * 1e3:5.0f} ms)" for small, large in costs))
    print(f"ten times the input costs at most {worst:.1f} times the CPU")
    sys.exit(worst > 15)


if __name__ == "__main__":
    main()
