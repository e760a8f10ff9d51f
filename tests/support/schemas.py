"""Schemas that would fetch something, or take long to compile or to check. Each comes with arguments for it."""

import json
import random


def _nested(depth, wrap, inner):
    for _ in range(depth):
        inner = wrap(inner)
    return inner


def _chain(length, link):
    definitions = {f"a{at}": link({"$ref": f"#/$defs/a{at + 1}"}) for at in range(length)}
    return {"$defs": definitions | {f"a{length}": {"type": "integer"}}, "$ref": "#/$defs/a0"}


def _of(inner, value, **more):
    return {"type": "object", "properties": {"a": inner}, **more}, json.dumps({"a": value})


def _with_definitions(schema, value):
    return _of({"$ref": "#/$defs/a0"}, value, **{"$defs": schema["$defs"]})


_LETTERS = "".join(random.Random(0).choices("ab", k=50_000))
_TWICE = {"allOf": [{"items": {"$ref": "#/properties/a"}}] * 2}

# None of these values meets its schema, or could if the schema meant anything.
HOSTILE = {
    "a reference to a file": _of({"$ref": "file:///nowhere/schema.json"}, 1),
    "a reference to itself": _of({"$ref": "#/properties/a"}, 1),
    "a reference to nothing": _of({"$ref": "#/$defs/missing"}, 1),
    "another base": _of({"$id": "urn:other", "$ref": "#/x"}, 1),
    "references that double": _with_definitions(_chain(40, lambda next: {"anyOf": [next, next]}), "x"),
    "a long chain": _with_definitions(_chain(1900, lambda next: next), "x"),
    "recursion that doubles": _of(_TWICE | {"type": "array"}, _nested(28, lambda inner: [inner], 1)),
    "unevaluated members": _of(_nested(30, lambda s: {"allOf": [s], "unevaluatedProperties": False}, {}), {"b": 1}),
    "a pattern with many states": _of({"pattern": "[ab]*a[ab]{500}c"}, _LETTERS),
    "a pattern that explodes": _of({"pattern": "((a{100}){100}){100}"}, "b"),
    "a pattern that ignores case": _of({"pattern": "(?i)" + r"\p{Any}" * 280}, "b"),
    "exact division": _of({"items": {"multipleOf": 1e-300}, "maxItems": 1}, [1e300] * 30_000),
    "a look-ahead": _of({"pattern": "^(?=(a+)+b)"}, "a" * 50),
    "many patterns": _of({"allOf": [{"pattern": f"[a-z]{{200}}x{at}"} for at in range(1500)]}, "b"),
    "many rules for many items": _of({"items": {"allOf": [{"minimum": 0}] * 1500}, "maxItems": 1}, [1] * 20_000),
    "a huge schema": _of({"enum": [f"name {at}" for at in range(20_000)]}, "b"),
    "no schema at all": _of({"type": "STRING"}, 1),
}
