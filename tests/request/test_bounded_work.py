"""A request that would cost too much goes on as it came. `make soak` measures the pauses."""

import json
import random

import pytest

from harmony_sse.request.prompt_text import PromptText
from tests.support import corpus
from tests.support.harness import CALL, FINAL, plain_tokens, request_with, run, stream, tools
from tests.support.tapped import completion

HI = stream("Hi")
RUNS = {"equals signs": "=" * 100_000, "spaces": " " * 1_100_000, "letters": "é" * 50_000, "too long": "word " * 5000}


@pytest.mark.parametrize(
    "value",
    [b"[%b[]]" % (b"[]," * 300_000), b"[" * 5000 + b"]" * 5000, b'"%b"' % (b"a" * (17 << 20)), b"7" * (4 << 20)],
    ids=["values", "depth", "size", "digits"],
)
def test_a_body_that_is_costly_to_parse_is_passed_on_and_logged(caplog, value):
    body = b'{"model":"gpt-oss","stream":true,"extra":%b}' % value
    result = run(stream(FINAL, "Hi"), request=body, owner="vllm")
    assert (result.upstream.bodies, result.body) == ([body], result.upstream.sent)
    assert "went on unprotected" in caplog.text


@pytest.mark.parametrize("text", RUNS)
@pytest.mark.parametrize("place", ["user", "system", "tool description"])
def test_a_prompt_that_is_pathological_or_cannot_fit_is_left_to_the_engine(text, place):
    fields = {"messages": [{"role": place, "content": RUNS[text]}]}
    if place == "tool description":
        fields = {"tools": [{"type": "function", "function": {"name": "f", "description": RUNS[text]}}]}
    result = run(stream(), HI, request=fields, owner="sglang", source="completions")
    assert (result.upstream.paths, result.brief[1]) == (["chat/completions"] * 2, "Hi")
    assert result.upstream.requests[0] == request_with(fields)


def test_such_reasoning_is_retried_and_not_resumed():
    result = run(stream({"reasoning": "." * 60_000}), HI, owner="sglang", loop_chars=0)
    assert (result.upstream.paths, result.brief[1]) == (["chat/completions"] * 2, "Hi")


def test_a_run_of_ordinary_length_is_still_rendered():
    fields = {"messages": [{"role": "user", "content": "=" * 2000}]}
    assert run(completion(FINAL + "Hi"), request=fields, source="completions").upstream.paths == ["completions"]


@pytest.mark.parametrize("text", ["<|start|>" * 110_000, f"{CALL}{{}}<|call|>" * 129], ids=["markers", "calls"])
def test_history_that_is_costly_to_clean_is_left_as_it_is(text):
    body = json.dumps(request_with({"messages": [{"role": "assistant", "content": text}], "tools": tools("tides")}))
    result = run(HI, request=body.encode())
    assert (result.upstream.bodies, result.brief[1]) == ([body.encode()], "Hi")


@pytest.mark.parametrize("seed", range(5))
def test_text_that_is_encoded_in_steps_has_the_same_ids(seed):
    atoms = [*"aB7 \n\r\t'./=_-{\"，。潮é\u0301🌊", "'s", "it", "The", "  ", "123", "<|end|>"]
    text = "".join(random.Random(seed).choices(atoms, k=60_000))
    prompt = PromptText(corpus.library().vocabulary, 10**6)
    prompt.add_text(text)
    assert prompt.ids == plain_tokens(text)


def test_many_runs_that_are_each_cheap_count_together():
    def route(runs):
        request = {"messages": [{"role": "user", "content": " ".join(["=" * 3000] * runs)}]}
        return run(completion(FINAL + "Hi"), request=request, engine="vllm", source="completions").upstream.paths[0]

    assert (route(2), route(150)) == ("completions", "chat/completions")


def test_a_body_that_is_declared_too_large_reaches_an_observed_app_whole():
    result = run(HI, mode="observe", max_body_bytes=20)
    assert (result.upstream.requests, result.body) == ([request_with()], result.upstream.sent)
