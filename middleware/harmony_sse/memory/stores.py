"""Where entries are kept, as bytes. Each lasts for a time after it was last written or read."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from time import monotonic
from typing import NamedTuple, Protocol, TypeVar

import anyio

from ..background import in_thread

T = TypeVar("T")

TIMEOUT = 0.5  # seconds
_ENTRY_BYTES = 300  # about what an entry takes in this process, besides its value


class Unavailable(Exception):
    def __init__(self, cause: str, *, is_slow: bool) -> None:
        """`cause` must not hold the store's address, which may have a password in it."""
        super().__init__(cause)
        self.is_slow = is_slow


class Store(Protocol):
    async def read(self, keys: Sequence[str]) -> list[bytes | None]: ...

    async def write(self, entries: Mapping[str, bytes]) -> bool:
        """Returns whether it had room for them all."""


class _Entry(NamedTuple):
    value: bytes
    until: float


class LocalStore:
    def __init__(self, seconds: int, limit: int) -> None:
        self._seconds = seconds
        self._room = limit
        self._entries: OrderedDict[str, _Entry] = OrderedDict()  # the first to expire comes first

    async def read(self, keys: Sequence[str]) -> list[bytes | None]:
        self._tidy()
        found = {key: self._entries[key].value for key in keys if key in self._entries}
        await self.write(found)
        return [found.get(key) for key in keys]

    async def write(self, entries: Mapping[str, bytes]) -> bool:
        for key, value in entries.items():
            self._remove(key)
            self._entries[key] = _Entry(value, monotonic() + self._seconds)
            self._room -= len(value) + _ENTRY_BYTES
        self._tidy()
        return entries.keys() <= self._entries.keys()

    def _tidy(self) -> None:
        now = monotonic()
        while self._entries:
            oldest = next(iter(self._entries))
            if self._room >= 0 and self._entries[oldest].until > now:
                break
            self._remove(oldest)

    def _remove(self, key: str) -> None:
        if entry := self._entries.pop(key, None):
            self._room += len(entry.value) + _ENTRY_BYTES


class RedisStore:
    """Redis or Valkey. The plain client runs in a thread, which serves asyncio and trio alike."""

    def __init__(self, url: str, seconds: int) -> None:
        import redis
        from redis.backoff import NoBackoff
        from redis.retry import Retry

        self._seconds = seconds
        self._error = redis.RedisError
        self._timeout_error = redis.TimeoutError
        # One more try finds a server that has restarted since a pooled connection was made.
        retry = Retry(NoBackoff(), 1, supported_errors=(redis.ConnectionError,))
        self._redis = redis.Redis.from_url(url, socket_timeout=TIMEOUT, socket_connect_timeout=TIMEOUT, retry=retry)

    async def read(self, keys: Sequence[str]) -> list[bytes | None]:
        commands = self._redis.pipeline(transaction=False)
        for key in keys:
            commands.getex(key, ex=self._seconds)
        return await self._run(commands.execute)

    async def write(self, entries: Mapping[str, bytes]) -> bool:
        commands = self._redis.pipeline(transaction=False)
        for key, value in entries.items():
            commands.set(key, value, ex=self._seconds)
        return all(await self._run(commands.execute))

    async def _run(self, work: Callable[[], T]) -> T:
        try:
            with anyio.fail_after(TIMEOUT):  # the client's own time-outs do not cover the look-up of a name
                return await in_thread(work, may_abandon=True)
        except (TimeoutError, self._timeout_error):
            raise Unavailable(f"no answer within {TIMEOUT} s", is_slow=True) from None
        except (self._error, OSError) as error:
            raise Unavailable(type(error).__name__, is_slow=False) from None
