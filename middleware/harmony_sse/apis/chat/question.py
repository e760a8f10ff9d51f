"""A request that only asks an engine for its prompt, and the answer to it."""

from __future__ import annotations

from array import array
from collections.abc import Sequence

from ...base.codec import Json, as_object, as_objects, as_text, loads, omit
from ...base.sse import events_in, payloads_in
from ...engines import RENDER_ONLY, Engine, PromptField
from ...request.upstream_request import ShownPrompt
from ..openai_fields import BUDGET_FIELDS
from .ids import asking_for_ids, asking_for_prompt, compact, take_ids, take_prompt, with_nvext

_ANNOTATION = "token_ids"
_STREAM_FIELDS = ("stream", "stream_options")


def as_tokenize_request(request: Json) -> Json:
    return omit(request, *_STREAM_FIELDS)


def as_shortest_chat(request: Json, engine: Engine) -> Json:
    """Streamed, as an unstreamed turn that fails gives no prompt, and older Dynamo shows it only in a stream."""
    left_out = (*_STREAM_FIELDS, *BUDGET_FIELDS, "min_tokens")
    question = omit(request, *left_out) | {"stream": True, "max_tokens": 1}
    if engine.prompt_field is PromptField.RENDER_ONLY:
        return question | {"stream": False, RENDER_ONLY: True}  # the budget is for a server that ignores the field
    if engine.prompt_field is PromptField.NVEXT:
        question = with_nvext(question, "annotations", _ANNOTATION) or question
    question = asking_for_prompt(question, engine) or question
    return (asking_for_ids(question, engine.tap) if engine.tap else None) or question


def shown_in(answer: bytes) -> ShownPrompt:
    chunks = payloads_in(answer)
    if text := next(filter(None, map(_text_of_prompt, chunks)), ""):
        return ShownPrompt(200, text=text)
    prompts = [
        *map(_in_annotation, events_in(answer)),
        *map(_prompt_in, chunks),
    ]
    has_ids = any(take_ids(chunk, c, hide=False) for chunk in chunks for c in as_objects(chunk.get("choices")))
    return ShownPrompt(200, next(filter(None, prompts), ()), has_ids)


def _prompt_in(chunk: Json) -> Sequence[int]:
    prompt = take_prompt(chunk, hide=False)
    return prompt.read() if prompt else compact(chunk.get("tokens"))


def _text_of_prompt(answer: Json) -> str:
    """llama.cpp's, or Ollama's."""
    return as_text(answer.get("prompt") or as_object(answer.get("_debug_info")).get("rendered_template"))


def _in_annotation(event: bytes) -> array[int] | None:
    """`event: token_ids`, and a comment that holds a JSON list in a JSON string."""
    fields = dict(line.partition(b":")[::2] for line in event.splitlines() if line)
    if fields.get(b"event", b"").strip() != _ANNOTATION.encode():
        return None
    try:
        return compact(loads(fields.get(b"", b"").strip(b' "')))
    except ValueError:
        return None
