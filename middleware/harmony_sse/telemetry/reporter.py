"""Tells the operator what happened: a log line, metrics, and the callbacks. Never any text."""

from __future__ import annotations

import functools
import inspect
import logging
import re
import traceback
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send

from ..base.errors import Failure, OwnFailure
from ..repairs import Report, Step
from ..settings import Settings
from .causes import HARMLESS
from .metrics import Times, Unprotected, shared_metrics
from .recording import Recorder

FIELDS = "harmony_sse"  # the attribute of a log record that has a report's fields

logger = logging.getLogger("harmony_sse")
_BUG = Failure(
    "harmony-sse failed while repairing this response; the server's log has the cause", "internal_error", 500
)
_NOT_IN_A_NAME = re.compile(r"[^\w.:/-]", re.ASCII)
_Pending = tuple[str, Awaitable[object]]  # a callback's name, and what it has returned


class Reporter:
    def __init__(self, settings: Settings) -> None:
        self.metrics = shared_metrics() if settings.metrics else None
        self.tracing = shared_tracing()
        self.recorder = Recorder(settings, self.warn_once) if settings.record else None
        self._settings = settings
        self._warned: set[str] = set()
        # vLLM raises the root logger to ERROR, which would hide every repair. A level set on ours stands.
        if logger.level == logging.NOTSET and logger.getEffectiveLevel() > logging.WARNING:
            logger.setLevel(logging.WARNING)

    def report(self, report: Report, times: Times) -> Awaitable[object] | None:
        """Returns what async callbacks have left to do."""
        if self.metrics:
            self.metrics.count(report, _safe(report.model), times)
        pending = []
        if report.repairs:
            pending += _call_back("on_repair", self._settings.on_repair, report)
        if report.outcome != "healthy":
            _log(report)
            pending += _call_back("on_report", self._settings.on_report, report)
        return _finish(pending) if pending else None

    def count_unprotected(self, reason: Unprotected) -> None:
        if self.metrics:
            self.metrics.count_unprotected(reason)

    def note_protection(self, engine: str, step: Step, *, is_on: bool) -> None:
        if self.metrics:
            self.metrics.note_protection(engine, step, is_on=is_on)

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s", message)

    @staticmethod
    def note(message: str, *names: str) -> None:
        logger.info(message, *map(_safe, names))

    @staticmethod
    def change(message: str, *names: str) -> None:
        """Something has been learnt that changes how requests are served."""
        logger.warning(message, *map(_safe, names))

    @staticmethod
    def failure_of(error: Exception) -> Failure:
        """For an exception of our own. A bug is logged, but not its message, which may quote a prompt."""
        if isinstance(error, OwnFailure):
            return error.failure
        trace = "".join(traceback.format_tb(error.__traceback__))
        logger.error("a bug in harmony-sse ended a response with %s:\n%s", type(error).__name__, trace)
        return _BUG


def _safe(name: str) -> str:
    """Clients can choose a response's id, a model's name and a path."""
    return _NOT_IN_A_NAME.sub("?", name[:128]) or "-"


def _log(report: Report) -> None:
    """Clients leave all the time, which is worth no warning unless something else was wrong too."""
    fields = {
        "outcome": report.outcome,
        "repairs": ",".join(report.repairs) or "-",
        "cause": report.cause,
        "model": _safe(report.model),
        "engine": report.engine,
        "request_id": _safe(report.request_id),
    }
    words = " ".join(f"{key}={value}" for key, value in fields.items())
    whole = {**fields, "repairs": list(report.repairs), "id": _safe(report.id), "api": report.api}
    has_only_left = report.outcome == "disconnected" and HARMLESS.issuperset(report.repairs)
    level = logging.INFO if has_only_left else logging.WARNING
    verb = "observed" if report.observed else "response"
    logger.log(level, "%s %s: %s", verb, _safe(report.id), words, extra={FIELDS: whole})


def _call_back(name: str, callback: Callable[[Report], object] | None, report: Report) -> list[_Pending]:
    try:
        result = callback(report) if callback else None
    except Exception:
        logger.exception("%s raised", name)
        return []
    return [(name, result)] if inspect.isawaitable(result) else []


async def _finish(pending: list[_Pending]) -> None:
    for name, work in pending:
        try:
            await work
        except Exception:
            logger.exception("%s raised", name)


class Tracing:
    """OpenTelemetry, where the host has it. Without a provider of the host's, every call here does nothing."""

    def __init__(self) -> None:
        from opentelemetry import trace

        self._trace = trace
        self._tracer = trace.get_tracer("harmony_sse")

    def current_span(self) -> Any:
        return self._trace.get_current_span()

    def in_span(self, app: ASGIApp, parent: Any, step: str) -> ASGIApp:
        """No exception is recorded on the span, as its message may quote a prompt."""

        async def traced(scope: Scope, receive: Receive, send: Send) -> None:
            context = self._trace.set_span_in_context(parent)
            with self._tracer.start_as_current_span(
                f"harmony_sse.{step}", context, record_exception=False, set_status_on_exception=False
            ):
                await app(scope, receive, send)

        return traced

    @staticmethod
    def describe(span: Any, report: Report) -> None:
        if not span.is_recording():
            return
        span.set_attribute("harmony_sse.outcome", report.outcome)
        span.set_attribute("harmony_sse.repairs", [repair.value for repair in report.repairs])
        if report.cause:
            span.set_attribute("harmony_sse.cause", report.cause)


@functools.cache
def shared_tracing() -> Tracing | None:
    try:
        return Tracing()
    except ImportError:
        return None
