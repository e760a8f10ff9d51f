"""Scripted streams that carry token ids, and the /v1/completions streams that resume them."""

from tests.support.harness import (
    DONE,
    FINAL,
    HEADER_ERROR,
    THINK,
    Body,
    chunk,
    encoding,
    error_event,
    event,
    tokens,
    usage,
)

START = "<|start|>assistant"
PROMPT = tokens(f"<|start|>user<|message|>Go.<|end|>{START}")
TURN = f"{THINK}{FINAL}Hi.<|return|>"
FAIL = (error_event(HEADER_ERROR), DONE)


def in_step(*steps, finish="stop"):
    """A stream of (delta, what its ids spell). A string alone is a step with no delta."""
    steps = [({}, step) if isinstance(step, str) else step for step in steps]
    packets = [chunk(delta, token_ids=tokens(wrote)) for delta, wrote in steps]
    return [chunk({"role": "assistant"}, None, {"prompt_token_ids": PROMPT}), *packets, chunk({}, finish), DONE]


def with_prompt(script):
    """A stream of vLLM's that has its prompt, and no ids of the output."""
    return [chunk({"role": "assistant"}, None, {"prompt_token_ids": PROMPT}), *script[1:]]


def said(field, *texts):
    """Steps in which the engine's text is just that of the ids."""
    return [({field: text}, text) for text in texts]


def tapped(wrote, ending=None):
    """vLLM's stream for a turn of which its own parser made nothing."""
    ids = tokens(wrote) if isinstance(wrote, str) else wrote
    packets = [
        chunk({"role": "assistant"}, None, {"prompt_token_ids": PROMPT}),
        *(chunk({}, token_ids=[id]) for id in ids),
    ]
    return [*packets, *(ending or (chunk({}, "stop"), DONE))]


def completion(wrote, with_ids=True, finish="stop"):
    def piece(text, finish=None, **more):
        return event(
            {
                "id": "cmpl-2",
                "object": "text_completion",
                "choices": [{"index": 0, "text": text, "finish_reason": finish, **more}],
            }
        )

    def play(request):
        pieces = [piece(encoding().decode([id]), **({"token_ids": [id]} if with_ids else {})) for id in tokens(wrote)]
        return [
            *pieces,
            piece("", finish),
            event({"choices": [], "usage": usage(len(request["prompt"]), len(pieces))}),
            DONE,
        ]

    return play


def resumed_from(result):
    return encoding().decode(result.upstream.requests[-1]["prompt"]).partition(f"Go.<|end|>{START}")[2]


def limited(limit, reserved, wording="This model's maximum context length is {} tokens on this server.", wrote=TURN):
    """SGLang, where the room is less than /v1/models says."""

    def play(request):
        total = len(request["prompt"]) + reserved + request["max_tokens"]
        if total <= limit:
            return completion(wrote)(request)
        said = f"{wording.format(limit)} You requested a total of {total} tokens: some in, and some out."
        return Body({"object": "error", "message": said, "code": 400}, 400)

    return play
