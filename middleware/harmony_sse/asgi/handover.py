"""Moves on from an attempt without waiting for the app's background work."""

from __future__ import annotations

import contextvars
from collections.abc import Awaitable, Callable
from functools import partial

import anyio

from ..background import Background

# Seconds after its response in which an app may still raise an exception.
_GRACE = 0.1
_UNEXPLAINED_GRACE = 2.0  # the turn may depend on it, and under load it can take long to pass the layers between


class Handover:
    """Takes the next step once: when the app returns or, if it is still busy, soon after its response has ended."""

    __slots__ = ("_context", "_is_taken", "_next_step", "_step_is_done", "_timer")

    def __init__(self, next_step: Callable[[], Awaitable[None]]) -> None:
        """`next_step` must not raise."""
        self._next_step = next_step
        self._context = contextvars.copy_context()  # from before the app has changed it
        self._is_taken = False
        self._timer: Background | None = None
        self._step_is_done: anyio.Event | None = None

    def response_has_ended(self, *, is_unexplained: bool) -> None:
        grace = _UNEXPLAINED_GRACE if is_unexplained else _GRACE
        self._timer = self._timer or Background(partial(self._after_grace, grace), self._context)

    async def app_has_returned(self) -> None:
        if self._step_is_done:
            await self._step_is_done.wait()
            return
        self._is_taken = True
        await self._next_step()

    async def close(self) -> None:
        if self._timer:
            await self._timer.stop()

    async def _after_grace(self, seconds: float) -> None:
        await anyio.sleep(seconds)
        if self._is_taken:
            return
        self._step_is_done = anyio.Event()
        try:
            await self._next_step()
        finally:
            self._step_is_done.set()
