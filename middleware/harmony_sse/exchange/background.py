"""A task outside any task group, on asyncio or trio.

A look-up has to outlive the request that began it, which anyio cannot express. And for the task
that watches each client, a task group would cost a quarter of an open stream's memory.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

import anyio

_running: set[asyncio.Task[None]] = set()  # asyncio itself keeps only weak references


class Background:
    """`work` must not raise."""

    __slots__ = ("_scope", "_task")

    def __init__(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._task: asyncio.Task[None] | None = None
        if _on_asyncio():
            self._task = asyncio.create_task(work())
            _running.add(self._task)
            self._task.add_done_callback(_running.discard)
        else:
            import trio

            self._scope = anyio.CancelScope()
            trio.lowlevel.spawn_system_task(self._run, work)

    async def _run(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        with self._scope:
            await work()

    async def stop(self) -> None:
        if self._task is None:
            self._scope.cancel()
        elif self._task.cancel():
            await asyncio.wait([self._task])


def _on_asyncio() -> bool:
    try:
        return asyncio.current_task() is not None
    except RuntimeError:
        return False
