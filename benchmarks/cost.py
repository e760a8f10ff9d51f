"""Added CPU per event through the whole middleware, beside its peers on the same streams."""

import asyncio
import json
import logging
import os
import sys
from functools import partial

import openai_harmony
from starlette.middleware.base import BaseHTTPMiddleware

from benchmarks.timing import interleaved, spread
from harmony_sse import HarmonyMiddleware
from harmony_sse.base.sse import event_of
from harmony_sse.cli.display import assemble
from harmony_sse.cli.pasted import read_pasted
from tests.support import streams
from tests.support.harness import encoding
from tests.support.inprocess import REQUEST, call, engine, output

ROUNDS = int(os.environ.get("ROUNDS", "21"))
FORMS = ("parsed", "raw", "tapped")
WITH_PEERS = "prose, raw"


def asking(stream, path=None, **fields):
    stream.path = path or stream.path
    stream.request |= fields
    return stream


def cases():
    """name: a function that gives the stream. The middleware has no settings."""
    chat = partial(streams.chat, "vLLM")
    found = {}
    for about, turn, forms in (
        ("prose", streams.PROSE, FORMS),
        ("x < 3 on each line", streams.COMPARISONS, FORMS),
        ("HTML", streams.HTML, FORMS),
        ("arguments", streams.ARGUMENTS, FORMS),
        ("a turn of 100 tokens", streams.SHORT, FORMS),
    ):
        found |= {f"{about}, {form}": partial(chat, form, turn) for form in forms}
    return found | {
        "usage on every chunk, tapped": partial(chat, "tapped", extra="usage"),
        "logprobs, tapped": partial(chat, "tapped", extra="logprobs"),
        "stop strings, tapped": lambda: asking(chat("tapped"), stop=["\nObservation:", "</answer>"]),
        "a JSON answer, tapped": lambda: asking(chat("tapped", streams.JSON), response_format={"type": "json_object"}),
        "bridged to Responses, tapped": lambda: asking(
            chat("tapped"), "/v1/responses", input="Go.", messages=None, store=False
        ),
        "bridged to Messages, tapped": lambda: asking(chat("tapped"), "/v1/messages", max_tokens=30_000),
        "Responses in place": streams.responses,
        "n=2": streams.two_choices,
        "another model": lambda: asking(chat("parsed"), model="llama"),
        "Dynamo, prose": partial(streams.chat, "Dynamo", "tapped"),
        "Dynamo, arguments": partial(streams.chat, "Dynamo", "tapped", streams.ARGUMENTS),
        "SGLang, prose": streams.completions,
        "Ollama, to chat": streams.from_ollama,
        "Ollama, to NDJSON": partial(streams.from_ollama, path="/api/chat"),
        "llama.cpp, to chat": streams.from_llamacpp,
        "llama.cpp, to NDJSON": partial(streams.from_llamacpp, path="/api/chat"),
    }


def check(body, turn):
    (pasted,) = read_pasted(body)  # it reads a Messages stream as chat
    seen = assemble(b"".join(map(event_of, pasted.payloads)))
    arguments = "".join(call["arguments"] for call in seen.tool_calls)
    assert (seen.reasoning, seen.content, arguments, seen.error) == (*turn, None)


def round_trip(payloads):
    for payload in payloads:
        json.dumps(json.loads(payload))


def reference_parser(ids):
    parser, texts = openai_harmony.StreamableParser(encoding(), openai_harmony.Role.ASSISTANT), []
    for id in ids:
        parser.process(id)
        texts.append(parser.last_content_delta)
    return texts


async def _pass_through(request, call_next):
    return await call_next(request)


async def repeated(work, times):
    for _ in range(times):
        await work()


async def measure(stream, peers=False):
    bare = engine(stream)
    ours, body = HarmonyMiddleware(bare), json.dumps(REQUEST | stream.request).encode()
    check(await output(ours, stream.path, body), stream.turn)
    times = max(2000 // len(stream.packets), 1)  # a short turn is timed several times over
    payloads = [packet[packet.index(b"{") :] for packet in stream.packets if b"[DONE]" not in packet] * times
    contenders = {
        "bare": partial(repeated, partial(call, bare, stream.path, body), times),
        "harmony-sse": partial(repeated, partial(call, ours, stream.path, body), times),
        "JSON round trip": partial(round_trip, payloads),
    }
    if peers:
        wrapped = BaseHTTPMiddleware(bare, _pass_through)
        assert await output(wrapped, stream.path, body) == b"".join(stream.packets)
        assert "".join(filter(None, reference_parser(stream.ids))) == "".join(stream.turn)
        contenders["BaseHTTPMiddleware"] = partial(call, wrapped, stream.path, body)
        contenders["openai-harmony"] = partial(reference_parser, stream.ids)
    times, results = await interleaved(contenders, ROUNDS), {}
    for name in list(contenders)[1:]:
        floor = times["bare"] if name in ("harmony-sse", "BaseHTTPMiddleware") else [0] * ROUNDS
        added = [time - bare_time for time, bare_time in zip(times[name], floor, strict=True)]
        ratios = [time / unit for time, unit in zip(added, times["JSON round trip"], strict=True)]
        results[name] = {"us": spread([time * 1e6 / len(payloads) for time in added]), "ratio": spread(ratios)}
    return results


def run(wanted=""):
    logging.getLogger("harmony_sse").setLevel(logging.ERROR)
    results = {}
    print("Added CPU per event (median, and quartiles of the ratio to json.loads + json.dumps)")
    for name, stream in cases().items():
        if wanted not in name:
            continue
        results[name] = asyncio.run(measure(stream(), peers=name == WITH_PEERS))
        for contender, figures in results[name].items():
            if contender != "JSON round trip" or name == WITH_PEERS:
                us, ratio = figures["us"]["median"], "{median:.2f} ({low:.2f}-{high:.2f})".format(**figures["ratio"])
                print(f"  {name:31}{contender:20}{us:6.2f} us  {ratio}")
    return results


if __name__ == "__main__":
    run(*sys.argv[1:])
