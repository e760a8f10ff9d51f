"""A request's body: read within its limit, parsed only if that is cheap, and played again to the app."""

from __future__ import annotations

from starlette.types import Message, Receive, Scope

from ..base.codec import Json, load_object
from ..base.errors import LimitExceeded
from .messages import header

# Parsing holds the GIL, so these bound the pause. No context of gpt-oss could hold such a request.
_MAX_PARSED_BYTES = 16 << 20
_MAX_VALUES = 200_000
_DIGITS_A_VALUE = 16  # a long integer costs as much as many small values
_MANY_DIGITS = 2 << 20
_ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b",[{"))
_ALL_BUT_DIGITS = bytes(set(range(256)) - set(b"0123456789"))


class TooCostly(Exception):
    """To parse the body would hold up every other stream. The message says why."""


class Body:
    __slots__ = ("_is_replayed", "_more", "_receive", "data", "is_whole")

    def __init__(self, receive: Receive) -> None:
        self.data = b""
        self.is_whole = False  # it has been read, within its limit
        self._receive = receive
        self._more = True
        self._is_replayed = False

    async def read(self, scope: Scope, limit: int) -> bool:
        """False where the client left first."""
        is_too_large = _declares_more_than(scope, limit)
        parts = []
        size = 0
        while self._more and not is_too_large:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                return False
            parts.append(message.get("body", b""))
            size += len(parts[-1])
            self._more = message.get("more_body", False)
            is_too_large = size > limit
        self.data = b"".join(parts)
        if is_too_large:
            raise LimitExceeded("the request", f"max_body_bytes={limit}")
        self.is_whole = True
        return True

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
        is_unread = self._more and not self.data
        if self._is_replayed or is_unread:
            return await self._receive()
        self._is_replayed = True
        return {"type": "http.request", "body": self.data, "more_body": self._more}


def _declares_more_than(scope: Scope, limit: int) -> bool:
    declared = header(scope["headers"], b"content-length")
    return declared.isdigit() and (len(declared) > 18 or int(declared) > limit)


def _values_in(data: bytes) -> int:
    """At most this many: what stands inside strings is counted too."""
    values = len(data.translate(None, _ALL_BUT_STRUCTURE))
    if len(data) > _MANY_DIGITS:
        values += len(data.translate(None, _ALL_BUT_DIGITS)) // _DIGITS_A_VALUE
    return values
