"""A request's body: read within its limit, parsed only if that is cheap, and played again to the app."""

from __future__ import annotations

from starlette.types import Message, Receive, Scope

from ..base.codec import Json, load_object
from ..base.errors import Failure, LimitExceeded, Refusal
from .background import in_thread
from .costly import TooCostly, check_cost
from .inflate import READABLE, Inflater
from .messages import header

_SMALL = 256 << 10


class Room:
    """What the bodies of all open requests may take together."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._used = 0

    def take(self, more: int, *, held: int) -> None:
        """`held` is what the same body has already. A small body, or the only one, is never refused."""
        is_small = held + more <= min(_SMALL, self._limit // 16)
        if self._used + more > self._limit and not is_small and self._used > held:
            problem = f"harmony-sse: too many large requests are open (max_total_body_bytes={self._limit})"
            raise Refusal(Failure(problem, "overloaded", 503))
        self._used += more

    def give_back(self, size: int) -> None:
        self._used -= size


class Body:
    __slots__ = ("_held", "_is_replayed", "_more", "_raw", "_receive", "_room", "data", "is_whole")

    def __init__(self, receive: Receive, room: Room) -> None:
        self.data = b""  # decompressed
        self.is_whole = False  # it has been read, within its limits
        self._raw = b""
        self._receive = receive
        self._room = room
        self._held = 0
        self._more = True
        self._is_replayed = False

    @property
    def is_compressed(self) -> bool:
        return self.data is not self._raw

    async def read(self, scope: Scope, limit: int, *, may_be_other: bool) -> bool:
        """False where the client left first. `may_be_other`: only its start can show that the limit applies to it."""
        if _declares_more_than(scope, limit) and not may_be_other:
            raise _too_large(limit)
        parts = []
        try:
            while self._more:
                message = await self._receive()
                if message["type"] == "http.disconnect":
                    return False
                parts.append(message.get("body", b""))
                self._more = message.get("more_body", False)
                if self._held + len(parts[-1]) > limit:
                    raise _too_large(limit)
                self._hold(len(parts[-1]))
        finally:
            self._raw = b"".join(parts)
            self.data = self._raw
        if header(scope["headers"], b"content-encoding").strip().lower() in READABLE:
            self.data = await in_thread(_inflated, self._raw, limit)
            self._hold(len(self.data))
        self.is_whole = True
        return True

    def close(self) -> None:
        self._room.give_back(self._held)
        self._held = 0

    def parse(self) -> Json | None:
        """None for a body that is no JSON object."""
        check_cost(self.data)
        try:
            return load_object(self.data)
        except LimitExceeded:
            raise TooCostly("its JSON is nested too deeply") from None

    async def replay(self) -> Message:
        is_unread = self._more and not self._raw
        if self._is_replayed or is_unread:
            return await self._receive()
        self._is_replayed = True
        return {"type": "http.request", "body": self._raw, "more_body": self._more}

    def _hold(self, size: int) -> None:
        self._room.take(size, held=self._held)
        self._held += size


def _inflated(data: bytes, limit: int) -> bytes:
    """What is no gzip is left for the upstream to refuse."""
    try:
        return Inflater().feed(data, limit, "max_body_bytes")
    except LimitExceeded:
        raise _too_large(limit) from None
    except Refusal:
        return b""


def _too_large(limit: int) -> LimitExceeded:
    return LimitExceeded("the request", f"max_body_bytes={limit}")


def _declares_more_than(scope: Scope, limit: int) -> bool:
    declared = header(scope["headers"], b"content-length")
    return declared.isdigit() and (len(declared) > 18 or int(declared) > limit)
