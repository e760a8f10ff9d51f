"""Token ids in chat, of the output and of the prompt: asking for them, finding them, and hiding them again."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from functools import partial
from typing import Annotated

import msgspec

from ...base.codec import Json, Unparsed, as_object, as_objects, as_text, loads, omit
from ...base.sse import events_in, payloads_in
from ...engines import RENDER_ONLY, Engine, PromptField, Tap
from ...harmony.markers import ID_OF, START, USER_ID
from ...request.upstream_request import ShownPrompt
from ...stream.facts import PromptIds
from ..openai_fields import BUDGET_FIELDS

_NVEXT_IDS = "completion_token_ids"
KEYS = ("token_ids", _NVEXT_IDS)
PROMPT_KEY = "prompt_token_ids"
_IN_AN_EXTENSION = {"nvext": PROMPT_KEY, "sglext": "input_ids"}
PLACES_OF_PROMPT = frozenset((PROMPT_KEY, *_IN_AN_EXTENSION))
_FIRST_USER = b",%d,%d," % (ID_OF[START], USER_ID)
_read_ids = msgspec.json.Decoder(list[Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]]).decode
_ASKS_FOR_SGLEXT = "return_input_ids_in_sglext"
_ANNOTATION = "token_ids"
_STREAM_FIELDS = ("stream", "stream_options")


def asking_for_ids(request: Json, tap: Tap) -> Json | None:
    """None where the request asks for them already."""
    if tap is Tap.TEXT:
        return None
    in_nvext = with_nvext(request, "extra_fields", _NVEXT_IDS)
    if request.get("return_token_ids") or in_nvext is None:
        return None
    return in_nvext if tap is Tap.NVEXT else {**request, "return_token_ids": True}


def with_nvext(request: Json, key: str, word: str) -> Json | None:
    """With the word in that list of Dynamo's. None where it stands there already."""
    nvext = as_object(request.get("nvext"))
    words = nvext.get(key)
    words = words if isinstance(words, list) else []
    return None if word in words else {**request, "nvext": {**nvext, key: [*words, word]}}


def place_of_ids(chunk: Json, choice: Json) -> tuple[Json, str]:
    """The object and key that hold a choice's ids."""
    nvext = chunk.get("nvext")
    if isinstance(nvext, dict) and _NVEXT_IDS in nvext:
        return nvext, _NVEXT_IDS
    return choice, "token_ids"


def take_ids(chunk: Json, choice: Json, *, hide: bool) -> array[int]:
    holder, key = place_of_ids(chunk, choice)
    ids = holder.pop(key, None) if hide else holder.get(key)
    if not holder and holder is not choice:
        del chunk["nvext"]
    return compact(ids)


def compact(ids: object) -> array[int]:
    try:
        return array("I", ids if isinstance(ids, list) else ())
    except (TypeError, OverflowError):
        return array("I")


def asking_for_prompt(request: Json, engine: Engine) -> Json | None:
    """None where the request asks for it already, or the tap does."""
    if engine.prompt_field is PromptField.NVEXT:
        return with_nvext(request, "extra_fields", PROMPT_KEY)
    if engine.prompt_field is PromptField.SGLEXT and not request.get(_ASKS_FOR_SGLEXT):
        return {**request, _ASKS_FOR_SGLEXT: True}
    return None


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


def take_prompt(chunk: Json, *, hide: bool) -> PromptIds | None:
    """None where the chunk has none."""
    if PROMPT_KEY in chunk:
        return _as_prompt(chunk.pop(PROMPT_KEY) if hide else chunk[PROMPT_KEY])
    for name, key in _IN_AN_EXTENSION.items():
        if key in (extension := as_object(chunk.get(name))):
            prompt = extension.pop(key) if hide else extension[key]
            if not extension:
                del chunk[name]
            return _as_prompt(prompt)
    return None


def _as_prompt(value: object) -> PromptIds | None:
    if not isinstance(value, Unparsed):
        ids = compact(value)
        return PromptIds(len(ids), ids, lambda: ids) if ids else None
    text = value.numbers
    first_user = text.find(_FIRST_USER)
    if first_user < 0:
        return _as_prompt(_parsed(text))
    return PromptIds(text.count(b",") + 1, _parsed(text[:first_user]), partial(_parsed, text))


def _parsed(numbers: bytes) -> list[int]:
    try:
        return _read_ids(b"[%b]" % numbers)
    except msgspec.DecodeError:
        return []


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
