"""The short cuts for large JSON give what the long way gives."""

import json

import msgspec
import pytest

from harmony_sse.base.codec import Unparsed, dumps, dumps_from, load_object_except

PAD = b'"pad":"%b"' % (b"a" * 10_000)


def test_a_list_at_the_top_stays_unparsed():
    assert load_object_except(b'{%b,"ids":[1,2],"b":[3]}' % PAD, "ids")["ids"] == Unparsed(b"1,2")


@pytest.mark.parametrize("rest", [b'"a":{"ids":[1]},"ids":[2]', b'"ids":[[1],[2]]', b'"ids":["]"]', b'"ids":null'])
def test_any_other_is_parsed(rest):
    data = b"{%b,%b}" % (PAD, rest)
    assert load_object_except(data, "ids") == json.loads(data)


@pytest.mark.parametrize("data", [b'{"a": [1], "b": 2}', b'{"a": [1], "b": 2}\n', b'\xef\xbb\xbf{"a":[1],"b":2}'])
@pytest.mark.parametrize("change", [{"c": True}, {"b": 3, "c": True}, {}])
def test_added_members(data, change):
    original = json.loads(data)
    assert json.loads(dumps_from(original | change, original, data)) == original | change


def test_the_rest_keeps_its_bytes():
    original = {"a": 1.0}
    assert dumps_from(original | {"b": 2}, original, b'{"a": 1.00}') == b'{"a": 1.00,"b":2}'


def test_json_that_is_kept_as_written_can_stand_beside_half_a_character():
    assert json.loads(dumps(["\ud83d", msgspec.Raw(b'{"a":1}')])) == ["\ud83d", {"a": 1}]
