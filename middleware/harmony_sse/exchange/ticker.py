"""One clock for all the open streams of a middleware, so that no event and no stream needs a timer of its own."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import anyio
import anyio.lowlevel

from ..settings import Settings
from .background import Background

_TICKS_A_LIMIT = 4
_SHORTEST_TICK = 0.01  # seconds

Listener = Callable[[float], None]  # it gets the length of the tick, and must not raise


class _Clock(NamedTuple):
    listeners: set[Listener]
    task: Background


class Ticker:
    def __init__(self, settings: Settings) -> None:
        limits = [limit for limit in (settings.keepalive, settings.stall_timeout) if limit]
        self._seconds = max(min(limits) / _TICKS_A_LIMIT, _SHORTEST_TICK) if limits else 0.0
        self._clock = anyio.lowlevel.RunVar[_Clock | None]("harmony_sse ticker", None)  # one for each event loop

    def add(self, listener: Listener) -> None:
        if clock := self._clock.get():
            clock.listeners.add(listener)
        elif self._seconds:
            listeners = {listener}
            task = Background(partial(self._run, listeners), contextvars.Context())  # it may outlive this request
            self._clock.set(_Clock(listeners, task))

    async def discard(self, listener: Listener) -> None:
        clock = self._clock.get()
        if clock is None:
            return
        clock.listeners.discard(listener)
        if not clock.listeners:
            self._clock.set(None)
            await clock.task.stop()

    async def _run(self, listeners: set[Listener]) -> None:
        while True:
            await anyio.sleep(self._seconds)
            for listener in list(listeners):
                listener(self._seconds)
