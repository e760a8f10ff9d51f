"""The ids of the upstream's prompt on the chat wire: asking for them, finding them, and hiding them again."""

from __future__ import annotations

from array import array

from ...base.codec import Json, as_object, as_objects, load_object, loads
from ...base.sse import Framer, data_of
from ...engines import Engine, PromptField
from ...request.upstream_request import Shown
from ..openai_fields import BUDGET_FIELDS
from . import ids

_KEY = "prompt_token_ids"
_IN_AN_EXTENSION = {"nvext": _KEY, "sglext": "input_ids"}
_ASKS_SGLANG = "return_input_ids_in_sglext"
_ANNOTATION = "token_ids"
_STREAM_FIELDS = ("stream", "stream_options")


def asking_for_prompt(request: Json, engine: Engine) -> Json | None:
    """None where the request asks for it already, or the tap does."""
    if engine.prompt_field is PromptField.NVEXT:
        return ids.with_nvext(request, "extra_fields", _KEY)
    if engine.prompt_field is PromptField.SGLEXT and not request.get(_ASKS_SGLANG):
        return {**request, _ASKS_SGLANG: True}
    return None


def as_tokenize_request(request: Json) -> Json:
    return {key: value for key, value in request.items() if key not in _STREAM_FIELDS}


def as_shortest_chat(request: Json, engine: Engine) -> Json:
    """Streamed, as an unstreamed turn that fails gives no prompt, and older Dynamo shows it only in a stream."""
    left_out = (*_STREAM_FIELDS, *BUDGET_FIELDS, "min_tokens")
    question = {key: value for key, value in request.items() if key not in left_out} | {"stream": True, "max_tokens": 1}
    if engine.prompt_field is PromptField.NVEXT:
        question = ids.with_nvext(question, "annotations", _ANNOTATION) or question
    question = asking_for_prompt(question, engine) or question
    return (ids.asking_for_ids(question, engine.tap) if engine.tap else None) or question


def take_prompt(chunk: Json, *, hide: bool) -> array[int] | None:
    """None where the chunk has none."""
    if _KEY in chunk:
        return ids.compact(chunk.pop(_KEY) if hide else chunk[_KEY])
    for name, key in _IN_AN_EXTENSION.items():
        if key in (extension := as_object(chunk.get(name))):
            prompt = extension.pop(key) if hide else extension[key]
            if not extension:
                del chunk[name]
            return ids.compact(prompt)
    return None


def shown_in(answer: bytes) -> Shown:
    whole = load_object(answer)
    events = [] if whole else Framer(len(answer) + 2).feed(answer + b"\n\n")
    chunks = [whole] if whole else [load_object(data_of(event) or b"") or {} for event in events]
    prompts = [
        *map(_in_annotation, events),
        *(take_prompt(chunk, hide=False) or ids.compact(chunk.get("tokens")) for chunk in chunks),
    ]
    has_ids = any(ids.take_ids(chunk, c, hide=False) for chunk in chunks for c in as_objects(chunk.get("choices")))
    return Shown(200, next(filter(None, prompts), ()), has_ids)


def _in_annotation(event: bytes) -> array[int] | None:
    """`event: token_ids`, and a comment that holds a JSON list in a JSON string."""
    fields = dict(line.partition(b":")[::2] for line in event.splitlines() if line)
    if fields.get(b"event", b"").strip() != _ANNOTATION.encode():
        return None
    try:
        return ids.compact(loads(fields.get(b"", b"").strip(b' "')))
    except ValueError:
        return None
