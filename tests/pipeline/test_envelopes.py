"""A request gains from the envelopes of earlier ones, and gets just what it would have got without them."""

import re
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harmony_sse.pipeline.slots import Finder
from tests.support import streams
from tests.support.harness import Server, tools

TURNS = [
    streams.Turn("We think a little.", "It is <b>so</b>."),
    streams.Turn("content of gpt-oss", "gpt-oss 100%"),
    streams.Turn("Ask for it.", arguments='{"port": "Brest"}'),
]
STAMPS = [
    (b"chatcmpl-0123456789ab", b"1798178999"),
    (b"chatcmpl-xyz7", b"1798179000"),
    (b"b", b"0"),
    (b"%d 1234", b"1"),
]
CHANGES = [
    (b"", b""),
    (b'"gpt-oss","', b'"gpt-oss-120b","'),
    (b'"object":', b'"tenant":"other","object":'),
    (b'"reasoning":', b'"reasoning_content":'),
    (b'"index":0,"delta"', b'"index": 0, "delta"'),
]
REQUESTS = [
    ({}, ()),
    ({}, [(b"x-harmony-reasoning-field", b"both")]),
    ({"return_token_ids": True}, ()),
    ({"include_reasoning": False}, ()),
]


def stamped(packets, id, created):
    with_id = (re.sub(rb'"id":"chatcmpl-(?!tool)[^"]+"', b'"id":"%b"' % id, packet) for packet in packets)
    return [re.sub(rb'"created":\d+', b'"created":%b' % created, packet) for packet in with_id]


@pytest.mark.parametrize(
    ("played", "owner"),
    [
        (lambda turn: streams.chat("vLLM", "parsed", turn), None),
        (lambda turn: streams.chat("vLLM", "raw", turn), None),
        (lambda turn: streams.chat("vLLM", "tapped", turn), "vllm"),
        (lambda turn: streams.chat("vLLM", "tapped", turn, "usage"), "vllm"),
        (lambda turn: streams.chat("Dynamo", "tapped", turn), "nvidia"),
        (lambda turn: streams.chat("llama.cpp", "parsed", turn), "llamacpp"),
        (streams.completions, "sglang"),
    ],
)
def test_a_known_envelope_is_not_searched_again(played, owner):
    first = played(TURNS[0]).packets
    packets = played(streams.Turn("Other words now.", "And other ones.")).packets
    second = [re.sub(rb'("id":"[^"]+)"', rb'\g<1>2"', packet).replace(b"1798178", b"1798179") for packet in packets]
    server = Server(first, second, owner=owner)
    server.ask()
    with mock.patch.object(Finder, "slots_in", autospec=True, side_effect=Finder.slots_in) as search:
        result = server.ask()
    assert (result.brief[:2], search.call_count) == (("Other words now.", "And other ones."), 0)


CASES = st.tuples(*map(st.sampled_from, (TURNS, [None, "usage", "logprobs"], STAMPS, CHANGES, REQUESTS)))


@pytest.mark.parametrize("form", ["parsed", "raw", "tapped"])
@given(CASES, CASES)
def test_nothing_of_one_response_gets_into_the_next(form, earlier, later):
    def last_body(*cases):
        scripts = [
            [packet.replace(*change) for packet in stamped(streams.chat("vLLM", form, turn, extra).packets, *stamp)]
            for turn, extra, stamp, change, _ in cases
        ]
        server = Server(*scripts, owner="vllm" if form == "tapped" else None)
        results = [server.ask({"tools": tools("tides"), **fields}, headers=headers) for *_, (fields, headers) in cases]
        return results[-1].body

    with mock.patch("os.urandom", bytes), mock.patch("time.time", lambda: 1):  # the same made-up ids both times
        assert last_body(earlier, later) == last_body(later)
