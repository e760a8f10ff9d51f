"""One clock for all the open streams of a middleware, so that no event and no stream needs a timer of its own."""

from __future__ import annotations

import contextvars
from collections.abc import Callable

import anyio
import anyio.lowlevel

from ..background import Background
from ..settings import Settings

_TICKS_A_LIMIT = 4
_SHORTEST_TICK = 0.01  # seconds

Listener = Callable[[float], None]  # it gets the length of the tick, and must not raise


class Clock:
    """Of one event loop. It runs only while it has listeners."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._listeners: set[Listener] = set()
        self._task: Background | None = None

    def add(self, listener: Listener) -> None:
        self._listeners.add(listener)
        if self._task is None and self._seconds:
            self._task = Background(self._run, contextvars.Context())  # it may outlive this request

    async def discard(self, listener: Listener) -> None:
        self._listeners.discard(listener)
        task = self._task
        if task and not self._listeners:
            self._task = None
            await task.stop()

    async def _run(self) -> None:
        while True:
            await anyio.sleep(self._seconds)
            for listener in list(self._listeners):
                listener(self._seconds)


class Ticker:
    def __init__(self, settings: Settings) -> None:
        limits = [limit for limit in (settings.keepalive, settings.stall_timeout) if limit]
        self._seconds = max(min(limits) / _TICKS_A_LIMIT, _SHORTEST_TICK) if settings.stall_timeout else 0.0
        self._clocks = anyio.lowlevel.RunVar[Clock | None]("harmony_sse ticker", None)

    def clock(self) -> Clock:
        """The one of the running event loop."""
        clock = self._clocks.get()
        if clock is None:
            clock = Clock(self._seconds)
            self._clocks.set(clock)
        return clock
