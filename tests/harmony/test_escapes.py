"""Slips in a string of a call's arguments."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.harness import CALL, call_delta, run, stream, tools

REQUEST = {"tools": tools("tides")}
TEXT = st.text("a '\"\\\n\t\x01n🌊{}", max_size=8)


def arguments_from(written, **options):
    ((_, arguments),) = run(stream(CALL, *written, "<|call|>"), request=REQUEST, **options).brief[2]
    return arguments


@given(st.dictionaries(TEXT, st.lists(TEXT, max_size=3), max_size=3), st.randoms(use_true_random=False))
def test_mended_arguments_mean_what_the_model_wrote(value, random):
    def carelessly(text):
        slips = {"'": "\\'", "\n": "\n", "\t": "\t", "\x01": "\x01"}
        letters = (slips[c] if c in slips and random.random() < 0.5 else json.dumps(c)[1:-1] for c in text)
        return f'"{"".join(letters)}"'

    members = (f"{carelessly(key)}:\n[{', '.join(map(carelessly, texts))}]" for key, texts in value.items())
    assert json.loads(arguments_from(f"{{{','.join(members)}}}")) == value


def test_only_the_slips_change():
    assert arguments_from('{ "a" :\n"x\ny\\u00e9",\t"b": 1.50}]') == '{ "a" :\n"x\\ny\\u00e9",\t"b": 1.50}'


@pytest.mark.parametrize(
    "written", ['{"a":"x\ny",}', '{"a":"x\\\ny"}', '{"a":"\\d\\\'"}', "{'a':'x\ny'}", '{"a":"\n","b":NaN}']
)
def test_arguments_that_would_still_be_invalid_stay_as_written(written):
    assert arguments_from(written) == written


def test_arguments_that_are_being_streamed_stay_as_written():
    assert arguments_from('{"a":"x\ny"}', tool_calls="stream") == '{"a":"x\ny"}'


def test_a_call_that_the_engine_parsed_is_mended():
    result = run(stream(call_delta('{"a":"it\\\'s"}', "tides"), finish="tool_calls"), request=REQUEST)
    assert result.brief[2] == [("tides", '{"a":"it\'s"}')]
    assert result.repairs == {"string_escapes"}
