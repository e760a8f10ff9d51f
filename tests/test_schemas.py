import json
import socket

import pytest
from pydantic import BaseModel, Field

from harmony_sse.base import schemas
from tests.support.schemas import HOSTILE


class Node(BaseModel):
    name: str = Field(pattern=r"^[A-Z][a-z]{1,30}$")
    pattern: str = ""
    dependencies: dict[str, int] = {}
    children: list["Node"] = []
    twin: "Node | None" = None


def meets(value, schema):
    return schemas.meets(value if isinstance(value, str) else json.dumps(value), schemas.as_bytes(schema))


@pytest.mark.parametrize(("name", "expected"), [("Brest", True), ("brest", False)])
def test_a_recursive_model_is_checked(name, expected):
    tree = {"name": name}
    for _ in range(6):
        tree = {"name": "Port", "children": [tree], "twin": {"name": "Bay"}}
    assert meets(tree, Node.model_json_schema()) is expected


def test_an_older_drafts_schema_is_checked():
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$id": "port",
        "definitions": {"a/b": {"type": "string"}},
        "properties": {"port": {"$ref": "#/definitions/a~1b"}},
    }
    assert meets({"port": 42}, schema) is False


def test_a_long_file_in_the_arguments_is_checked():
    schema = {"properties": {"path": {"type": "string"}, "text": {"type": "string"}}, "required": ["path", "text"]}
    assert meets({"text": "a line\n" * 25_000}, schema) is False


def test_a_pattern_that_would_backtrack_is_checked():
    assert meets(json.dumps("a" * 10_000 + "b"), {"pattern": "^(a+)+$"}) is False


def test_a_format_is_only_a_remark():
    assert meets('"soon"', {"type": "string", "format": "date"}) is True


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_schema_is_not_enforced(name):
    schema, arguments = HOSTILE[name]
    assert meets(arguments, schema) is None


@pytest.mark.parametrize("text", ['"\\ud83c"', "1e999", "9" * 5000, "[" * 40 + "]" * 40, f'"{"a" * 300_000}"'])
def test_a_value_that_the_library_cannot_take_is_not_judged(text):
    assert meets(text, {"type": ["string", "number"], "maxLength": 0, "maximum": 0}) is None


@pytest.mark.parametrize("key", ["$ref", "$schema", "$dynamicRef"])
def test_nothing_is_fetched(key):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        reference = {key: f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"}
        meets({"a": 1}, reference)
        meets({"a": 1}, {"properties": {"a": reference}})
        with pytest.raises(BlockingIOError):
            server.accept()
