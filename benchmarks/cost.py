"""Added CPU per event through the whole middleware, beside its peers on the same streams."""

import asyncio
import json
import logging
from functools import partial

import openai_harmony
from starlette.middleware.base import BaseHTTPMiddleware

from benchmarks.timing import interleaved, spread
from harmony_sse import HarmonyMiddleware
from harmony_sse.cli.seen import assemble
from tests.support import streams
from tests.support.harness import encoding
from tests.support.inprocess import REQUEST, call, engine, output

ROUNDS = 21


def cases():
    """name: (stream, settings, extra request fields)"""
    found = {
        f"{form}, {name}": (streams.chat(name, form), {}, {}) for form in ("parsed", "raw") for name in streams.ENGINES
    }
    found |= {f"tapped, {name}": (streams.chat(name, "tapped"), {}, {}) for name in ("vLLM", "Dynamo")}
    found |= {why: (streams.unspliceable(why), {}, {}) for why in ("logprobs", "usage", "n=2")}
    found["not claimed"] = streams.chat("vLLM", "parsed"), {}, {"model": "llama"}
    found["Responses, in place"] = streams.responses(), {}, {}
    bridged = streams.chat("vLLM", "tapped")
    bridged.path = "/v1/responses"
    found["Responses, bridged"] = bridged, {"responses": "bridge"}, {"input": "Go.", "messages": None}
    return found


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


async def measure(stream, settings, fields, peers=False):
    bare = engine(stream)
    ours, body = HarmonyMiddleware(bare, **settings), json.dumps(REQUEST | stream.request | fields).encode()
    seen = assemble(await output(ours, stream.path, body))
    assert (seen.reasoning, seen.content, seen.error) == (stream.reasoning, stream.answer, None)
    payloads = [packet.partition(b"data: ")[2] for packet in stream.packets if b"[DONE]" not in packet]
    contenders = {
        "bare": partial(call, bare, stream.path, body),
        "harmony-sse": partial(call, ours, stream.path, body),
        "JSON round trip": partial(round_trip, payloads),
    }
    if peers:
        wrapped = BaseHTTPMiddleware(bare, _pass_through)
        assert await output(wrapped, stream.path, body) == b"".join(stream.packets)
        assert "".join(filter(None, reference_parser(stream.ids))) == stream.reasoning + stream.answer
        contenders["BaseHTTPMiddleware"] = partial(call, wrapped, stream.path, body)
        contenders["openai-harmony"] = partial(reference_parser, stream.ids)
    times, results = await interleaved(contenders, ROUNDS), {}
    for name in list(contenders)[1:]:
        floor = times["bare"] if name in ("harmony-sse", "BaseHTTPMiddleware") else [0] * ROUNDS
        added = [time - bare_time for time, bare_time in zip(times[name], floor, strict=True)]
        ratios = [time / unit for time, unit in zip(added, times["JSON round trip"], strict=True)]
        results[name] = {"us": spread([time * 1e6 / len(payloads) for time in added]), "ratio": spread(ratios)}
    return results


def run():
    logging.getLogger("harmony_sse").setLevel(logging.ERROR)
    results = {}
    print("Added CPU per event (median, and quartiles of the ratio to json.loads + json.dumps)")
    for name, case in cases().items():
        results[name] = asyncio.run(measure(*case, peers=name == "raw, vLLM"))
        for contender, figures in results[name].items():
            if contender != "JSON round trip" or name == "raw, vLLM":
                us, ratio = figures["us"]["median"], "{median:.2f} ({low:.2f}-{high:.2f})".format(**figures["ratio"])
                print(f"  {name:21}{contender:20}{us:6.2f} us  {ratio}")
    return results


if __name__ == "__main__":
    run()
