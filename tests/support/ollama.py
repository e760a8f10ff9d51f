"""Streams as Ollama sends them when it is asked for logprobs."""

from tests.support.harness import DONE, ENVELOPE, call_delta, chunk, encoding, event, tokens, usage

CARDS = [{"id": "ada/tides:7b", "owned_by": "ada"}, {"id": "gpt-oss:latest", "owned_by": "library"}]
STOPS_SHORT = [event({**ENVELOPE, "model": "", "choices": [{"index": 0, "delta": {"content": ""}}]})]


def wrote(text, field=None):
    """One chunk for each token, or for all those of one character. With no field, Ollama's deltas lack the text."""
    packets, pending = [], []
    for token in tokens(text):
        pending.append(encoding().decode([token], errors="surrogateescape").encode(errors="surrogateescape"))
        whole = b"".join(pending)
        if whole.decode(errors="ignore").encode() == whole:
            scores = [{"token": part.decode(errors="replace"), "logprob": -0.25} for part in pending]
            delta = {"role": "assistant", "content": "", **({field: whole.decode()} if field else {})}
            packets.append(chunk(delta, logprobs={"content": scores}))
            pending = []
    return packets


def thought(text="Think."):
    return [*wrote("<|channel|>analysis<|message|>"), *wrote(text, "reasoning"), *wrote("<|end|>")]


def ends(finish="stop", call=None):
    delta = {"role": "assistant", "content": "", **(call_delta(call[1], call[0]) if call else {})}
    counts = event({**ENVELOPE, "choices": [], "usage": usage(9, 20)})
    return [chunk(delta, "tool_calls" if call else finish), counts, DONE]
