"""One worker of `harmony-sse serve`: the middleware around the relay, its own two routes, and its life cycle."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
from collections.abc import AsyncIterator
from types import FrameType

import prometheus_client
from prometheus_client import multiprocess
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from ..middleware import HarmonyMiddleware
from ..settings import Settings
from .options import ProxyOptions
from .relay import Relay

# Under a prefix, so that the engine's own /health and /metrics stay in reach.
HEALTH, METRICS = "/harmony-sse/health", "/harmony-sse/metrics"


class Proxy:
    def __init__(self, options: ProxyOptions, settings: Settings) -> None:
        self._options = options
        self._settings = settings
        self._relay = Relay(options.upstream, options.connect_timeout, options.read_timeout, settings.mode == "observe")
        self._own = Starlette(routes=[Route(HEALTH, _health), Route(METRICS, _metrics)], lifespan=self._lifespan)
        self._app = HarmonyMiddleware(self._route, settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        own = scope["type"] == "lifespan" or scope["path"] in (HEALTH, METRICS)
        await (self._own if own else self._relay)(scope, receive, send)

    @contextlib.asynccontextmanager
    async def _lifespan(self, app: Starlette) -> AsyncIterator[None]:
        options, stopping = self._options, _on_stop_signal()
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self._relay.close)
            stack.callback(asyncio.create_task(self._drain(stopping)).cancel)
            if options.grpc_port:
                from ..grpc.server import serving

                address = f"[{options.host}]" if ":" in options.host else options.host
                front = serving(
                    self._app,
                    f"{address}:{options.grpc_port}",
                    self._settings.max_body_bytes,
                    stopping,
                    options.drain_timeout,
                )
                await stack.enter_async_context(front)
            yield

    async def _drain(self, stopping: asyncio.Event) -> None:
        await stopping.wait()
        await asyncio.sleep(self._options.drain_timeout)
        self._relay.cut_all()


def create_app() -> Proxy:
    """uvicorn calls this in each worker."""
    return Proxy(ProxyOptions.load(), Settings.load())


def _on_stop_signal() -> asyncio.Event:
    """uvicorn tells an app nothing until its connections have closed, so listen beside it."""
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}

    def handle(number: int, frame: FrameType | None) -> None:
        loop.call_soon_threadsafe(stopping.set)
        if callable(previous := handlers[signal.Signals(number)]):
            previous(number, frame)

    for number in handlers:
        signal.signal(number, handle)
    return stopping


async def _health(request: Request) -> Response:
    return JSONResponse({"status": "ok"})


def _metrics(request: Request) -> Response:
    registry = prometheus_client.REGISTRY
    if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
        registry = prometheus_client.CollectorRegistry()
        multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    return Response(prometheus_client.generate_latest(registry), media_type=prometheus_client.CONTENT_TYPE_LATEST)
