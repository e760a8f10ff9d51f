"""Seeded properties: no cut changes the result, the reference parser agrees, and the fast path is the general one."""

import json
import random

import pytest

from benchmarks import streams
from harmony_sse.harmony.markers import MARKERS
from harmony_sse.lane import Lanes
from tests.support import corpus
from tests.support.harness import (
    CALL,
    DONE,
    ENVELOPE,
    FINAL,
    PREAMBLE,
    RESPONSES,
    THINK,
    plain_tokens,
    run,
    stream,
    tokens,
    tools,
)
from tests.support.responses import assemble_response, message_item, reasoning_item, response_stream

ATOMS = [*MARKERS * 2, "assistant", "analysis", "commentary", "final", " to=functions.tides", "json", "user", "to="]
ATOMS += [
    '{"a":1}',
    '{"a":"',
    '"}',
    "]",
    "`",
    "```\n",
    "\n```",
    '"',
    "\\",
    " ",
    "\n",
    "<",
    "<|",
    "word",
    "潮",
    "x" * 130,
]
ATOMS += [FINAL, "<|channel|>analysis<|message|>", "<think>", "</think>", "analysisGo", "assistantfinal"]
ATOMS += ["…", "4", "**", " to=python", PREAMBLE, CALL]
AWKWARD = [
    "a",
    " b",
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
]
AWKWARD += [
    '"content":"x"',
    '"},"finish_reason":null}]}\n\ndata: ',
    '"token_ids":[1]',
    '"sequence_number":3',
    "<|end|>",
]


def cut(rng, whole, most=6):
    pieces, at = [], 0
    while at < len(whole):
        pieces.append(whole[at : (at := at + rng.randint(1, most))])
    return pieces


@pytest.mark.parametrize("seed", range(20))
def test_any_cut_of_any_text_gives_the_same_turn(seed):
    rng = random.Random(seed)
    for _ in range(150):
        text, finish = "".join(rng.choices(ATOMS, k=rng.randint(1, 25))), rng.choice(["stop", "length", None])
        # What stands before a first boundary may have gone out by then, which is the one allowed difference.
        for raw in (True,) if "<|end|><|start|>assistant" in text else (True, False):
            assert corpus.read(cut(rng, text), finish, raw=raw) == corpus.read([text], finish, raw=raw), text


@pytest.mark.parametrize("seed", range(10))
def test_any_cut_of_parsed_reasoning_gives_the_same_turn(seed):
    rng = random.Random(seed)
    for _ in range(30):
        text = "So " + "".join(rng.choices(ATOMS, k=rng.randint(1, 15)))
        whole, pieces = (
            run(stream(*({"reasoning": p} for p in parts)), retries=0) for parts in ([text], cut(rng, text))
        )
        assert pieces.brief == whole.brief, text


@pytest.mark.parametrize("seed", range(40))
def test_any_cut_of_the_bytes_gives_the_same_turn(seed):
    rng, sample = random.Random(seed), corpus.damaged(seed)
    packets = stream(*cut(rng, sample.text, 12), finish=sample.finish)
    wire = rng.choice([b"", b"\xef\xbb\xbf"]) + b"".join(packets).replace(b"\n", rng.choice([b"\n", b"\r\n", b"\r"]))
    clean, split = (run(script, request={"tools": tools(*corpus.NAMES)}) for script in (packets, cut(rng, wire, 90)))
    assert split.brief == clean.brief


@pytest.mark.parametrize("seed", range(10))
def test_well_formed_turns_agree_with_openai_harmony(seed):
    rng = random.Random(seed)
    for sample in (corpus.well_formed(rng) for _ in range(30)):
        theirs = corpus.read_with_openai_harmony(sample.ids, strict=True)
        assert corpus.read(cut(rng, sample.text))[:3] == corpus.read(cut(rng, sample.ids), ids=True)[:3] == theirs


def both_paths(monkeypatch, script, **options):
    """The response with the fast path and without it, and how many events the fast path took."""
    entered, enter = [], Lanes.enter

    def counting(*arguments):
        splice = enter(*arguments)
        return splice and (lambda raw: (out := splice(raw), entered.append(out is not None))[0])

    monkeypatch.setattr("os.urandom", bytes)  # the same made-up ids both times
    monkeypatch.setattr("time.time", lambda: 1)
    monkeypatch.setattr(Lanes, "enter", counting)
    fast = run(script, keepalive=0, **options)
    monkeypatch.setattr(Lanes, "enter", lambda *_: None)
    return fast, run(script, keepalive=0, **options), sum(entered)


@pytest.mark.parametrize("form", ["parsed", "both", "raw", "tapped", "excluded", "bridged"])
@pytest.mark.parametrize("seed", range(12))
def test_the_fast_path_equals_the_general_path(monkeypatch, seed, form):
    rng, envelope = random.Random(seed), dict(ENVELOPE)
    spelling = {"ensure_ascii": True, "separators": rng.choice([(",", ":"), (", ", ": ")])}

    def packet(delta, finish=None, ids=None):
        if rng.random() < 0.03:
            envelope[rng.choice(["created", "text", "extra"])] = rng.choice([2, "a", {"content": " b"}])
        choice = {
            "index": 0,
            "delta": delta,
            "finish_reason": finish,
            **({"token_ids": ids} if form == "tapped" else {}),
        }
        return b"data: %b\n\n" % json.dumps({**envelope, "choices": [choice]}, **spelling).encode()

    def texts(*keys):
        for text in rng.choices(AWKWARD, [30, 30, *[1] * (len(AWKWARD) - 2)], k=150):
            yield packet(dict.fromkeys(keys, text), ids=plain_tokens(text.encode(errors="replace").decode()))

    def header(text):
        return packet({"content": text} if form == "raw" else {}, ids=tokens(text))

    keys = {"raw": ["content"], "both": ["reasoning", "reasoning_content"]}.get(form, ["reasoning"])
    script = [packet({"role": "assistant"}), header(THINK[:-7]), *texts(*keys), header("<|end|>" + FINAL)]
    script += [*texts("content"), packet({}, "stop", [200002]), DONE]
    options = {
        "tapped": {"owner": "vllm"},
        "excluded": {"request": {"include_reasoning": False}},
        "bridged": {"path": RESPONSES, "responses": "bridge", "request": {"input": "Go."}},
    }
    fast, general, spliced = both_paths(monkeypatch, script, **options.get(form, {}))
    assert (fast.packets, fast.repairs) == (general.packets, general.repairs)
    assert spliced > 0


@pytest.mark.parametrize("leak", ["", THINK[:-7]])
@pytest.mark.parametrize("seed", range(10))
def test_the_fast_path_equals_the_general_path_for_responses(monkeypatch, seed, leak):
    rng = random.Random(seed)
    thought, said = (rng.choices(AWKWARD, [30, 30, *[1] * (len(AWKWARD) - 2)], k=120) for _ in range(2))
    script = response_stream(reasoning_item(*thought), message_item(leak, *said, FINAL, "a"), number_first=seed % 2)
    fast, general, spliced = both_paths(monkeypatch, script, path=RESPONSES)
    assert fast.packets == general.packets
    assert assemble_response(fast)
    assert spliced > 0


@pytest.mark.parametrize("engine", streams.ENGINES)
def test_real_text_keeps_its_bytes_and_takes_the_fast_path(monkeypatch, engine):
    packets = streams.chat(engine, "parsed").packets
    fast, _, spliced = both_paths(monkeypatch, packets)
    assert fast.body == b"".join(packets)
    assert spliced > 0.95 * len(packets)
