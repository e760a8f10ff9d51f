"""Chat served from /v1/completions: the request for it, and its chunks respelled as chat chunks."""

from __future__ import annotations

from typing import Any

from ...base.codec import Json, as_object, as_objects, as_requested_count, as_text
from ...engines import Engine
from ...request.conversation import RawGeneration
from ..openai_fields import BUDGET_FIELDS, TEMPLATE_FIELDS

# Rendered into the prompt, or of no meaning there. Every other field is passed on.
_CHAT_ONLY = frozenset((
    "messages", "tools", "tool_choice", "parallel_tool_calls", "reasoning", "reasoning_effort", "include_reasoning",
    "response_format", "logprobs", "top_logprobs", "store", "metadata", "modalities", "service_tier",
    "prompt_cache_key", "prompt_cache_retention", "safety_identifier", "verbosity", "prediction", "function_call",
    "web_search_options", "add_generation_prompt", "continue_final_message", "echo", "kv_transfer_params",
    "separate_reasoning", "stream_reasoning", "reasoning_format", "thinking", "thinking_token_budget",
    "mm_processor_kwargs", "media_io_kwargs", *TEMPLATE_FIELDS, *BUDGET_FIELDS,
))  # fmt: skip
_GRAMMARS = ("structured_outputs", "structural_tag", "grammar", "json_schema", "regex", "ebnf")
_PROMPT_CHANGES = ("chat_template", "documents", "functions", "truncate_prompt_tokens", "prompt_logprobs", "audio")
_READ_BY_THE_TEMPLATE = frozenset(("model_identity", "builtin_tools"))  # gpt-oss's own, besides the effort
_IDLE_IN_THE_TEMPLATE = frozenset(("enable_thinking", "thinking"))  # clients send these to every model
_LEFT_OUT_AT_A_COST = ("kv_transfer_params",)
_UNLIMITED = -1


def can_honour(request: Json) -> bool:
    """Whether the request has no grammar, and nothing that only the engine can put into the prompt."""
    fields = {**as_object(request.get("nvext")), **request}
    has_grammar = any(value and (key in _GRAMMARS or key.startswith("guided_")) for key, value in fields.items())
    changes_the_prompt = any(map(request.get, _PROMPT_CHANGES)) or _template_options(request) & _READ_BY_THE_TEMPLATE
    return not (has_grammar or changes_the_prompt)


def loses_nothing(request: Json, engine: Engine) -> bool:
    """Whether the chat route would do no more for a request that can be honoured, and would not refuse its budget."""
    shows_all = engine.takes_text and engine.prompt_field is not None
    is_for_another_template = not shows_all and _template_options(request) - _IDLE_IN_THE_TEMPLATE
    if is_for_another_template or any(map(request.get, (*_LEFT_OUT_AT_A_COST, *engine.chat_only_fields))):
        return False
    if engine.max_top_logprobs and _top_logprobs(request) > engine.max_top_logprobs:
        return False
    budgets = (request[key] for key in BUDGET_FIELDS if request.get(key) is not None)
    return all(as_requested_count(budget) or (shows_all and budget == _UNLIMITED) for budget in budgets)


def _top_logprobs(request: Json) -> int:
    return as_requested_count(request.get("top_logprobs")) or 0


def _template_options(request: Json) -> set[str]:
    """Those that are not rendered here."""
    return {option for key in TEMPLATE_FIELDS for option in as_object(request.get(key))} - {"reasoning_effort"}


def completion_request(request: Json, engine: Engine, raw: RawGeneration) -> Json:
    fields = {key: value for key, value in request.items() if key not in _CHAT_ONLY and value is not None}
    completion = {**fields, **engine.raw_fields, "prompt": raw.prompt}
    if budget := raw.budget or request.get("max_tokens"):
        completion["max_tokens"] = budget
    own_stop_tokens = fields.get("stop_token_ids")
    if "stop_token_ids" in engine.raw_fields and isinstance(own_stop_tokens, list):
        completion["stop_token_ids"] = [*own_stop_tokens, *engine.raw_fields["stop_token_ids"]]
    if request.get("logprobs"):
        wanted = _top_logprobs(request)
        completion["logprobs"] = min(wanted, engine.max_top_logprobs or wanted)
    if least := as_requested_count(request.get("min_tokens")):
        completion["min_tokens"] = min(max(least - raw.spent, 0), raw.budget or least)
    if engine.streams_usage and request.get("stream"):
        completion["stream_options"] = {"include_usage": True, **as_object(request.get("stream_options"))}
    return completion | _constraint(raw.schema, engine)


def _constraint(schema: Json | None, engine: Engine) -> Json:
    """The fields that hold the whole output to a schema."""
    if schema is None:
        return {}
    if engine.schema_field == "response_format":
        return {"response_format": {"type": "json_schema", "json_schema": {"name": "body", "schema": schema}}}
    return {engine.schema_field: schema}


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
