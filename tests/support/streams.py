"""The streams that are measured: real prose and code, one token an event, in each engine's own envelope."""

import codecs
import functools
import html.parser
import inspect
import json
import pydoc
import textwrap
from dataclasses import dataclass, field
from pydoc_data.topics import topics
from typing import NamedTuple

from tests.support import ollama
from tests.support.harness import CALL, DONE, FINAL, NDJSON, SSE, encoding, plain_tokens, tokens, tools

WORLD = '潮汐表显示明天早上六点涨潮。🌊 The pier closes at 5 < 6 o\'clock; ask for `tides --port "Brest"` ⛵🦩\n'


def _mixed(prose):
    return WORLD.join(prose[at : at + 1500] for at in range(0, len(prose), 1500))


REASONING = _mixed(topics["specialnames"][:9000])
CODE = inspect.getsource(html.parser)
ANSWER = f"{_mixed(topics['formatstrings'][:5000])}\n```python\n{CODE[:9000]}\n```\nDone."


class Turn(NamedTuple):
    reasoning: str
    answer: str = ""
    arguments: str = ""  # of a call, in place of the answer

    def times(self, count):
        return Turn(self.reasoning * count, self.answer * count)


def _comparing(prose):
    return "".join(f"{line} if x < 3\n" for line in textwrap.wrap(prose, 70))


PROSE = Turn(REASONING, ANSWER)
COMPARISONS = Turn(_comparing(topics["specialnames"][:9000]), _comparing(topics["formatstrings"][:9000]))
HTML = Turn(REASONING[:200], pydoc.html.document(html.parser)[:16_000])
ARGUMENTS = Turn(REASONING[:200], arguments=json.dumps({"path": "parser.py", "text": CODE[:16_000]}))
JSON = Turn(REASONING[:200], ARGUMENTS.arguments)
SHORT = Turn(topics["assert"][:230], topics["pass"][:200])


@dataclass
class Stream:
    packets: list
    turn: Turn
    ids: list
    cards: list | None = None  # of /v1/models
    request: dict = field(default_factory=dict)
    path: str = "/v1/chat/completions"
    kind: bytes = SSE


def written(turn):
    """The turn as (field or None for a header, ids) runs, without its stop token."""
    last = ("arguments", turn.arguments, CALL) if turn.arguments else ("content", turn.answer, FINAL)
    name, text, header = last
    return [
        (None, tokens("<|channel|>analysis<|message|>")),
        ("reasoning", plain_tokens(turn.reasoning)),
        (None, tokens("<|end|>" + header)),
        (name, plain_tokens(text)),
    ]


@functools.cache
def steps(turn=PROSE):
    """(field or None for a header, text, id) for each token of the turn."""
    decoder, found = codecs.getincrementaldecoder("utf-8")(), []
    for name, ids in written(turn):
        for id in ids:
            data = encoding().decode([id], errors="surrogateescape").encode(errors="surrogateescape")
            found.append((name, decoder.decode(data), id))
    return found


def _vllm(delta, finish=None, ids=None, index=0, logprobs=None, **top):
    choice = {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish, "token_ids": ids}
    head = {"id": "chatcmpl-87ddb638e45c2957", "object": "chat.completion.chunk", "created": 1798178287}
    return {**head, "model": "gpt-oss", "choices": [choice], "kv_transfer_params": None, **top}


def _dynamo(delta, finish=None, ids=None):
    choices = [{"index": 0, "delta": delta, "finish_reason": finish, "logprobs": None}]
    head = {"id": "chatcmpl-f477fcc6-567c-490a-a9fa-fe57cc33d9e2", "choices": choices, "created": 1798178092}
    return {**head, "model": "gpt-oss", "object": "chat.completion.chunk"} | (
        {"nvext": {"completion_token_ids": ids}} if ids else {}
    )


def _llamacpp(delta, finish=None, ids=None):
    head = {"choices": [{"finish_reason": finish, "index": 0, "delta": delta}], "created": 1798178096}
    rest = {"id": "chatcmpl-oxrUvKrsht1qou05CTdjSGwr8IlwdAi8", "model": "gpt-oss", "system_fingerprint": "b1-3c585b3"}
    return {**head, **rest, "object": "chat.completion.chunk"}


ENGINES = {
    "vLLM": (_vllm, "reasoning", "vllm"),
    "Dynamo": (_dynamo, "reasoning_content", "nvidia"),
    "llama.cpp": (_llamacpp, "reasoning_content", "llamacpp"),
}


def _packet(payload):
    return b"data: %b\n\n" % json.dumps(payload, ensure_ascii=False, separators=(",", ":")).encode()


def _stream(packets, turn, owner=None):
    request = {"tools": tools("tides")} if turn.arguments else {}
    cards = [{"id": "gpt-oss", "owned_by": owner}]
    return Stream(packets, turn, [id for _, _, id in steps(turn)], cards, request)


def _call(arguments, *, is_first):
    head = {"id": "chatcmpl-tool-96e130d90efba3d9", "type": "function"} if is_first else {}
    function = ({"name": "tides"} if is_first else {}) | {"arguments": arguments}
    return {"tool_calls": [{**head, "index": 0, "function": function}]}


