"""No cut changes the result, the reference parser agrees, and a healthy turn arrives whole."""

import json
import random

from hypothesis import given, settings
from hypothesis import strategies as st

from harmony_sse.harmony.markers import MARKERS
from tests.support import corpus
from tests.support.harness import (
    CALL,
    DONE,
    ENVELOPE,
    FINAL,
    PREAMBLE,
    THINK,
    call_delta,
    chunk,
    event,
    message,
    run,
    stream,
    tools,
    usage,
)

WORDS = ["assistant", "analysis", "commentary", "final", " to=functions.tides", " to=python", "json", "user", "to="]
JSON = ['{"a":1}', '{"a":"', '"}', "]", '"', "\\"]
PROSE = ["`", "```\n", "\n```", " ", "\n", "<", "<|", "word", "潮", "x" * 130, "…", "4", "**"]
HEADERS = [
    FINAL,
    PREAMBLE,
    CALL,
    "<|channel|>analysis<|message|>",
    "<think>",
    "</think>",
    "analysisGo",
    "assistantfinal",
]

texts = st.lists(st.sampled_from([*MARKERS * 2, *WORDS, *JSON, *PROSE, *HEADERS]), min_size=1, max_size=25).map("".join)
sizes = st.lists(st.integers(1, 12), min_size=1, max_size=8)
plain_texts = st.text('ab <|>\n"\\é🌊`', min_size=1, max_size=30).map(lambda text: f"So {text}")
arguments = st.dictionaries(st.text(max_size=3), st.sampled_from([1, "}", "<|call|>", [None]]), max_size=3).map(
    json.dumps
)
calls = st.lists(st.tuples(st.sampled_from(["tides", "sun"]), arguments), max_size=3)
TOOLS = {"tools": tools("tides", "sun"), "stream_options": {"include_usage": True}}


def cut(whole, sizes):
    pieces = []
    while whole:
        size = sizes[len(pieces) % len(sizes)]
        pieces.append(whole[:size])
        whole = whole[size:]
    return pieces


@settings(max_examples=10 * settings.default.max_examples)
@given(texts, sizes, st.sampled_from(["stop", "length", None]))
def test_any_cut_of_any_text_gives_the_same_turn(text, sizes, finish):
    # What stands before a first boundary may have gone out by then, which is the one allowed difference.
    for raw in (True,) if "<|end|><|start|>assistant" in text else (True, False):
        assert corpus.read(cut(text, sizes), finish, raw=raw) == corpus.read([text], finish, raw=raw)


@given(texts, sizes)
def test_any_cut_of_parsed_reasoning_gives_the_same_turn(text, sizes):
    def read(pieces):
        return run(stream(*({"reasoning": piece} for piece in pieces)), retries=0).brief

    assert read(cut("So " + text, sizes)) == read(["So " + text])


@given(st.integers(0, 10**6), sizes, st.sampled_from([b"", b"\xef\xbb\xbf"]), st.sampled_from([b"\n", b"\r\n", b"\r"]))
def test_any_cut_of_the_bytes_gives_the_same_turn(seed, sizes, bom, newline):
    sample = corpus.damaged(seed)
    packets = stream(*cut(sample.text, [12]), finish=sample.finish)
    wire = bom + b"".join(packets).replace(b"\n", newline)
    request = {"tools": tools(*corpus.NAMES)}
    assert (
        run(cut(wire, [size**2 for size in (*sizes, 9)]), request=request).brief == run(packets, request=request).brief
    )


@given(st.integers(0, 10**6), sizes)
def test_well_formed_turns_agree_with_openai_harmony(seed, sizes):
    sample = corpus.well_formed(random.Random(seed))
    theirs = corpus.read_with_openai_harmony(sample.ids, strict=True)
    assert corpus.read(cut(sample.text, sizes))[:3] == corpus.read(cut(sample.ids, sizes), ids=True)[:3] == theirs


@given(plain_texts, plain_texts, calls, sizes, st.sampled_from(["whole", "stream"]), st.booleans())
def test_a_parsed_turn_keeps_its_text_calls_logprobs_and_usage(thought, answer, calls, sizes, tool_calls, is_scored):
    deltas = [{"reasoning": piece} for piece in cut(thought, sizes)] + [
        {"content": piece} for piece in cut(answer, sizes)
    ]
    for index, (name, written) in enumerate(calls):
        deltas += [call_delta("", name, index), *(call_delta(piece, index=index) for piece in cut(written, sizes))]
    scores = [{"token": f"t{number}", "logprob": -number} for number in range(len(deltas) if is_scored else 0)]
    packets = [chunk({"role": "assistant"})]
    packets += [chunk(delta, logprobs={"content": [scores[at]]} if scores else None) for at, delta in enumerate(deltas)]
    finish = "tool_calls" if calls else "stop"
    packets += [chunk({}, finish), event({**ENVELOPE, "choices": [], "usage": usage(3, 99)}), DONE]

    result = run(packets, request=TOOLS, tool_calls=tool_calls)
    assert result.brief == (thought, answer, calls, finish)
    assert result.turn["usage"] == usage(3, 99)
    choices = [choice for sent in result.events for choice in sent["choices"] if choice.get("logprobs")]
    assert [score for choice in choices for score in choice["logprobs"]["content"]] == scores
    assert calls or result.body == b"".join(packets)


@given(plain_texts, calls, sizes, st.sampled_from(["whole", "stream"]))
def test_a_raw_turn_is_the_same_streamed_or_not(thought, calls, sizes, tool_calls):
    messages = [f"{CALL.replace('tides', name)}{written}<|call|>" for name, written in calls] or [FINAL + "Hi"]
    text = THINK.replace("Think.", thought.replace("`", "") + ".") + "".join(messages)
    streamed = run(stream(*cut(text, sizes), used=usage(5, 7)), request=TOOLS, tool_calls=tool_calls)
    whole = run(message(content=text), request=TOOLS | {"stream": False}, tool_calls=tool_calls)
    assert streamed.turn == whole.turn
    assert whole.brief[2] == calls
