"""An event loop for callers that have none. Its thread lives only while it has a task."""

from __future__ import annotations

import asyncio
import sys
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from ..background import keep_running

_SERVING = "harmony-sse loop"  # the name of the task that waits for all others


class LoopThread:
    def __init__(self) -> None:
        self._lock = threading.RLock()  # a stream may be closed by the garbage collector, at any moment
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread: threading.Thread | None = None
        self._unstarted = 0  # tasks

    @property
    def can_be_waited_for(self) -> bool:
        """Not on that thread itself, nor in a forked process, which lacks it."""
        thread = self._thread
        return thread is not None and thread.is_alive() and thread is not threading.current_thread()

    def start(self, work: Callable[[], Coroutine[Any, Any, object]], then: Callable[[], object]) -> None:
        """`work` runs in the caller's context, and must not raise. `then` follows, even if it never took a step."""
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                self._thread = threading.Thread(target=self._run, args=[self._loop], name="harmony-sse", daemon=True)
                self._thread.start()
            self._unstarted += 1
            self._loop.call_soon_threadsafe(self._begin, work, then)

    def call_soon(self, callback: Callable[..., object], *arguments: object) -> None:
        """For a task that was started. Once there is none left, nothing is called."""
        if loop := self._loop:
            with suppress(RuntimeError):  # it has closed meanwhile
                loop.call_soon_threadsafe(callback, *arguments)

    def stop(self, seconds: float) -> None:
        """Cancels what is left, and waits that long for the thread to end."""
        self.call_soon(_cancel_others)
        if self._thread and self.can_be_waited_for:
            self._thread.join(seconds)

    def _begin(self, work: Callable[[], Coroutine[Any, Any, object]], then: Callable[[], object]) -> None:
        with self._lock:
            self._unstarted -= 1
        if sniffio := sys.modules.get("sniffio"):  # anyio asks it, and the caller may be running on trio
            sniffio.current_async_library_cvar.set("asyncio")
        task = asyncio.create_task(work())
        task.add_done_callback(lambda _: then())
        keep_running(task)

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        with asyncio.Runner(loop_factory=lambda: loop):
            loop.run_until_complete(loop.create_task(self._serve(), name=_SERVING))

    async def _serve(self) -> None:
        while True:
            if tasks := _others():
                await asyncio.wait(tasks)
                continue
            with self._lock:
                if not self._unstarted:
                    self._loop = None
                    return
            await asyncio.sleep(0)


def _others() -> set[asyncio.Task[Any]]:
    return {task for task in asyncio.all_tasks() if task.get_name() != _SERVING}


def _cancel_others() -> None:
    for task in _others():
        task.cancel()
