"""The general path is the definition, and the fast path gives just the same bytes."""

import json
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harmony_sse.pipeline.fast_path import FastPath
from tests.support import streams
from tests.support.harness import (
    DONE,
    ENVELOPE,
    FINAL,
    RESPONSES,
    THINK,
    call_delta,
    plain_tokens,
    run,
    stream,
    tokens,
    tools,
    usage,
)
from tests.support.responses import assemble_response, message_item, reasoning_item, response_stream

AWKWARD = [
    "<",
    "<|",
    "|>",
    "<b>",
    '"',
    "\\",
    "\n",
    "\u2028",
    "é",
    "🌊",
    "\x00",
    "\ud83c",
    "`",
    "",
    "x" * 600,
    "<|end|>",
]
AWKWARD += ['"content":"x"', '"},"finish_reason":null}]}\n\ndata: ', '"token_ids":[1]', '"sequence_number":3']
PLAIN = ["a", " b", " c", " d"]  # enough in a row for the fast path to begin
EXTRAS = {
    "none": ({}, {}),
    "envelope": ({"created": 2, "text": "a"}, {}),
    "nested text": ({"extra": {"content": " b"}}, {}),
    "usage": ({"usage": usage(1, 2)}, {}),
    "logprobs": ({}, {"logprobs": {"content": [{"token": " b", "logprob": -1}]}}),
}
OPTIONS = {
    "tapped": {"owner": "vllm"},
    "excluded": {"request": {"include_reasoning": False, "tools": tools("tides")}},
    "bridged": {"path": RESPONSES, "responses": "bridge", "request": {"input": "Go.", "tools": None}},
}

texts = st.lists(st.sampled_from([*PLAIN * 8, *AWKWARD]), max_size=30)
runs = st.lists(st.tuples(st.sampled_from(list(EXTRAS)), texts), max_size=3)


def both_paths(script, **options):
    """The response with the fast path and without it, and how many events the fast path took."""
    taken = []
    enter = FastPath.enter

    def counting(*arguments):
        splice = enter(*arguments)
        return splice and (lambda raw: (out := splice(raw), taken.append(out is not None))[0])

    options = {"request": {"tools": tools("tides")}, "keepalive": 0, **options}
    with mock.patch("os.urandom", bytes), mock.patch("time.time", lambda: 1):  # the same made-up ids both times
        with mock.patch.object(FastPath, "enter", counting):
            fast = run(script, **options)
        with mock.patch.object(FastPath, "enter", lambda *_: None):
            return fast, run(script, **options), sum(taken)


@pytest.mark.parametrize("form", ["parsed", "both", "raw", "tapped", "excluded", "bridged"])
@settings(max_examples=settings.default.max_examples // 3)
@given(runs, runs, st.booleans(), st.sampled_from([(",", ":"), (", ", ": ")]))
def test_chat(form, thought, answer, calls, separators):
    def packet(delta, finish=None, ids=None, extra="none"):
        top, own = EXTRAS[extra]
        choice = {"index": 0, "delta": delta, "finish_reason": finish, **own}
        choice |= {"token_ids": ids} if form == "tapped" else {}
        return b"data: %b\n\n" % json.dumps({**ENVELOPE, **top, "choices": [choice]}, separators=separators).encode()

    def body(runs, *keys):
        for extra, texts in [("none", PLAIN), *runs]:
            for text in texts:
                ids = plain_tokens(text.encode(errors="replace").decode())
                yield packet(dict.fromkeys(keys, text), ids=ids, extra=extra)

    def header(text):
        return packet({"content": text} if form == "raw" else {}, ids=tokens(text))

    keys = {"raw": ["content"], "both": ["reasoning", "reasoning_content"]}.get(form, ["reasoning"])
    script = [packet({"role": "assistant"}), header(THINK[:-13]), *body(thought, *keys), header("<|end|>" + FINAL)]
    script += body(answer, "content")
    script += [packet(call_delta("{", "tides")), packet(call_delta("}"))] if calls else []
    script += [packet({}, "stop", [200002], "usage"), DONE]
    fast, general, taken = both_paths(script, **OPTIONS.get(form, {}))
    assert (fast.packets, fast.reports) == (general.packets, general.reports)
    assert taken > 0


@settings(max_examples=settings.default.max_examples // 2)
@given(texts, texts, st.sampled_from(["", THINK[:-7]]), st.booleans())
def test_responses(thought, answer, leak, number_first):
    items = reasoning_item(*PLAIN, *thought), message_item(leak, *PLAIN, *answer, FINAL, "a")
    fast, general, taken = both_paths(response_stream(*items, number_first=number_first), path=RESPONSES)
    assert fast.packets == general.packets
    assert assemble_response(fast)
    assert taken > 0


def test_reasoning_in_two_fields_takes_the_fast_path():
    script = stream(*({"reasoning": text, "reasoning_content": text} for text in PLAIN * 10), "Hi")
    assert both_paths(script)[2] > 30


@pytest.mark.parametrize("engine", streams.ENGINES)
def test_real_text_keeps_its_bytes_and_takes_the_fast_path(engine):
    packets = streams.chat(engine, "parsed").packets
    fast, _, taken = both_paths(packets)
    assert fast.body == b"".join(packets)
    assert taken > 0.95 * len(packets)


def test_events_that_share_a_packet_take_the_fast_path_too():
    packet = b"".join(stream(*PLAIN * 10))
    fast, _, taken = both_paths([packet])
    assert (fast.body, taken > 30) == (packet, True)
