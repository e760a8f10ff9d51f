"""Over real sockets, with the load in this process and each server in its own."""

import asyncio
import json
import os
import random
import re
import resource
import statistics
import time

import httpx

from benchmarks.inprocess import REQUEST
from tests.support.servers import on_uvicorn, proxy

STAMP = re.compile(rb"@(\d+):([\d.]+);")
FLAGS = ("--lifespan", "off", "--http", "h11", "--backlog", "4096")
SECONDS, ROUNDS = 2.5, 5


class Reader(asyncio.Protocol):
    def __init__(self, request):
        self.request, self.received, self.closed = request, [], asyncio.Event()

    def connection_made(self, transport):
        transport.write(self.request)

    def data_received(self, data):
        self.received.append((time.monotonic(), data))

    def connection_lost(self, error):
        self.closed.set()


async def _load(server, prefix, streams, events, gap):
    body, readers, rng = json.dumps(REQUEST).encode(), [], random.Random(0)
    start = time.monotonic() + 0.3 + streams * 0.002
    for number in range(streams):
        query = f"stream={number}&events={events}&gap={gap}&start={start + rng.random() * gap}&linger={gap + 0.3}"
        head = f"POST {prefix}/chat/completions?{query} HTTP/1.1\r\nHost: a\r\nConnection: close"
        reader = Reader(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
        await asyncio.get_running_loop().create_connection(lambda reader=reader: reader, "127.0.0.1", server.port)
        readers.append(reader)
    async with httpx.AsyncClient(base_url=server.url, trust_env=False) as client, asyncio.timeout(60):
        marks = []
        for moment in (start + gap, start + gap * (events - 1)):
            await asyncio.sleep(moment - time.monotonic())
            marks.append((time.monotonic(), (await client.get("/cpu")).json() if prefix != "/v1" else 0))
        for reader in readers:
            await reader.closed.wait()
    return readers, (marks[1][1] - marks[0][1]) / (marks[1][0] - marks[0][0])


def load(server, prefix, streams, rate):
    """The 99th percentile of delay in ms, and how busy the server was. Every stream is checked."""
    gap = streams / rate
    events, delays = max(int(SECONDS / gap), 4), []
    readers, busy = asyncio.run(_load(server, prefix, streams, events, gap))
    for number, reader in enumerate(readers):
        whole = b"".join(data for _, data in reader.received)
        assert [int(stream) for stream, _ in STAMP.findall(whole)] == [number] * events
        assert b"[DONE]" in whole
        assert (b"<|" in whole) == (prefix == "/bare")
        delays += [at - float(due) for at, data in reader.received for _, due in STAMP.findall(data)]
    return statistics.quantiles(delays, n=100)[98] * 1e3, busy


def half_busy_rate(server):
    rate = 4000
    for _ in range(4):
        rate *= min(0.5 / load(server, "/bare", 500, rate)[1], 2)
    return rate


def latency(server):
    rate, results = half_busy_rate(server), {}
    print(f"p99 delay per event at {rate:.0f} events a second, in ms (median of the rounds, and their range)")
    for streams in (50, 200, 500, 1000):
        order = {"bare": "/bare", "harmony-sse": "/ours", "bare again": "/bare"}
        rounds = [
            {name: load(server, path, streams, rate) for name, path in order.items()}
            for _ in range(ROUNDS if streams == 500 else 2)
        ]
        results[streams] = {name: [figures[name][0] for figures in rounds] for name in order}
        shown = (
            f"{name} {statistics.median(p):.2f} ({min(p):.2f}-{max(p):.2f})" for name, p in results[streams].items()
        )
        print(
            f"  {streams:5} streams, bare {statistics.median(r['bare'][1] for r in rounds):.0%} busy:", ", ".join(shown)
        )
    return results


def proxy_cost(server):
    os.environ["UPSTREAM"], rate = server.url, 4000
    with on_uvicorn("benchmarks.paced:relay", "--factory", *FLAGS, ready="/cpu") as front:
        rounds = [[load(front, path, 100, rate)[1] for path in ("/bare", "/ours")] for _ in range(ROUNDS)]
    bare, ours = (rate / statistics.median(busy) for busy in zip(*rounds, strict=True))
    ratios = [without / with_ours for without, with_ours in rounds]
    print(f"The proxy, events per second of its CPU: {bare:.0f} with no middleware, {ours:.0f} with it")
    print(f"  ratio {statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})")
    with proxy(server.url, "--engine", "vllm", "--no-tap") as front:
        load(front, "/v1", 1000, 2000)
        print(f"  `serve`, 1,000 streams, none lost or mixed: {front.status('VmHWM') / 1024:.0f} MB at most")


def run():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with on_uvicorn("benchmarks.paced:server", *FLAGS, ready="/cpu") as server:
        results = latency(server)
        proxy_cost(server)
    return results


if __name__ == "__main__":
    run()
