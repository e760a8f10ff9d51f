"""Work beside a request's own task, on asyncio or trio."""

from __future__ import annotations

import asyncio
import contextvars
import os
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, TypeVar

import anyio
import anyio.lowlevel
import anyio.to_thread

T = TypeVar("T")

_THREADS = 32
_running: set[asyncio.Task[object]] = set()  # asyncio itself keeps only weak references
# Set where a caller's own thread is to do the slow work, as it waits anyway.
SLOW_WORK = contextvars.ContextVar[Callable[[Callable[[], Any]], Awaitable[Any]] | None]("slow work", default=None)
_limiter = anyio.lowlevel.RunVar[anyio.CapacityLimiter]("harmony_sse threads")


class Background:
    """A task outside any task group. `work` must not raise.

    A look-up has to outlive the request that began it, which anyio cannot express. And for the tasks
    of each request, a task group would cost a quarter of an open stream's memory.
    """

    def __init__(
        self, work: Callable[[], Coroutine[Any, Any, object]], context: contextvars.Context | None = None
    ) -> None:
        self._task: asyncio.Task[object] | None = None
        if _on_asyncio():
            self._task = asyncio.create_task(work(), context=context)
            keep_running(self._task)
        else:
            import trio

            self._scope = anyio.CancelScope()
            self._done = anyio.Event()
            trio.lowlevel.spawn_system_task(self._run, work, context=context)

    async def _run(self, work: Callable[[], Coroutine[Any, Any, object]]) -> None:
        try:
            with self._scope:
                await work()
        finally:  # as trio exits, it cancels from a scope further out
            self._done.set()

    def cancel(self) -> None:
        if self._task is None:
            self._scope.cancel()
        else:
            self._task.cancel()

    async def wait(self) -> None:
        task = self._task
        if task is None:
            await self._done.wait()
        elif not task.done():
            await asyncio.sleep(0)  # one turn of the loop is nearly always enough, and `asyncio.wait` takes three
            if not task.done():
                await asyncio.wait([task])


def keep_running(task: asyncio.Task[Any]) -> None:
    _running.add(task)
    task.add_done_callback(_running.discard)


def from_any_thread(callback: Callable[[], object]) -> Callable[[], None]:
    """A function that has the present event loop call it, if that still runs."""
    schedule: Callable[[Callable[[], object]], object]
    if _on_asyncio():
        schedule = asyncio.get_running_loop().call_soon_threadsafe
    else:
        import trio

        schedule = trio.lowlevel.current_trio_token().run_sync_soon

    def call_soon() -> None:
        with suppress(RuntimeError):
            schedule(callback)

    return call_soon


async def in_thread(work: Callable[..., T], *arguments: Any, may_abandon: bool = False) -> T:
    """For work that would hold up the event loop. It does not queue behind the host's own threads."""
    if (hand_over := SLOW_WORK.get()) and not may_abandon:
        result: T = await hand_over(partial(work, *arguments))
        return result
    try:
        limiter = _limiter.get()
    except LookupError:
        limiter = anyio.CapacityLimiter(_THREADS)
        _limiter.set(limiter)
    run = partial(work, *arguments) if may_abandon else partial(_on_a_lasting_thread, work, *arguments)
    return await anyio.to_thread.run_sync(run, abandon_on_cancel=may_abandon, limiter=limiter)


def _on_a_lasting_thread(work: Callable[..., T], *arguments: Any) -> T:
    """The tokenizer keeps up to a megabyte for each thread that has ever used it, and anyio's threads come and go."""
    context = contextvars.copy_context()
    return _lasting_threads(os.getpid()).submit(context.run, work, *arguments).result()


@lru_cache(maxsize=1)
def _lasting_threads(process: int) -> ThreadPoolExecutor:
    """A forked process has none of its parent's threads."""
    return ThreadPoolExecutor(_THREADS, "harmony-sse")


def _on_asyncio() -> bool:
    try:
        return asyncio.current_task() is not None
    except RuntimeError:
        return False
