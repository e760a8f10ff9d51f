"""Checks on a request that is being translated. Each error names the field."""

from __future__ import annotations

import re
from typing import Any, TypeVar

import msgspec

from ..base.codec import Json
from ..base.errors import BadRequest

T = TypeVar("T")

_PLACE = re.compile(r"(.*?)(?: - at `\$(.*)`)?", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(.*)`")


def checked(value: Any, kind: type[T], where: str = "") -> T:
    try:
        return msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        found = _PLACE.fullmatch(str(error))
    problem, place = found.groups("") if found else ("is not valid", "")
    if missing := _MISSING.fullmatch(problem):
        place += f".{missing[1]}"
        problem = "is required"
    raise BadRequest(f"{where}{place}".lstrip("."), problem[:1].lower() + problem[1:200])


def object_at(value: object, where: str) -> Json:
    if not isinstance(value, dict):
        raise BadRequest(where, "must be an object")
    return value


def string_at(holder: Json, key: str, where: str) -> str:
    value = holder.get(key)
    if not isinstance(value, str):
        raise BadRequest(f"{where}.{key}", "must be a string")
    return value
