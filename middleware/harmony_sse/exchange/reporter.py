"""Tells the operator what happened: a log line, counters, and the `on_repair` callback. Never any text."""

from __future__ import annotations

import inspect
import logging
import re
import traceback
from collections.abc import Awaitable, Sequence

from ..harmony.ending import Ending
from ..pipeline.reply import Reply
from ..repairs import Outcome, Repair, Report, Result, Step
from ..settings import Settings
from .metrics import shared_metrics

logger = logging.getLogger("harmony_sse")
_REPAIR_OF: dict[Step, Repair] = {
    "tap": Repair.TAPPED,
    "salvage": Repair.SALVAGED,
    "resume": Repair.RESUMED,
    "retry": Repair.RETRIED,
}
_NOT_IN_A_NAME = re.compile(r"[^\w.:/-]", re.ASCII)


def outcome_of(ending: Ending, final: Ending) -> Outcome:
    """`ending` is the model's, and `final` what the client got for it."""
    if ending.good and not final.is_fallback:
        return "healthy"
    return "error" if ending.failure and final.failure else "empty"


def describe(
    reply: Reply, outcome: Outcome, taken: Sequence[tuple[Step, Result]] = (), extra_tokens: int = 0
) -> Report:
    """`outcome` is "healthy" for any good ending. `taken` are the resumes and retries."""
    generated = [step for step, result in taken if result in ("recovered", "failed")]
    repairs = reply.setup.repairs | {_REPAIR_OF[step] for step in generated}
    result: Result = "recovered" if outcome == "healthy" else "failed"
    # The tap and salvage generate nothing, so the reply alone knows of them.
    free = [(step, result) for step, repair in _REPAIR_OF.items() if repair in reply.setup.repairs]
    return Report(
        id=reply.id,
        api=reply.parts.api,
        outcome="repaired" if outcome == "healthy" and repairs else outcome,
        repairs=tuple(repair for repair in Repair if repair in repairs) if repairs else (),
        recoveries=(*free, *taken),
        extra_tokens=extra_tokens,
        observed=reply.setup.settings.mode == "observe",
    )


class Reporter:
    def __init__(self, settings: Settings) -> None:
        self._callback = settings.on_repair
        self._metrics = shared_metrics() if settings.metrics else None
        self._warned: set[str] = set()
        # vLLM raises the root logger to ERROR, which would hide every repair. A level set on ours stands.
        if logger.level == logging.NOTSET and logger.getEffectiveLevel() > logging.WARNING:
            logger.setLevel(logging.WARNING)

    def report(self, report: Report) -> Awaitable[object] | None:
        """Returns what an async callback has left to do."""
        if self._metrics:
            self._metrics.count(report)
        if report.repairs or report.outcome in ("empty", "error"):
            verb = "observed" if report.observed else "response"
            logger.warning(
                "%s %s: outcome=%s repairs=%s", verb, _safe(report.id), report.outcome, ",".join(report.repairs) or "-"
            )
        return self._call_back(report) if report.repairs else None

    def _call_back(self, report: Report) -> Awaitable[object] | None:
        if self._callback is None:
            return None
        try:
            result = self._callback(report)
        except Exception:
            logger.exception("on_repair raised")
            return None
        return _guarded(result) if inspect.isawaitable(result) else None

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
    def bug(error: BaseException) -> None:
        # The exception's own message is left out, as it may quote a prompt.
        trace = "".join(traceback.format_tb(error.__traceback__))
        logger.error("a bug in harmony-sse ended a response with %s:\n%s", type(error).__name__, trace)


def _safe(name: str) -> str:
    """Clients can choose a response's id, a model's name and a path."""
    return _NOT_IN_A_NAME.sub("?", name[:128]) or "-"


async def _guarded(work: Awaitable[object]) -> None:
    try:
        await work
    except Exception:
        logger.exception("on_repair raised")
