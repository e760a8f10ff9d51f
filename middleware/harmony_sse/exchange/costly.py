"""Which request bodies would hold up every other stream if they were parsed, and what can still be read of them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import accumulate

from ..base.codec import as_object, as_text, load_object
from ..base.errors import Failure, Refusal

# Parsing holds the GIL, so these bound the pause. No context of gpt-oss could hold such a request.
_MAX_BYTES = 16 << 20
_MAX_VALUES = 200_000
_DIGITS_A_VALUE = 16  # a long integer costs as much as many small values
_MANY_DIGITS = 2 << 20
_STEP = 64 << 10  # bytes that are looked through at once
_ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b",[{"))
_ALL_BUT_DIGITS = bytes(set(range(256)) - set(b"0123456789"))
_MAX_NAME = 1024  # bytes
_MODEL_KEY = b'"model"'
_MODEL = re.compile(rb'"model"\s{0,999}:\s{0,999}"(?:[^"\\]|\\.){0,%d}"' % _MAX_NAME)
_MAX_MODELS = 10_000  # keys of that name that are looked at


class TooCostly(Refusal):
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
    # The first count is far quicker, and is too high by what stands in strings.
    if len(data) > _MAX_VALUES and _values_in(data, len(data)) > _MAX_VALUES and _has_too_many_values(data):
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
