"""OpenTelemetry, where the host has it. Without a provider of the host's, every call here does nothing."""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager
from typing import Any

from ..repairs import Report


class Tracing:
    def __init__(self) -> None:
        from opentelemetry import trace

        self._trace = trace
        self._tracer = trace.get_tracer("harmony_sse")

    def current_span(self) -> Any:
        return self._trace.get_current_span()

    def child(self, parent: Any, step: str) -> AbstractContextManager[object]:
        """No exception is recorded on it, as its message may quote a prompt."""
        return self._tracer.start_as_current_span(
            f"harmony_sse.{step}",
            self._trace.set_span_in_context(parent),
            record_exception=False,
            set_status_on_exception=False,
        )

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
