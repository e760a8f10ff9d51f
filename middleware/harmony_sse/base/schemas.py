"""Checks JSON against a client's schema, which is not trusted.

The library holds the interpreter while it works, and cannot be interrupted. So the work is bounded before it begins:
a schema that could take long to compile is not used, and a check that could take long is not made.
"""

from __future__ import annotations

import copy
import json
import math
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NoReturn
from urllib.parse import unquote

import jsonschema_rs

from .codec import Json, as_object, as_objects, as_text, dumps, omit

MAX_SCHEMA_BYTES = 128 << 10
_MAX_OBJECTS = 2000  # in a schema; the library compiles by recursion, on the thread's own stack
_MAX_PATTERNS = 64
_MAX_PATTERN_CHARS = 4096  # of them all
_MAX_TEXT_CHARS = 256 << 10
_MAX_DEPTH = 32  # of a value
_MAX_WORK = 2_000_000  # a schema's weight, times the characters of the text
_MAX_STEPS = 10_000  # to find that weight
_WEIGHT_OF_DIVISION = 500  # it is exact, also of 1e300 by 1e-300
_KEPT = 16  # compiled schemas

# This engine matches in linear time, and so has no look-around.
_PATTERNS = jsonschema_rs.RegexOptions(size_limit=64 << 10, dfa_size_limit=32 << 10)
_FLAGS = re.compile(r"\(\?[a-zA-OQ-Z-]")  # to ignore case in a class of all Unicode takes 10 ms
_REPEAT = re.compile(r"(\d+),?\}")
_ONLY_AT_THE_TOP = ("$id", "$schema")  # further in, they change what a reference means
_UNBOUNDED = ("$dynamicRef", "$recursiveRef", "patternProperties", "unevaluatedItems", "unevaluatedProperties")
_FOR_THE_VALUE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")
_FOR_ITS_MEMBERS = ("items", "prefixItems", "additionalItems", "contains", "additionalProperties", "propertyNames")
_DATE = "[0-9]{4}-[0-9]{2}-[0-9]{2}"
_TIME = "[0-9:]{8}[.0-9]*(Z|[-+][0-9:]+)"
_PATTERN_OF_FORMAT = {"date": _DATE, "time": _TIME, "date-time": f"{_DATE}T{_TIME}", "uuid": "[-0-9a-fA-F]{36}"}
_COMPARED = (
    "const",
    "enum",
    "required",
    "dependentRequired",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
)


def meets(text: str, schema: bytes, *, as_a_grammar: bool = False) -> bool | None:
    """Whether the JSON in `text` meets the schema. None where that cannot be told, or not in bounded time."""
    compiled = _compiled(_as_a_grammar(schema) if as_a_grammar else schema) if len(text) <= _MAX_TEXT_CHARS else None
    if compiled is None:
        return None
    fields, validator = compiled
    try:
        value = json.loads(text, parse_float=_finite)
        work = _Scale(fields).weigh(fields, _depth_of(value)) * len(text)
        return validator.is_valid(value) if work <= _MAX_WORK else None
    except (ValueError, LookupError, RecursionError):
        return None


def readable(schema: bytes) -> Json | None:
    """The schema, if it is fit to be used. It then refers to nothing outside itself."""
    compiled = _compiled(schema)
    return compiled[0] if compiled else None


def as_bytes(schema: object) -> bytes:
    """The form in which one is kept. Empty for one that is missing, or too large to be used."""
    data = dumps(schema) if isinstance(schema, dict) else b""
    return data if len(data) <= MAX_SCHEMA_BYTES else b""


@lru_cache(maxsize=_KEPT)
def _compiled(schema: bytes) -> tuple[Json, jsonschema_rs.Validator] | None:
    try:
        fields = omit(json.loads(schema), *_ONLY_AT_THE_TOP)
        if not _is_cheap_to_compile(fields):
            return None
        _Scale(fields).weigh(fields, depth=1)  # it finds a reference that leads round in a circle
        validator = jsonschema_rs.Draft202012Validator(
            fields, validate_formats=False, retriever=_fetch_nothing, pattern_options=_PATTERNS
        )
    except (ValueError, LookupError, RecursionError, jsonschema_rs.ReferencingError):
        return None
    return fields, validator


@lru_cache(maxsize=_KEPT)
def _as_a_grammar(schema: bytes) -> bytes:
    """llama.cpp's allows no member that is not named, and knows some formats."""
    fields = copy.deepcopy(readable(schema))
    if fields is None:
        return schema
    may_close = b'"allOf"' not in schema  # its parts name one object's members together
    for each in _schemas_in(fields):
        if may_close and "properties" in each:
            each.setdefault("additionalProperties", False)
        if pattern := _PATTERN_OF_FORMAT.get(as_text(each.get("format"))):
            each.setdefault("pattern", f"^{pattern}$")
    return dumps(fields) if readable(dumps(fields)) else schema


