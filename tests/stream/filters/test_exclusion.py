"""Excluded reasoning is in none of the copies that upstreams make of the output."""

import json

import pytest

from tests.support import captures
from tests.support.harness import DONE, FINAL, THINK, chunk, run, tokens
from tests.support.tapped import tapped

EXCLUDED = {"include_reasoning": False}


@pytest.mark.parametrize("name", ["sglext.answer.stream", "sglext.answer.whole", "ids.answer.whole"])
def test_sglangs_ids(name):
    capture = captures.load("/chat/completions")[f"sglang-1.0.1/parsed-{name}"]
    result = run(captures.script_of(capture), request=json.dumps(capture["request"] | EXCLUDED).encode())
    [asks] = tokens(" asks")
    assert str(asks) in capture["response"]
    assert b"%d" % asks not in result.body
    assert result.brief[:2] == ("", "Oslo is the capital of Norway. It lies on a fjord.")


def test_copies_of_each_token():
    def step(text, id):
        logprobs = {"tokens": [text], "token_ids": [id], "token_logprobs": [-1]}
        return chunk({"content": text, "token_id": id}, text=text, logprobs=logprobs)

    steps = [step("analysis", 1), step("Secret", 4242), step("assistantfinal", 2), step("Hi", 3)]
    result = run([*steps, chunk({}, "stop"), DONE], request=EXCLUDED)
    assert result.brief[:2] == ("", "Hi")
    assert b"Secret" not in result.body
    assert b"4242" not in result.body


def test_an_event_that_cannot_be_read():
    broken = chunk({"reasoning": "Secret"})[:-9] + b"\n\n"
    assert b"Secret" not in run([broken, chunk({"content": "Hi"}, "stop"), DONE], request=EXCLUDED).body


def test_ids_that_the_client_asked_for_hold_only_the_answer():
    script = tapped(THINK + FINAL + "Hi there<|return|>")
    result = run(script, request={**EXCLUDED, "return_token_ids": True}, owner="vllm")
    ids = [id for event in result.events for id in event["choices"][0].get("token_ids") or ()]
    assert result.brief[:2] == ("", "Hi there")
    assert ids == tokens("Hi there")


def test_logprobs_of_an_answer_of_several_tokens_are_kept():
    entries = [{"token": token, "logprob": -1} for token in (THINK, FINAL, "H", "i", "!")]
    script = [chunk({"role": "assistant", "content": THINK + FINAL + "Hi!"}, logprobs={"content": entries})]
    result = run([*script, chunk({}, "stop"), DONE], request=EXCLUDED)
    assert result.events[0]["choices"][0]["logprobs"] == {"content": entries[2:]}
