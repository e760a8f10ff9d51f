"""A request's body: read within its limit, parsed only if that is cheap, and played again to the app."""

from __future__ import annotations

from starlette.types import Message, Receive, Scope

from ..base.codec import Json, load_object
from ..base.errors import Failure, LimitExceeded, Refusal
from .background import in_thread
from .inflate import READABLE, Inflater
from .messages import header

# Parsing holds the GIL, so these bound the pause. No context of gpt-oss could hold such a request.
_MAX_PARSED_BYTES = 16 << 20
_MAX_VALUES = 200_000
_SMALL = 256 << 10
_DIGITS_A_VALUE = 16  # a long integer costs as much as many small values
_MANY_DIGITS = 2 << 20
_ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b",[{"))
_ALL_BUT_DIGITS = bytes(set(range(256)) - set(b"0123456789"))


class TooCostly(Exception):
    """To parse the body would hold up every other stream. The message says why."""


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

    async def read(self, scope: Scope, limit: int) -> bool:
        """False where the client left first."""
        if _declares_more_than(scope, limit):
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
            self.data = await in_thread(_inflated, self._raw, min(limit, _MAX_PARSED_BYTES))
            self._hold(len(self.data))
        self.is_whole = True
        return True

    def close(self) -> None:
        self._room.give_back(self._held)
        self._held = 0

    def parse(self) -> Json | None:
        """None for a body that is no JSON object."""
        if len(self.data) > _MAX_PARSED_BYTES:
            raise TooCostly(f"it is over {_MAX_PARSED_BYTES >> 20} MiB")
        if len(self.data) > _MAX_VALUES and _values_in(self.data) > _MAX_VALUES:
            raise TooCostly(f"it may hold more than {_MAX_VALUES:,} JSON values")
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
        raise TooCostly(f"it is over {limit} bytes once it is decompressed") from None
    except Refusal:
        return b""


def _too_large(limit: int) -> LimitExceeded:
    return LimitExceeded("the request", f"max_body_bytes={limit}")


def _declares_more_than(scope: Scope, limit: int) -> bool:
    declared = header(scope["headers"], b"content-length")
    return declared.isdigit() and (len(declared) > 18 or int(declared) > limit)


def _values_in(data: bytes) -> int:
    """At most this many: what stands inside strings is counted too."""
    values = len(data.translate(None, _ALL_BUT_STRUCTURE))
    if len(data) > _MANY_DIGITS:
        values += len(data.translate(None, _ALL_BUT_DIGITS)) // _DIGITS_A_VALUE
    return values
