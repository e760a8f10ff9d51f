"""`harmony-sse serve` beside nginx, in front of the same paced streams."""

import asyncio
import contextlib
import json
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.sockets import ENGINE, STAMP, Reader, allow_many_sockets, load
from tests.support.inprocess import REQUEST
from tests.support.servers import Process, on_uvicorn, proxy

ROUNDS, STREAMS, RATE, BURST = 7, 50, 2500, 500
NGINX = """daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{ worker_connections 4096; }}
http {{
  client_max_body_size 0; client_body_buffer_size 1m;
  access_log off; client_body_temp_path a; proxy_temp_path b; fastcgi_temp_path c; uwsgi_temp_path d; scgi_temp_path e;
  server {{
    listen 127.0.0.1:{port} backlog=4096;
    location / {{ proxy_pass {upstream}; proxy_http_version 1.1; proxy_buffering off; }}
  }}
}}"""


@contextlib.contextmanager
def nginx_for(upstream):
    with tempfile.TemporaryDirectory() as folder:
        nginx = Process("nginx", "-p", folder, "-c", f"{folder}/nginx.conf", ready="/ready")
        Path(folder, "nginx.conf").write_text(NGINX.format(port=nginx.port, upstream=upstream))
        with nginx:
            yield nginx


def summary(values, digits=1):
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def cpu_per_event(ours, nginx):
    """The path `/bare` only tells the check that the markers stay in."""
    rounds = [(load(ours, "/v1", STREAMS, RATE)[1], load(nginx, "/bare", STREAMS, RATE)[1]) for _ in range(ROUNDS)]
    print(f"CPU an event, {STREAMS} streams and {RATE} events a second (median of {ROUNDS} rounds, and their range)")
    for name, shares in zip(("serve", "nginx"), zip(*rounds, strict=True), strict=True):
        print(f"  {name:8}{summary([share / RATE * 1e6 for share in shares])} us")
    print(f"  ratio   {summary([mine / theirs for mine, theirs in rounds], 2)}")


async def _burst(server, prefix):
    """Milliseconds to each first token, with all the requests sent at one moment on open connections."""
    readers = [Reader(b"", []) for _ in range(BURST)]
    loop, body = asyncio.get_running_loop(), json.dumps(REQUEST).encode()
    opened = [await loop.create_connection(lambda r=reader: r, "127.0.0.1", server.port) for reader in readers]
    await asyncio.sleep(0.3)
    began = time.monotonic()
    for number, (transport, _) in enumerate(opened):
        query = f"stream={number}&events=1&gap=0&start=0&linger=2"
        head = f"POST {prefix}/chat/completions?{query} HTTP/1.1\r\nHost: a\r\nConnection: close"
        transport.write(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
    async with asyncio.timeout(60):
        for reader in readers:
            await reader.closed.wait()
    return [(next(at for at, data in reader.received if STAMP.search(data)) - began) * 1e3 for reader in readers]


def burst(ways):
    print(f"{BURST} requests at once, ms to the first token (median of 3 rounds)")
    rounds = [{name: asyncio.run(_burst(*way)) for name, way in ways.items()} for _ in range(3)]
    for name in ways:
        middle, last = (statistics.median(pick(each[name]) for each in rounds) for pick in (statistics.median, max))
        print(f"  {name:8}the middle request {middle:5.0f}, the last {last:5.0f}")


def run():
    allow_many_sockets()
    with (
        on_uvicorn(*ENGINE, ready="/ready") as engine,
        nginx_for(engine.url) as nginx,
        proxy(engine.url, "--log-level", "error") as ours,
    ):
        cpu_per_event(ours, nginx)
        burst(
            {
                "bare": (engine, "/bare"),
                "mounted": (engine, "/ours"),
                "nginx": (nginx, "/v1"),
                "serve": (ours, "/v1"),
            }
        )
        load(ours, "/v1", 1000, 2000)
        print(f"`serve`, 1,000 streams, none lost or mixed: {ours.status('VmHWM') / 1024:.0f} MB at most")


if __name__ == "__main__":
    run()
