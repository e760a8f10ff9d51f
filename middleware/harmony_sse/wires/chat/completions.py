"""Chat served from /v1/completions: the request for it, and its chunks respelled as chat chunks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...base.codec import Json, as_object, as_objects, as_requested_count, as_text
from ...engines import Engine
from ..openai_fields import BUDGET_FIELDS

# Rendered into the prompt, or of no meaning there. Every other field is passed on.
_CHAT_ONLY = frozenset((
    "messages", "tools", "tool_choice", "parallel_tool_calls", "reasoning", "reasoning_effort", "include_reasoning",
    "chat_template_kwargs", "response_format", "logprobs", "top_logprobs", "store", "metadata", "modalities",
    "service_tier", "prompt_cache_key", "safety_identifier", "verbosity", "add_generation_prompt",
    "continue_final_message", "echo", "kv_transfer_params", "separate_reasoning", "stream_reasoning",
    "reasoning_format", *BUDGET_FIELDS,
))  # fmt: skip
_GRAMMARS = ("structured_outputs", "structural_tag", "grammar", "json_schema", "regex", "ebnf")
_PROMPT_CHANGES = ("chat_template", "documents", "functions", "truncate_prompt_tokens", "prompt_logprobs", "audio")


def can_honour(request: Json) -> bool:
    """Whether the request has no grammar, and nothing that only the engine can put into the prompt."""
    fields = {**as_object(request.get("nvext")), **request}
    has_grammar = any(value and (key in _GRAMMARS or key.startswith("guided_")) for key, value in fields.items())
    template_options = set(as_object(request.get("chat_template_kwargs"))) - {"reasoning_effort"}
    return not (has_grammar or template_options or any(map(request.get, _PROMPT_CHANGES)))


def completion_request(request: Json, engine: Engine, prompt: Sequence[int], budget: int, spent: int) -> Json:
    fields = {key: value for key, value in request.items() if key not in _CHAT_ONLY and value is not None}
    completion = {**fields, **engine.raw_fields, "prompt": list(prompt), "max_tokens": budget}
    own_stop_tokens = fields.get("stop_token_ids")
    if "stop_token_ids" in engine.raw_fields and isinstance(own_stop_tokens, list):
        completion["stop_token_ids"] = [*own_stop_tokens, *engine.raw_fields["stop_token_ids"]]
    if request.get("logprobs"):
        completion["logprobs"] = as_requested_count(request.get("top_logprobs")) or 0
    if least := as_requested_count(request.get("min_tokens")):
        completion["min_tokens"] = min(max(least - spent, 0), budget)
    return completion


def respell_as_chat(chunk: Json, *, whole: bool) -> None:
    """Respell a completion, or a chunk of one, in place."""
    chunk["object"] = "chat.completion" if whole else "chat.completion.chunk"
    if as_text(chunk.get("id")).startswith("cmpl-"):
        chunk["id"] = "chat" + chunk["id"]
    for choice in as_objects(chunk.get("choices")):
        choice["message" if whole else "delta"] = {"content": choice.pop("text", None)}
        choice.pop("prompt_logprobs", None)
        if prompt := choice.pop("prompt_token_ids", None):
            chunk["prompt_token_ids"] = prompt
        if isinstance(as_object(choice.get("logprobs")).get("tokens"), list):
            choice["logprobs"] = {"content": _chat_logprobs(choice["logprobs"])}


def _chat_logprobs(logprobs: Json) -> list[Json]:
    def entry(token: object, logprob: Any) -> Json:
        return {"token": token, "logprob": logprob, "bytes": list(as_text(token).encode(errors="replace"))}

    tokens = logprobs["tokens"]
    unknown = [None] * len(tokens)
    scores = logprobs.get("token_logprobs") or unknown
    tops = logprobs.get("top_logprobs") or unknown
    return [
        entry(token, score) | {"top_logprobs": [entry(*pair) for pair in as_object(top).items()]}
        for token, score, top in zip(tokens, scores, tops, strict=False)
    ]