def _schemas_in(schema: Json) -> Iterator[Json]:
    pending = [schema]
    while pending:
        yield (fields := pending.pop())
        for key in ("properties", "$defs", "definitions"):
            pending += as_objects(list(as_object(fields.get(key)).values()))
        for key in ("anyOf", "oneOf", "prefixItems"):
            pending += as_objects(fields.get(key))
        pending += as_objects([fields.get("items"), fields.get("additionalProperties")])


def _fetch_nothing(uri: str) -> NoReturn:
    raise LookupError("nothing is fetched for a schema")


def _is_cheap_to_compile(schema: Json) -> bool:
    objects = [value for level in _levels(schema) for value in level if type(value) is dict]
    if len(objects) > _MAX_OBJECTS or not all(map(_has_usable_keywords, objects)):
        return False
    patterns = [pattern for fields in objects if (pattern := as_text(fields.get("pattern")))]
    are_few = len(patterns) <= _MAX_PATTERNS and sum(map(len, patterns)) <= _MAX_PATTERN_CHARS
    return are_few and not any(map(_FLAGS.search, patterns))


def _has_usable_keywords(fields: Json) -> bool:
    names_a_place = any(isinstance(fields.get(key), str) for key in _ONLY_AT_THE_TOP)
    is_local = as_text(fields.get("$ref"))[:2] in ("", "#", "#/")
    is_openapi = fields.get("nullable") is True  # the library would refuse the null that the client allows
    is_another_dialect = names_a_place or is_openapi
    return is_local and not is_another_dialect and fields.keys().isdisjoint(_UNBOUNDED)


def _levels(value: object) -> Iterator[list[Any]]:
    """Its objects and lists, from the outside in."""
    level: list[Any] = [value]
    while level := [item for item in level if type(item) in (dict, list)]:
        yield level
        level = [inner for item in level for inner in (item.values() if type(item) is dict else item)]


def _depth_of(value: object) -> int:
    depth = sum(1 for _ in _levels(value))
    if depth > _MAX_DEPTH:
        raise ValueError("the value is nested too deeply")
    return depth


def _finite(number: str) -> float:
    value = float(number)
    if not math.isfinite(value):
        raise ValueError("the library would take it for null")
    return value


class _Scale:
    """A schema's weight is the most work that it can ask for one character of a value."""

    def __init__(self, root: Json) -> None:
        self._root = root
        self._known: dict[tuple[str, int], int] = {}  # of references, by depth
        self._steps = 0

    def weigh(self, schema: object, depth: int) -> int:
        """For a value that is nested so deeply."""
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise ValueError("the schema has too many paths")
        if depth < 0:
            return 0
        if isinstance(schema, list):
            return sum(self.weigh(each, depth) for each in schema)
        return 1 + sum(self._of_keyword(key, value, depth) for key, value in as_object(schema).items())

    def _of_keyword(self, key: str, value: Any, depth: int) -> int:
        if key in _FOR_THE_VALUE:
            return self.weigh(value, depth)
        if key in _FOR_ITS_MEMBERS:
            return self.weigh(value, depth - 1)
        if key == "properties":  # a member has one name, so only one of them applies to it
            weights = [self.weigh(each, depth - 1) for each in as_object(value).values()]
            return len(weights) + max(weights, default=0)
        if key in ("dependencies", "dependentSchemas"):
            return self.weigh(list(as_object(value).values()), depth)
        if key == "$ref":
            return self._of_reference(as_text(value), depth)
        if key == "pattern":
            return _weight_of_pattern(as_text(value))
        if key == "multipleOf":
            return _WEIGHT_OF_DIVISION
        self._steps += 1
        return len(dumps(value)) // 16 if key in _COMPARED else 0

    def _of_reference(self, pointer: str, depth: int) -> int:
        if (pointer, depth) not in self._known:
            target: Any = self._root
            for part in unquote(pointer).split("/")[1:]:
                key = part.replace("~1", "/").replace("~0", "~")
                target = target[int(key)] if isinstance(target, list) else as_object(target)[key]
            self._known[pointer, depth] = self.weigh(target, depth)
        return self._known[pointer, depth]


def _weight_of_pattern(pattern: str) -> int:
    """About its states. A count copies what it repeats."""
    counts = [max(int(count), 1) for count in _REPEAT.findall(pattern)]
    are_nested = "){" in pattern or "}{" in pattern
    return len(pattern) * math.prod(counts) if are_nested else len(pattern) + sum(counts)