def _deltas(engine, form, turn):
    """(delta, text, id) for each token. With ids, Dynamo sends a call whole at its end."""
    has_begun = False
    for name, text, id in steps(turn):
        if not text:
            delta = {}
        elif form == "raw":
            delta = {"content": text}
        elif name == "arguments":
            delta = {} if _holds_calls(engine, form) else _call(text, is_first=not has_begun)
            has_begun = True
        else:
            delta = {ENGINES[engine][1] if name == "reasoning" else name: text} if name else {}
        yield delta, text, id


def _holds_calls(engine, form):
    return (engine, form) == ("Dynamo", "tapped")


def _extra(kind, count, text):
    if kind == "logprobs":
        entry = {"token": text, "logprob": -count / 4099, "bytes": list(text.encode()), "top_logprobs": []}
        return {"logprobs": {"content": [entry]}}
    if kind == "usage":
        return {"usage": {"prompt_tokens": 71, "total_tokens": 71 + count, "completion_tokens": count}}
    return {}


def chat(engine, form, turn=PROSE, extra=None, prompt=range(1000, 1071)):
    """`form`: "parsed", "raw" (Harmony in content) or "tapped" (parsed, with token ids).

    `extra`, for vLLM: "logprobs" or "usage", on every chunk. `prompt`: the ids that it sends back.
    """
    wrap, _, owner = ENGINES[engine]
    is_tapped = form == "tapped"
    payloads = [wrap({"role": "assistant", "content": ""})]
    if is_tapped and engine == "vLLM":
        payloads[0]["prompt_token_ids"] = list(prompt)
    for count, (delta, text, id) in enumerate(_deltas(engine, form, turn), 1):
        if delta or is_tapped:
            payloads.append(wrap(delta, ids=[id] if is_tapped else None, **_extra(extra, count, text)))
    last = _call(turn.arguments, is_first=True) if turn.arguments and _holds_calls(engine, form) else {}
    reason = "tool_calls" if turn.arguments and form != "raw" else "stop"
    payloads.append(wrap(last, reason, ids=[200012 if turn.arguments else 200002] if is_tapped else None))
    stream = _stream([*map(_packet, payloads), DONE], turn, owner if is_tapped else None)
    if extra == "logprobs":
        stream.request |= {"logprobs": True}
    return stream


def two_choices():
    deltas = [{"role": "assistant", "content": ""}, *(delta for delta, _, _ in _deltas("vLLM", "parsed", PROSE))]
    payloads = [_vllm(delta, index=index) for delta in deltas if delta for index in (0, 1)]
    stream = _stream([*map(_packet, [*payloads, *(_vllm({}, "stop", index=index) for index in (0, 1))]), DONE], PROSE)
    stream.request = {"n": 2}
    return stream


def completions(turn=PROSE):
    """SGLang's /v1/completions, which is where its turns come from by default."""

    def payload(text, finish=None):
        choice = {"index": 0, "text": text, "logprobs": None, "finish_reason": finish, "matched_stop": None}
        head = {"id": "0f5c1d9f6b7a4c0c9d3e8a1b2c4d6e7f", "object": "text_completion", "created": 1798178287}
        return {**head, "model": "gpt-oss", "choices": [choice], "usage": None}

    payloads = [*(payload(text) for _, text, _ in steps(turn) if text), payload("<|return|>", "stop")]
    return _stream([*map(_packet, payloads), DONE], turn, "sglang")


def _as_written(turn):
    return f"<|channel|>analysis<|message|>⟦{turn.reasoning}⟧<|end|>{FINAL}⟦{turn.answer}⟧<|return|>"


def from_ollama(turn=PROSE, path="/v1/chat/completions"):
    """Its /api/generate, which is where its turns come from by default."""
    return Stream(ollama.generated(_as_written(turn)), turn, [], ollama.CARDS, path=path, kind=NDJSON)


def from_llamacpp(turn=PROSE, path="/v1/chat/completions"):
    """Its /v1/completions, likewise."""
    cards = [{"id": "gpt-oss", "owned_by": "llamacpp"}]
    return Stream(ollama.completed(_as_written(turn)), turn, [], cards, path=path)


def responses():
    output = []
    response = {"id": "resp_b89672776f7349a6", "object": "response", "model": "gpt-oss", "output": []}
    events = [("created", {"response": response})]
    for index, (field_name, kind, part, whole) in enumerate(
        (("reasoning", "reasoning", "reasoning_text", REASONING), ("content", "message", "output_text", ANSWER))
    ):
        item = {"id": f"rs_ad8be226b6d454f{index}", "type": kind, "content": []}
        place = {"content_index": 0, "item_id": item["id"], "output_index": index}
        output.append({**item, "content": [{"type": part, "text": whole}]})
        events += [("output_item.added", {"item": item, "output_index": index}), ("content_part.added", place)]
        events += [
            (f"{part}.delta", {"delta": text, **place}) for name, text, _ in steps() if name == field_name and text
        ]
        events += [("output_item.done", {"item": output[-1], "output_index": index})]
    events.append(("completed", {"response": {**response, "status": "completed", "output": output}}))
    stream = _stream([], PROSE)
    stream.path = "/v1/responses"
    for number, (kind, fields) in enumerate(events):
        payload = {**fields, "sequence_number": number, "type": f"response.{kind}"}
        stream.packets.append(b"event: response.%b\n%b" % (kind.encode(), _packet(payload)))
    return stream
