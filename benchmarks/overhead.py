"""What a request costs apart from its events: time to first token, large requests, memory, and scaling."""

import asyncio
import json
import logging
import statistics
import time
from functools import partial

from benchmarks import conversation
from benchmarks.timing import interleaved
from harmony_sse import HarmonyMiddleware
from tests.support import streams
from tests.support.inprocess import REQUEST, bytes_per_stream, call, engine, output

PATH = "/v1/chat/completions"


def request_of(size):
    text = streams.ANSWER[:900]
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n in range(size // len(json.dumps(text)))]
    return json.dumps({**REQUEST, "messages": turns}).encode()


def short(form, events=40):
    stream = streams.chat("vLLM", form)
    middle = next(at for at, packet in enumerate(stream.packets) if b'"content":"' in packet[:200] and at > 10)
    stream.packets = stream.packets[:events] + stream.packets[middle - 6 : middle + 5] + stream.packets[-2:]
    return stream


async def first_token(app, body):
    times = []

    async def send(message):
        if not times and b'"reasoning"' in message.get("body", b""):
            times.append(time.perf_counter())

    began = time.perf_counter()
    await call(app, PATH, body, send)
    return times[0] - began


async def added_delay(form, size, rounds):
    """Milliseconds added before the first token, and those of one JSON round trip of the request."""
    bare, body = engine(short(form)), request_of(size)
    ours, added, trips = HarmonyMiddleware(bare), [], []
    for _ in range(rounds):
        added.append(await first_token(ours, body) - await first_token(bare, body))
        began = time.perf_counter()
        json.dumps(json.loads(body))
        trips.append(time.perf_counter() - began)
    return statistics.median(added) * 1e3, statistics.median(trips) * 1e3


async def large_request(turn, *, sends_ids=True, rounds=61):
    """Added CPU for an agent's request of 200 KB, tapped, to its end, in JSON round trips of that request."""
    step = next(step for step in range(99) if len(conversation.request_at(step)) > 200_000)
    body = conversation.request_at(step)
    bare = engine(streams.chat("vLLM", "tapped", turn, prompt=conversation.prompt_at(step) if sends_ids else []))
    ours = HarmonyMiddleware(bare)
    assert b'"error"' not in await output(ours, PATH, body)
    contenders = {app: partial(call, app, PATH, body) for app in (bare, ours)}
    times = await interleaved(contenders | {json: lambda: json.dumps(json.loads(body))}, rounds)
    return statistics.median((b - a) / unit for a, b, unit in zip(*times.values(), strict=True))


async def measure():
    results = {}
    for about, turn in (
        ("an answer", streams.Turn("Ok.", "Hi.")),
        ("a call", streams.Turn("Ok.", arguments='{"a":1}')),
    ):
        results[f"200 KB request, tapped, to the end of {about} (JSON round trips)"] = await large_request(turn)
        results[f"the same with no prompt ids, {about}"] = await large_request(turn, sends_ids=False)
    for form in ("parsed", "tapped"):
        results[f"first token, 2 KB request, {form} (ms)"] = (await added_delay(form, 2048, 300))[0]
        added, trip = await added_delay(form, 1 << 20, 30)
        results[f"first token, 1 MB request, {form} (ms)"] = added
    results["json.loads + json.dumps of 1 MB (ms)"] = trip
    for form in ("parsed", "raw", "tapped"):
        stream, long = streams.chat("vLLM", form), streams.chat("vLLM", form, streams.PROSE.times(10))
        added = await bytes_per_stream(stream, HarmonyMiddleware) - await bytes_per_stream(stream, lambda app: app)
        kept = 4 * len(stream.ids) if form == "tapped" else 0
        results[f"memory per open stream, less 4 bytes a tapped token, {form} (KiB)"] = (added - kept) / 1024
        body = json.dumps(REQUEST).encode()
        apps = {turn: partial(call, HarmonyMiddleware(engine(s)), PATH, body) for turn, s in ((1, stream), (10, long))}
        times = await interleaved(apps, 9)
        results[f"CPU for ten times the turn, {form} (times)"] = statistics.median(times[10]) / statistics.median(
            times[1]
        )
    return results


def run():
    logging.getLogger("harmony_sse").setLevel(logging.ERROR)
    results = asyncio.run(measure())
    print("Per request")
    for name, value in results.items():
        print(f"  {name:70}{value:7.2f}")
    return results


if __name__ == "__main__":
    run()
