"""Ollama's raw route, /api/generate: the request for it, and its lines respelled as chunks of /v1/completions."""

from __future__ import annotations

from collections.abc import Sequence

from ...base.codec import Json, as_count, as_object, as_text
from ...engines import OLLAMA_FINGERPRINT
from ...request.conversation import RawGeneration
from ...stream.facts import Durations, Fact, ResponseEnd
from .token_text import TokenTextSource

NO_STOPS: Json = {"stop": []}  # a client's stop strings replace the Modelfile's, also where they are withheld
_KEPT = ("model", "stream", "keep_alive", "shift", "logprobs", "top_logprobs")
# Without `think`, it would take tags out of the text that it has guessed from the model's template.
_AS_IT_IS = {"raw": True, "truncate": False, "think": False}
_OPTIONS_OF_V1 = ("temperature", "top_p", "seed", "frequency_penalty", "presence_penalty", "stop")
_DEFAULTS_OF_V1 = {"temperature": 1, "top_p": 1}
_DURATIONS = ("total_duration", "load_duration", "prompt_eval_duration", "eval_duration")


def generate_request(request: Json, raw: RawGeneration) -> Json:
    """`request` is for /api/chat."""
    fields = {key: request[key] for key in _KEPT if key in request} | _AS_IT_IS
    options = as_object(request.get("options")) | ({"num_predict": raw.budget} if raw.budget else {})
    return fields | {"prompt": raw.prompt, "options": options} | ({"format": raw.schema} if raw.schema else {})


def as_ollama_reads(request: Json) -> Json:
    """What its /v1 makes of a chat request, but for the messages and the tools."""
    options = _DEFAULTS_OF_V1 | {key: request[key] for key in _OPTIONS_OF_V1 if request.get(key) is not None}
    if isinstance(request.get("stop"), str):
        options["stop"] = [request["stop"]]
    if request.get("max_tokens") is not None:
        options["num_predict"] = request["max_tokens"]
    fields = {key: request[key] for key in ("model", "logprobs", "top_logprobs") if key in request}
    return fields | {"stream": bool(request.get("stream")), "options": options}


def usage_in(line: Json) -> Json:
    """As chat spells it. Ollama leaves out a count that is 0."""
    prompt = as_count(line.get("prompt_eval_count")) or 0
    generated = as_count(line.get("eval_count")) or 0
    return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}


def durations_in(line: Json) -> Durations:
    return Durations(b"", {key: line[key] for key in _DURATIONS if as_count(line.get(key))})


class GenerateSource(TokenTextSource):
    may_cut_a_failed_turn = True  # at about the 32nd equal token in a row

    def feed(self, raw: bytes, payload: Json) -> Sequence[Fact]:
        found = super().feed(raw, as_completion(payload))
        return [*found, durations_in(payload), ResponseEnd()] if payload.get("done") else found

    def feed_whole(self, body: bytes, payload: Json) -> Sequence[Fact] | None:
        found = super().feed_whole(body, as_completion(payload)) if "response" in payload else None
        return found and [durations_in(payload), *found]


def as_completion(line: Json) -> Json:
    choice = {"index": 0, "text": as_text(line.get("response")), "finish_reason": None}
    chunk = {"model": line.get("model"), "system_fingerprint": OLLAMA_FINGERPRINT, "choices": [choice]}
    if line.get("logprobs"):
        choice["logprobs"] = {"content": line["logprobs"]}
    if line.get("done"):
        choice["finish_reason"] = as_text(line.get("done_reason")) or "stop"
        chunk["usage"] = usage_in(line)
    return chunk
