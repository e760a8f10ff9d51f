"""`harmony-sse serve`: says what can work, then runs the proxy on uvicorn."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import json
import logging
import logging.config
import os
import signal
import socket
import sys
import tempfile
from datetime import UTC, datetime
from typing import Any

import uvicorn

from ..apis.chat.request import ChatRequest
from ..engines import ENGINES, GENERIC, Engine
from ..proxy.options import ProxyOptions, tls_trusting
from ..proxy.protocol import Protocol
from ..request.conversation import Options
from ..request.routing import Routing
from ..request.upstream_request import COMPLETIONS
from ..settings import Settings
from ..telemetry.reporter import FIELDS
from ..upstream.discovery import models_in
from ..upstream.vocabulary import Loader
from .probe import Connection

_VOCABULARY_SECONDS = 10
_IDLE_SECONDS = 620  # a balancer must be the one to close a connection, and Google's keeps one for 600
_WORKER_SECONDS = 120  # that a worker may take to answer its supervisor, which it cannot while it imports
_MOST_DESCRIPTORS = 65_536  # where the system names no limit

logger = logging.getLogger("harmony_sse")


def run(options: ProxyOptions, settings: Settings) -> None:
    if options.grpc_port:
        importlib.import_module("..grpc.server", __package__)  # a missing extra should fail here, not in a worker
        _check_free(options.host, options.grpc_port)
    logs = log_config(options.log_level, options.log_format)
    logging.config.dictConfig(logs)
    _allow_more_descriptors()
    logger.info("harmony-sse: %s:%s -> %s", options.host, options.port, options.upstream)
    for line in _capabilities(options, settings):
        logger.info("%s", line)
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


def _check_free(host: str, port: int) -> None:
    """gRPC shares a port among workers, and would as silently share it with another program."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        sys.exit(f"harmony-sse: cannot listen on gRPC port {port}: {error.strerror}")


def _capabilities(options: ProxyOptions, settings: Settings) -> list[str]:
    if settings.mode == "observe":
        return ["observe mode: nothing is changed, so tap and resume are off"]
    if settings.engine in ENGINES:
        engine: Engine | None = ENGINES[settings.engine]
        about = f"engine: {settings.engine}"
    else:
        engine, about = asyncio.run(_detect(options, settings))
    needs_vocabulary = (engine is not None and engine.completions) or settings.source == "completions"
    problem = _vocabulary_problem() if needs_vocabulary else None
    route = _route(engine, settings, has_library=not problem)
    return [
        f"{about}, served from /v1/{route}" if engine else about,
        _capability("tap", engine, _tap_obstacle(engine, settings, route) or problem),
        _capability("resume", engine, _resume_obstacle(engine, settings) or problem),
    ]


def _route(engine: Engine | None, settings: Settings, *, has_library: bool) -> str:
    """Of an ordinary request, before anything has been learnt."""
    ordinary = Options(fits_completions=True)
    routing = Routing(ordinary, settings, engine or GENERIC, frozenset(), has_library)
    return COMPLETIONS if routing.begins_with_completions else ChatRequest.route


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
    if engine and not (engine.completions_tap if route == COMPLETIONS else engine.tap):
        return "that route gives no tokens"
    return None


def _resume_obstacle(engine: Engine | None, settings: Settings) -> str | None:
    if not settings.resume or not settings.retries:
        return "it is switched off"
    if engine and not engine.completions and settings.source != "completions":
        return "the engine is not known to have a /v1/completions fit for it"
    return None


async def _detect(options: ProxyOptions, settings: Settings) -> tuple[Engine | None, str]:
    async with Connection(options.upstream, options.upstream_key, 2, tls_trusting(options.ca_file)) as upstream:
        status, listing = await upstream.ask("models")
    models = models_in(listing) if status == 200 else {}
    if not models and status != 404:
        why = f"answered {status}" if status < 500 else "cannot be reached"
        return None, f"engine: not known yet, as /v1/models {why}; it is asked again with the first request"
    claimed = [model for name, model in models.items() if settings.claims(name, *model.names)]
    candidates = claimed or list(models.values())
    engine = candidates[0].engine if candidates else GENERIC
    return engine, f"engine: {engine.name}"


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
