"""Usage counts the prompt as the engine does, never as 0, and has the reasoning wherever the engine alone would."""

import pytest

from tests.support import responses
from tests.support.harness import (
    DONE,
    ENVELOPE,
    FINAL,
    THINK,
    Body,
    Server,
    chunk,
    event,
    run,
    stream,
    tokens,
    usage,
)
from tests.support.tapped import FAIL, PROMPT, completion, in_step, said, tapped

WANTS_USAGE = {"stream_options": {"include_usage": True}}
STOPPING = {"stop": ["END"], **WANTS_USAGE}
WORDS = ["Hi", "END", *[" more"] * 100]
THOUGHT = "We should greet them in turn."
TURN = f"<|channel|>analysis<|message|>{THOUGHT}<|end|>{FINAL}Hi.<|return|>"


def with_running_usage(request):
    """As Dynamo and SGLang answer."""
    assert request["stream"]
    is_asked = request["stream_options"].get("continuous_usage_stats")
    details = {"completion_tokens_details": {"reasoning_tokens": 1}, "prompt_tokens_details": {"cached_tokens": 4}}
    deltas = [{"role": "assistant"}, {"reasoning_content": "So."}, *({"content": word} for word in WORDS)]
    tops = ({"usage": usage(9, at) | details} if is_asked else None for at in range(len(deltas)))
    last = event({**ENVELOPE, "choices": [], "usage": usage(9, len(deltas)) | details})
    return [*(chunk(delta, None, top) for delta, top in zip(deltas, tops, strict=True)), chunk({}, "stop"), last, DONE]


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize(("owner", "options"), [("nvidia", {}), ("sglang", {}), ("vllm", {"tap": False})])
def test_after_a_cancel_it_is_what_the_engine_had_counted(owner, options, streamed):
    result = run(with_running_usage, request=STOPPING | {"stream": streamed}, owner=owner, **options)
    counts = result.turn["usage"]
    assert result.brief[1] == "Hi"
    assert counts["prompt_tokens"] == 9
    assert 3 < counts["completion_tokens"] < 100
    assert counts["completion_tokens_details"] == {"reasoning_tokens": 1}
    assert counts["prompt_tokens_details"] == {"cached_tokens": 4}
    assert result.body.count(b'"usage"') == 1


def test_the_client_gets_no_running_usage_that_it_did_not_ask_for():
    result = run(with_running_usage, request=STOPPING | {"stop": ["never"]}, owner="nvidia")
    assert [event["usage"]["completion_tokens"] for event in result.events if "usage" in event] == [len(WORDS) + 2]


def test_from_vllm_the_ids_tell_it():
    steps = [
        "<|channel|>analysis<|message|>",
        *said("reasoning", "So", "."),
        f"<|end|>{FINAL}",
        *said("content", *WORDS),
    ]
    counts = run(in_step(*steps), request=STOPPING, owner="vllm").turn["usage"]
    assert counts["prompt_tokens"] == len(PROMPT)
    assert counts["completion_tokens_details"] == {"reasoning_tokens": 2}


@pytest.mark.parametrize("streamed", [True, False])
def test_where_nothing_tells_the_prompt_it_is_left_out(streamed):
    script = stream(*WORDS, used=usage(9, 102))
    assert b"usage" not in run(script, request=STOPPING | {"stream": streamed}).body
    assert b"input_tokens" not in responses.ask(script, request={"store": False, "stop": "END"}, streamed=streamed).body


@pytest.mark.parametrize("streamed", [True, False])
def test_through_completions_the_reasoning_is_counted_here(streamed):
    counted = {**usage(7, 20), "reasoning_tokens": 0, "prompt_tokens_details": {"cached_tokens": 4}}
    whole = {"choices": [{"index": 0, "text": TURN, "token_ids": tokens(TURN), "finish_reason": "stop"}]}

    def sglang(request):
        ending = [event({"choices": [], "usage": counted}), DONE]
        return [*completion(TURN)(request)[:-2], *ending] if streamed else Body(whole | {"usage": counted})

    counts = Server(sglang, owner="sglang").ask(WANTS_USAGE | {"stream": streamed}).turn["usage"]
    assert counts["reasoning_tokens"] == counts["completion_tokens_details"]["reasoning_tokens"] == len(tokens(THOUGHT))
    assert counts["prompt_tokens_details"] == {"cached_tokens": 4}


def test_reasoning_is_counted_over_a_resume():
    first = tapped(f"{THINK}<|start|>assistant<|channel|>analysis<|message|>", FAIL)
    result = run(first, completion(TURN.partition("<|message|>")[2]), request=WANTS_USAGE, owner="vllm")
    assert result.turn["usage"]["completion_tokens_details"] == {
        "reasoning_tokens": len(tokens("Think.") + tokens(THOUGHT))
    }
