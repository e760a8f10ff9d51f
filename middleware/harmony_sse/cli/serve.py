"""`harmony-sse serve`: says what can work, then runs the proxy on uvicorn."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import importlib
import json
import logging
import logging.config
import os
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

import uvicorn

from ..apis.chat.request import ChatRequest
from ..engines import ENGINES, GENERIC, RAW_ROUTES, Engine, Model, path_of
from ..proxy.options import ProxyOptions, tls_trusting
from ..proxy.protocol import Protocol
from ..request.conversation import Options
from ..request.routing import Routing
from ..settings import Settings
from ..telemetry.reporter import FIELDS
from ..upstream.discovery import models_in
from ..upstream.vocabulary import Loader
from .context import FOR_AGENTS, about_context, context_of
from .probe import Connection

_VOCABULARY_SECONDS = 10
_CONTEXT_SECONDS = 5  # that the start waits to learn the context; its line comes later otherwise
_LOAD_SECONDS = 300
_LLAMACPP_PORT = 8080
_IDLE_SECONDS = 620  # a balancer must be the one to close a connection, and Google's keeps one for 600
_WORKER_SECONDS = 120  # that a worker may take to answer its supervisor, which it cannot while it imports
_MOST_DESCRIPTORS = 65_536  # where the system names no limit

logger = logging.getLogger("harmony_sse")


def run(options: ProxyOptions, settings: Settings) -> None:
    _check_free(options.host, options.port, "--port")
    if options.grpc_port:
        importlib.import_module("..grpc.server", __package__)  # a missing extra should fail here, not in a worker
        _check_free(options.host, options.grpc_port, "--grpc-port")
    logs = log_config(options.log_level, options.log_format)
    logging.config.dictConfig(logs)
    _allow_more_descriptors()
    logger.info("harmony-sse: %s:%s -> %s", options.host, options.port, options.upstream)
    _say_what_can_work(options, settings)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn raises it again once it has drained
    with contextlib.ExitStack() as stack:
        if options.workers > 1 and "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = stack.enter_context(tempfile.TemporaryDirectory())
        uvicorn.run(
            "harmony_sse.proxy.app:create_app",
            factory=True,
            host=options.host,
            port=options.port,
            workers=options.workers,
            lifespan="on",
            http=Protocol,
            ws="none",
            proxy_headers=False,  # the client's address is passed on, and no claim about it
            log_config=logs,
            access_log=False,  # a query string can hold a key
            server_header=False,  # the engine's own pass through
            date_header=False,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_worker_healthcheck=_WORKER_SECONDS,
            timeout_graceful_shutdown=int(options.drain_timeout) + 3,
        )


def _allow_more_descriptors() -> None:
    """Each stream takes two, and the usual soft limit is 1,024."""
    with contextlib.suppress(ImportError, ValueError, OSError):  # Windows has no such limit
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _MOST_DESCRIPTORS if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def _check_free(host: str, port: int, flag: str) -> None:
    """gRPC shares a port among workers, and would as silently share it with another program."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            sys.exit(f"harmony-sse: cannot listen on {host} port {port}: {os.strerror(error.errno or 0)}")
        suspect = "another program, such as llama.cpp" if port == _LLAMACPP_PORT else "another program"
        sys.exit(
            f"harmony-sse: port {port} is in use by {suspect}. Choose another, as with {flag} {port + 1}, "
            "and give that one to your clients"
        )


def _say_what_can_work(options: ProxyOptions, settings: Settings) -> None:
    if settings.mode == "observe":
        logger.info("observe mode: nothing is changed, so tap and resume are off")
        return
    named = ENGINES.get(settings.engine)
    found = _Found(named) if named and not named.context_route else asyncio.run(_detect(options, settings))
    engine = named or found.engine
    needs_vocabulary = (engine is not None and engine.needs_vocabulary) or settings.source == "completions"
    problem = _vocabulary_problem() if needs_vocabulary else None
    route = _route(engine, settings, has_library=not problem)
    if engine:
        logger.info("engine: %s, served from %s", engine.name, path_of(route))
    else:
        logger.info("engine: not known yet, as /v1/models %s; it is asked again with the first request", found.why_not)
    logger.info("%s", _capability("tap", engine, _tap_obstacle(engine, settings, route) or problem))
    logger.info("%s", _capability("resume", engine, _resume_obstacle(engine, settings) or problem))
    if engine and engine.context_route and found.models:
        telling = threading.Thread(target=asyncio.run, args=[_say_context(options, engine, found.models)], daemon=True)
        telling.start()
        telling.join(_CONTEXT_SECONDS)


