"""Over real sockets, with the load in this process and each server in its own."""

import asyncio
import gc
import json
import random
import re
import resource
import statistics
import time

from tests.support.inprocess import REQUEST
from tests.support.servers import on_uvicorn

STAMP = re.compile(rb'@(\d+):(\d+)"')
ENGINE = ("benchmarks.paced:server", "--lifespan", "off", "--backlog", "4096")
RAMP, STEADY, ROUNDS = 1.0, 1.5, 5


class Reader(asyncio.Protocol):
    def __init__(self, request, dues):
        self.dues = dues
        self.request, self.received, self.closed = request, [], asyncio.Event()

    def connection_made(self, transport):
        transport.write(self.request)

    def data_received(self, data):
        self.received.append((time.monotonic(), data))

    def connection_lost(self, error):
        self.closed.set()


async def _load(server, prefix, streams, gap):
    """The streams begin one after another over RAMP seconds, and then all run for STEADY seconds."""
    body, readers, rng = json.dumps(REQUEST).encode(), [], random.Random(0)
    began = time.monotonic() + 0.2 + streams * 0.001
    for number in range(streams):
        offset = rng.random() * RAMP
        events = int((RAMP + STEADY - offset) / gap) + 1
        query = f"stream={number}&events={events}&gap={gap}&start={began + offset}&linger={gap + 0.1}"
        head = f"POST {prefix}/chat/completions?{query} HTTP/1.1\r\nHost: a\r\nConnection: close"
        reader = Reader(
            f"{head}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body,
            [began + offset + n * gap for n in range(events)],
        )
        await asyncio.get_running_loop().create_connection(lambda reader=reader: reader, "127.0.0.1", server.port)
        readers.append(reader)
    marks = []
    async with asyncio.timeout(60):
        for moment in (began + RAMP, began + RAMP + STEADY):
            await asyncio.sleep(moment - time.monotonic())
            marks.append((time.monotonic(), server.cpu_seconds))
        for reader in readers:
            await reader.closed.wait()
    return readers, (marks[1][1] - marks[0][1]) / (marks[1][0] - marks[0][0])


def load(server, prefix, streams, rate):
    """The 99th percentile of delay in ms, and how busy the server was. Every stream is checked."""
    gc.disable()  # a pause of this process would pass for the server's
    readers, busy = asyncio.run(_load(server, prefix, streams, streams / rate))
    gc.enable()
    delays = []
    for number, reader in enumerate(readers):
        whole = b"".join(data for _, data in reader.received)
        assert [(int(a), int(b)) for a, b in STAMP.findall(whole)] == [(number, n) for n in range(len(reader.dues))]
        assert b"[DONE]" in whole
        assert (b"<|" in whole) == (prefix == "/bare")
        delays += [at - reader.dues[int(n)] for at, data in reader.received for _, n in STAMP.findall(data)]
    return statistics.quantiles(delays, n=100)[98] * 1e3, busy


def half_busy_rate(server):
    rate = 8000
    for _ in range(3):
        rate *= min(0.5 / load(server, "/bare", 500, rate)[1], 2)
    return rate


def latency(server):
    rate, results = half_busy_rate(server), {}
    print(f"p99 delay per event at {rate:.0f} events a second, in ms (median of the rounds, and their range)")
    for streams in (50, 500, 1000):
        order = {"bare": "/bare", "harmony-sse": "/ours", "bare again": "/bare"}
        rounds = [
            {name: load(server, path, streams, rate) for name, path in order.items()}
            for _ in range(ROUNDS if streams == 500 else 3)
        ]
        results[streams] = {name: [figures[name][0] for figures in rounds] for name in order}
        shown = (
            f"{name} {statistics.median(p):.2f} ({min(p):.2f}-{max(p):.2f})" for name, p in results[streams].items()
        )
        print(
            f"  {streams:5} streams, bare {statistics.median(r['bare'][1] for r in rounds):.0%} busy:", ", ".join(shown)
        )
    return results


def allow_many_sockets():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def run():
    allow_many_sockets()
    with on_uvicorn(*ENGINE, ready="/ready") as server:
        return latency(server)


if __name__ == "__main__":
    run()
