"""What `stall_timeout` does while the upstream says nothing: keep-alives for the client, and in the end a stall.

Without that setting a silent engine looks silent, as only the client's own time-out can end the wait.
"""

from __future__ import annotations

from functools import partial

from ..background import Background
from ..base.errors import STALLED, Failure
from ..settings import Settings
from ..stream.reply import Reply
from .attempt import Attempt
from .client import Client


class Silence:
    __slots__ = ("_client", "_is_writing", "_settings", "_since_keep_alive", "_since_upstream")

    def __init__(self, client: Client, settings: Settings) -> None:
        self._client = client
        self._settings = settings
        self._since_upstream = 0.0  # seconds
        self._since_keep_alive = 0.0
        self._is_writing = False

    def tick(self, seconds: float, attempt: Attempt, reply: Reply) -> None:
        if attempt.has_stirred() or attempt.is_passing:
            self._since_upstream = 0.0
            self._since_keep_alive = 0.0
            return
        self._since_keep_alive += seconds
        has_begun = attempt.response.is_stream or self._client.started
        if has_begun and not attempt.is_over:
            self._since_upstream += seconds
        limit = self._settings.stall_timeout
        if self._since_upstream >= limit:
            self._since_upstream = 0.0
            attempt.give_up(Failure(f"the upstream was silent for stall_timeout={limit:g} s", STALLED, 504))
        elif self._is_keep_alive_due(seconds):
            self._since_keep_alive = 0.0
            self._is_writing = True
            Background(partial(self._keep_alive, attempt, reply))  # a slow client must not hold up the ticker

    def _is_keep_alive_due(self, tick: float) -> bool:
        interval = self._settings.keepalive
        may_write = self._client.started and not self._is_writing
        return may_write and 0 < interval <= self._since_keep_alive + tick  # the silence began within the tick before

    async def _keep_alive(self, attempt: Attempt, reply: Reply) -> None:
        try:
            await self._client.write(reply.sink.keep_alive())
        except Exception as bug:
            attempt.fail_with(bug)
        finally:
            self._is_writing = False
