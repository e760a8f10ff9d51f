"""One worker of `harmony-sse serve`: the middleware around the relay, its own two routes, and its life cycle."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
from collections.abc import AsyncIterator
from pathlib import Path
from types import FrameType

import prometheus_client
from prometheus_client import multiprocess
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from ..apis import api_for, chat
from ..asgi.client import Client
from ..base.errors import Failure, OwnFailure
from ..middleware import HarmonyMiddleware
from ..request.refusals import NO_SUCH_ROUTE
from ..settings import Settings
from ..upstream.calls import fetch, local_scope
from ..upstream.host import Forwarder
from .access import objection_to
from .options import ProxyOptions, tls_trusting
from .relay import Relay

# Under a prefix, so that the engine's own /health and /metrics stay in reach.
HEALTH = "/harmony-sse/health"
READY = "/harmony-sse/ready"
METRICS = "/harmony-sse/metrics"
_OWN_PATHS = (HEALTH, READY, METRICS)
_READY_SECONDS = 2
_MAX_LIST_BYTES = 16 << 20


class _Routes(Forwarder):
    def __init__(self, own: ASGIApp, relay: Relay) -> None:
        self._own = own
        self._relay = relay

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] in _OWN_PATHS:
            await self._own(scope, receive, send)
        else:
            await self._relay(scope, receive, send)


class Proxy:
    def __init__(self, options: ProxyOptions, settings: Settings) -> None:
        self._options = options
        self._settings = settings
        transparent = settings.mode == "observe"
        self._relay = Relay(
            options.upstream,
            options.connect_timeout,
            options.read_timeout,
            transparent,
            key=options.upstream_key,
            tls=tls_trusting(options.ca_file),
        )
        self._stopping = asyncio.Event()
        routes = [Route(HEALTH, _health), Route(READY, self._ready), Route(METRICS, _metrics)]
        own = Starlette(routes=routes, lifespan=self._lifespan)
        self._app = HarmonyMiddleware(_Routes(own, self._relay), settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "")
        if path.endswith("/") and api_for(path[:-1]):  # the engine would redirect the client past the proxy
            scope = {**scope, "path": path[:-1], "raw_path": scope["raw_path"].removesuffix(b"/")}
        if failure := self._objection_to(scope):
            await Client(send, api_for(scope["path"]) or chat.API).refuse(failure)
        else:
            await self._app(scope, receive, send)

    def _objection_to(self, scope: Scope) -> Failure | None:
        if scope["type"] != "http" or scope["path"] in _OWN_PATHS:
            return None
        return objection_to(scope, client_key=self._options.client_key, upstream_key=self._options.upstream_key)

    async def _ready(self, request: Request) -> Response:
        """A refusal for want of a key shows that the upstream is there."""
        status = 504
        with contextlib.suppress(TimeoutError, OwnFailure):
            async with asyncio.timeout(_READY_SECONDS):
                status, _ = await fetch(self._relay, local_scope("GET", "/v1/models", []), b"", _MAX_LIST_BYTES)
        if self._stopping.is_set():
            return JSONResponse({"status": "shutting down"}, 503)
        if status >= 500 and status not in NO_SUCH_ROUTE:
            return JSONResponse({"status": f"the upstream gives {status}"}, 503)
        return JSONResponse({"status": "ok"})

    @contextlib.asynccontextmanager
    async def _lifespan(self, app: Starlette) -> AsyncIterator[None]:
        stopping = self._stopping
        _set_on_stop_signal(stopping)
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self._relay.close)
            drain = asyncio.create_task(self._drain(stopping))
            stack.callback(drain.cancel)
            if self._options.grpc_port:
                await stack.enter_async_context(self._serving_grpc(stopping))
            yield

    def _serving_grpc(self, stopping: asyncio.Event) -> contextlib.AbstractAsyncContextManager[None]:
        from ..grpc.server import serving

        options = self._options
        host = f"[{options.host}]" if ":" in options.host else options.host
        address = f"{host}:{options.grpc_port}"
        return serving(self, address, self._settings.max_body_bytes, stopping, options.drain_timeout)

    async def _drain(self, stopping: asyncio.Event) -> None:
        await stopping.wait()
        await asyncio.sleep(self._options.drain_timeout)
        self._relay.cut_all()


def create_app() -> Proxy:
    """uvicorn calls this in each worker."""
    return Proxy(ProxyOptions.load(), Settings.load())


def _set_on_stop_signal(stopping: asyncio.Event) -> None:
    """uvicorn tells an app nothing until its connections have closed, so listen beside it."""
    loop = asyncio.get_running_loop()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}

    def handle(number: int, frame: FrameType | None) -> None:
        loop.call_soon_threadsafe(stopping.set)
        previous = handlers[signal.Signals(number)]
        if callable(previous):
            previous(number, frame)

    for number in handlers:
        signal.signal(number, handle)


async def _health(request: Request) -> Response:
    return JSONResponse({"status": "ok"})


def _metrics(request: Request) -> Response:
    registry = prometheus_client.REGISTRY
    if folder := os.environ.get("PROMETHEUS_MULTIPROC_DIR"):
        _forget_dead_workers(Path(folder))
        registry = prometheus_client.CollectorRegistry()
        multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    return Response(prometheus_client.generate_latest(registry), media_type=prometheus_client.CONTENT_TYPE_LATEST)


def _forget_dead_workers(folder: Path) -> None:
    """uvicorn replaces a worker that has died, and tells nobody. Its gauges would stay as it left them."""
    for pid in {file.stem.rpartition("_")[2] for file in folder.glob("gauge_live*.db")}:
        if pid.isdigit() and _has_died(int(pid)):
            with contextlib.suppress(FileNotFoundError):  # another worker was quicker
                multiprocess.mark_process_dead(pid)  # type: ignore[no-untyped-call]


def _has_died(pid: int) -> bool:
    if os.name != "posix":
        return False  # on Windows, to ask would be to kill
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
