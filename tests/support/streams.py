"""The streams that are measured: real prose and code, one token an event, in each engine's own envelope."""

import codecs
import functools
import html.parser
import inspect
import json
from dataclasses import dataclass, field
from pydoc_data.topics import topics

from tests.support.harness import DONE, FINAL, encoding, plain_tokens, tokens

WORLD = '潮汐表显示明天早上六点涨潮。🌊 The pier closes at 5 < 6 o\'clock; ask for `tides --port "Brest"` ⛵🦩\n'


def _mixed(prose):
    return WORLD.join(prose[at : at + 1500] for at in range(0, len(prose), 1500))


REASONING = _mixed(topics["specialnames"][:9000])
ANSWER = f"{_mixed(topics['formatstrings'][:5000])}\n```python\n{inspect.getsource(html.parser)[:9000]}\n```\nDone."


@dataclass
class Stream:
    packets: list
    reasoning: str
    answer: str
    ids: list
    owner: str | None = None  # in /v1/models
    request: dict = field(default_factory=dict)
    path: str = "/v1/chat/completions"


@functools.cache
def steps(repeat=1):
    """(field or None for a header, text, id) for each token of the turn."""
    opening = tokens("<|channel|>analysis<|message|>")
    runs = [(None, opening), ("reasoning", plain_tokens(REASONING * repeat)), (None, tokens("<|end|>" + FINAL))]
    decoder, found = codecs.getincrementaldecoder("utf-8")(), []
    for name, ids in (*runs, ("content", plain_tokens(ANSWER * repeat))):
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


def chat(engine, form, repeat=1):
    """`form`: "parsed", "raw" (Harmony in content) or "tapped" (parsed, with token ids)."""
    wrap, key, owner = ENGINES[engine]
    payloads = [wrap({"role": "assistant", "content": ""})]
    for name, text, id in steps(repeat):
        name = "content" if form == "raw" else key if name == "reasoning" else name
        delta = {name: text} if name and text else {}
        if delta or form == "tapped":
            payloads.append(wrap(delta, ids=[id] if form == "tapped" else None))
    payloads.append(wrap({}, "stop", ids=[200002] if form == "tapped" else None))
    ids = [id for _, _, id in steps(repeat)]
    packets = [*map(_packet, payloads), DONE]
    return Stream(packets, REASONING * repeat, ANSWER * repeat, ids, owner if form == "tapped" else None)


def unspliceable(why):
    """`why`: "logprobs", "usage" (on every chunk) or "n=2"."""
    stream, choices = chat("vLLM", "parsed"), range(2 if why == "n=2" else 1)
    payloads = [_vllm({"role": "assistant", "content": ""}, index=index) for index in choices]
    for count, (name, text, _) in enumerate(steps()):
        extra = {}
        if why == "logprobs":
            entry = {"token": text, "logprob": -count / 4099, "bytes": list(text.encode()), "top_logprobs": []}
            extra["logprobs"] = {"content": [entry]}
        elif why == "usage":
            extra["usage"] = {"prompt_tokens": 71, "total_tokens": 71 + count, "completion_tokens": count}
        payloads += [_vllm({name: text}, index=index, **extra) for index in choices if name and text]
    payloads += [_vllm({}, "stop", index=index) for index in choices]
    stream.packets, stream.request = [*map(_packet, payloads), DONE], {"n": len(choices)}
    return stream


def responses():
    stream, output = chat("vLLM", "parsed"), []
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
    stream.path, stream.packets = "/v1/responses", []
    for number, (kind, fields) in enumerate(events):
        payload = {**fields, "sequence_number": number, "type": f"response.{kind}"}
        stream.packets.append(b"event: response.%b\n%b" % (kind.encode(), _packet(payload)))
    return stream
