"""JSON: msgspec for speed, and the standard library for what msgspec rejects."""

from __future__ import annotations

import json
import math
from typing import Any, NamedTuple

import msgspec

from .errors import LimitExceeded

Json = dict[str, Any]

_SMALL = 8 << 10  # bytes

_decode = msgspec.json.Decoder().decode
# msgspec takes ten times as long as Python over some numbers, such as 1e300, and holds the interpreter meanwhile.
_decode_large = msgspec.json.Decoder(float_hook=lambda number: _float(number)).decode
_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_encode = msgspec.json.Encoder().encode


def loads(data: bytes) -> Any:
    """Parse JSON. Raises ValueError where it is none."""
    try:
        try:
            return _decode(data) if len(data) <= _SMALL else _decode_large(data)
        except (msgspec.DecodeError, ValueError):
            # Lone surrogates, NaN and -Infinity all occur in real responses.
            return json.loads(data, parse_constant=_verbatim, parse_float=_float)
    except RecursionError:
        raise _too_deep() from None


def dumps(value: Any) -> bytes:
    try:
        try:
            return _encode(value)
        except UnicodeEncodeError:
            return json.dumps(value, separators=(",", ":"), default=lambda raw: json.loads(bytes(raw))).encode()
    except RecursionError:
        raise _too_deep() from None


def dumps_from(fields: Json, original: Json, data: bytes) -> bytes:
    """`data` holds `original`, which is not empty. Where members were only added, it is not written again."""
    if fields is original:
        return data
    added = {key: value for key, value in fields.items() if key not in original}
    is_kept = all(key in fields and fields[key] is value for key, value in original.items())
    if added and is_kept and data.startswith(b'{"') and data.endswith(b"}"):
        return b"%b,%b" % (data[:-1], dumps(added)[1:])
    return dumps(fields)


def load_object(data: bytes) -> Json | None:
    """The JSON object in `data`, or None where it holds anything else."""
    try:
        value = loads(data)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


class Unparsed(NamedTuple):
    numbers: bytes  # what stands between the brackets of a list; it has not been checked


def load_object_except(data: bytes, key: str) -> Json | None:
    """The same, but in a large object that member, a list of numbers, stays `Unparsed`."""
    if len(data) <= _SMALL or not key:
        return load_object(data)
    before, opening, rest = data.partition(b'"%b":[' % key.encode())
    numbers, closing, after = rest.partition(b"]")
    others = load_object(before + opening + closing + after) if closing else None
    if others is None or others.get(key) != []:
        return load_object(data)
    return others | {key: Unparsed(numbers)}


class Member(NamedTuple):
    text: str  # as it was written
    value: Any


def raw_members(text: str) -> dict[str, Member]:
    """The members of a JSON object; none where the text is anything else."""
    try:
        members = _decode_members(text)
        return {key: Member(bytes(raw).decode(), loads(bytes(raw))) for key, raw in members.items()}
    except (msgspec.DecodeError, ValueError, RecursionError):
        return {}


def as_object(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def as_objects(value: object) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def omit(fields: Json, *keys: str) -> Json:
    return {key: value for key, value in fields.items() if key not in keys}


def as_text(value: object) -> str:
    return value if isinstance(value, str) else ""


def as_count(value: object) -> int | None:
    return value if type(value) is int and value >= 0 else None


def as_requested_count(value: object) -> int | None:
    """Engines take 20.0 and "20" for 20."""
    if value is None:
        return None
    if isinstance(value, str):
        try:
            value = float(value)
        except ValueError:
            return None
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return as_count(value)


def _verbatim(number: str) -> msgspec.Raw:
    return msgspec.Raw(number.encode())  # as a float, msgspec would write it back as null


def _float(number: str) -> float | msgspec.Raw:
    value = float(number)
    return value if math.isfinite(value) else _verbatim(number)


def _too_deep() -> LimitExceeded:
    return LimitExceeded("the depth of JSON nesting", "Python's recursion limit")