async def _say_context(options: ProxyOptions, engine: Engine, models: Sequence[str]) -> None:
    """Of several models, none is loaded, as it may be one that the machine cannot hold."""
    async with _connection(options, _LOAD_SECONDS) as upstream:
        contexts = [await context_of(upstream, engine, model, may_load=len(models) == 1) for model in models]
    context = min(filter(None, contexts), default=None)
    is_small = context is not None and context < FOR_AGENTS
    logger.log(logging.WARNING if is_small else logging.INFO, "context: %s", about_context(context, engine))


def _route(engine: Engine | None, settings: Settings, *, has_library: bool) -> str:
    """Of an ordinary request, before anything has been learnt."""
    ordinary = Options(fits_completions=True)
    routing = Routing(ordinary, settings, engine or GENERIC, frozenset(), has_library)
    return routing.engine.raw_route if routing.begins_with_completions else ChatRequest.route


def _capability(step: str, engine: Engine | None, obstacle: str | None) -> str:
    if obstacle:
        return f"{step} cannot work: {obstacle}"
    if engine is None:
        return f"{step} can work, if the engine turns out to support it"
    return f"{step} can work"


def _vocabulary_problem() -> str | None:
    loader = Loader().wait(_VOCABULARY_SECONDS)
    return loader.problem if loader.finished.is_set() else "the vocabulary is still downloading"


def _tap_obstacle(engine: Engine | None, settings: Settings, route: str) -> str | None:
    if not settings.tap:
        return "it is switched off"
    if engine and not (engine.completions_tap if route in RAW_ROUTES else engine.tap):
        return "that route gives no tokens"
    return None


def _resume_obstacle(engine: Engine | None, settings: Settings) -> str | None:
    if not settings.resume or not settings.retries:
        return "it is switched off"
    if engine and not engine.completions and settings.source != "completions":
        return "the engine is not known to have a /v1/completions fit for it"
    return None


class _Found(NamedTuple):
    engine: Engine | None
    models: Sequence[str] = ()  # the claimed ones that it runs itself
    why_not: str = ""


async def _detect(options: ProxyOptions, settings: Settings) -> _Found:
    async with _connection(options, 2) as upstream:
        status, listing = await upstream.ask("models")
    models = models_in(listing) if status == 200 else {}
    if not models and status != 404:
        return _Found(None, why_not=f"answered {status}" if status < 500 else "cannot be reached")
    claimed = {model.names[0]: model for name, model in models.items() if settings.claims(name, *model.names)}
    engine = next(iter((claimed or models).values()), Model()).engine
    return _Found(engine, [name for name, model in claimed.items() if model.by_name(name).engine is engine])


def _connection(options: ProxyOptions, seconds: float) -> Connection:
    return Connection(options.upstream, options.upstream_key, seconds, tls_trusting(options.ca_file))


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, FIELDS, {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def log_config(level: str, form: str) -> dict[str, Any]:
    """For `dictConfig`, which uvicorn calls in each worker."""
    text = {"format": "%(asctime)s %(levelname)-7s %(message)s", "datefmt": "%Y-%m-%dT%H:%M:%S%z"}
    logger = {"handlers": ["stderr"], "level": level.upper(), "propagate": False}
    return {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {"lines": {"()": f"{__name__}.JsonLines"} if form == "json" else text},
        "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "lines"}},
        "loggers": dict.fromkeys(("harmony_sse", "uvicorn", "asyncio"), logger),
    }
