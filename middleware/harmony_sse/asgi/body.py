"""A request's body: read within its limit, parsed only if that is cheap, and played again to the app."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import accumulate

from starlette.types import Message, Receive, Scope

from ..background import in_thread
from ..base.codec import Json, as_object, as_text, load_object
from ..base.errors import Failure, LimitExceeded, OwnFailure
from ..base.http import READABLE, Inflater, header

_ALWAYS_ADMITTED = 256 << 10
# Parsing holds the GIL, so these bound the pause. No context of gpt-oss could hold such a request.
_MAX_BYTES = 16 << 20
_MAX_VALUES = 200_000
_LEAST_BYTES_A_VALUE = 1.5  # as `[],` counts twice
_DIGITS_A_VALUE = 16  # a long integer costs as much as many small values
_MANY_DIGITS = 2 << 20
_STEP = 64 << 10  # bytes that are looked through at once
_ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b",[{"))
_ALL_BUT_DIGITS = bytes(set(range(256)) - set(b"0123456789"))
_MAX_NAME = 1024  # bytes
_MODEL_KEY = b'"model"'
_MODEL = re.compile(rb'"model"\s{0,999}:\s{0,999}"(?:[^"\\]|\\.){0,%d}"' % _MAX_NAME)
_MAX_MODELS = 10_000  # keys of that name that are looked at


class BodyBudget:
    """What the bodies of all open requests may take together."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._used = 0

    def take(self, more: int, *, held: int) -> None:
        """`held` is what the same body has already. A small body, or the only one, is never refused."""
        is_small = held + more <= min(_ALWAYS_ADMITTED, self._limit // 16)
        if self._used + more > self._limit and not is_small and self._used > held:
            problem = f"harmony-sse: too many large requests are open (max_total_body_bytes={self._limit})"
            raise OwnFailure(Failure(problem, "overloaded", 503))
        self._used += more

    def give_back(self, size: int) -> None:
        self._used -= size


class Body:
    def __init__(self, receive: Receive, budget: BodyBudget) -> None:
        self.data = b""  # decompressed
        self.is_whole = False  # it has been read, within its limits
        self._raw = b""
        self._receive = receive
        self._budget = budget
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
        self._budget.give_back(self._held)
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
        self._budget.take(size, held=self._held)
        self._held += size


def _inflated(data: bytes, limit: int) -> bytes:
    """What is no gzip is left for the upstream to refuse."""
    try:
        return Inflater().feed(data, limit, "max_body_bytes")
    except LimitExceeded:
        raise _too_large(limit) from None
    except OwnFailure:
        return b""


def _too_large(limit: int) -> LimitExceeded:
    return LimitExceeded("the request", f"max_body_bytes={limit}")


def _declares_more_than(scope: Scope, limit: int) -> bool:
    declared = header(scope["headers"], b"content-length")
    return declared.isdigit() and (len(declared) > 18 or int(declared) > limit)


class TooCostly(OwnFailure):
    def __init__(self, why: str) -> None:
        super().__init__(Failure(f"harmony-sse: the request is too costly to read, as {why}", "limit_exceeded", 413))
        self.why = why


class _Scanner:
    """Reads JSON in short steps, so that other threads get their turn, and keeps what stands outside strings."""

    def __init__(self, data: bytes) -> None:
        self.at = 0
        self.is_in_string = False
        self._data = data
        self._backslash = b""  # that the last step ended in

    def steps(self, end: int) -> Iterator[bytes]:
        while self.at < end:
            step = self._backslash + self._data[self.at : min(self.at + _STEP, end)]
            self.at = min(self.at + _STEP, end)
            step = step.replace(b"\\\\", b"").replace(b'\\"', b"")
            self._backslash = b"\\" if step.endswith(b"\\") else b""
            parts = step.split(b'"')
            outside = parts[self.is_in_string :: 2]
            self.is_in_string ^= len(parts) % 2 == 0
            yield b"".join(outside)


def check_cost(data: bytes) -> None:
    if len(data) > _MAX_BYTES:
        raise TooCostly(f"it is over {_MAX_BYTES >> 20} MiB")
    if len(data) <= _MAX_VALUES * _LEAST_BYTES_A_VALUE:
        return
    # The first count is far quicker, and is too high by what stands in strings.
    if _values_in(data, len(data)) > _MAX_VALUES and _has_too_many_values(data):
        raise TooCostly(f"it holds more than {_MAX_VALUES:,} JSON values")


def model_in(data: bytes) -> str | None:
    """The `model` at the top of a request. `data` may be only its start, or be nested too deeply to parse."""
    scanner = _Scanner(data)
    depth = 0
    model = None
    at = -1
    for _ in range(_MAX_MODELS):
        at = data.find(_MODEL_KEY, at + 1)
        if at < 0:
            break
        for step in scanner.steps(at):
            depth += step.count(b"{") - step.count(b"}")
        member = _MODEL.match(data, at)
        if member and depth == 1 and not scanner.is_in_string:
            model = as_text(as_object(load_object(b"{%b}" % member[0])).get("model"))
    return model


def has_key(data: bytes, key: str) -> bool:
    """At any depth."""
    return b'"%b"' % key.encode() in data


def _values_in(data: bytes, body_size: int) -> int:
    values = len(data.translate(None, _ALL_BUT_STRUCTURE))
    if body_size > _MANY_DIGITS:
        values += len(data.translate(None, _ALL_BUT_DIGITS)) // _DIGITS_A_VALUE
    return values


def _has_too_many_values(data: bytes) -> bool:
    counts = (_values_in(step, len(data)) for step in _Scanner(data).steps(len(data)))
    return any(total > _MAX_VALUES for total in accumulate(counts))
