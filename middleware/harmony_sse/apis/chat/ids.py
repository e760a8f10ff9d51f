"""Token ids in chat, of the output and of the prompt: asking for them, finding them, and hiding them again."""

from __future__ import annotations

from array import array
from functools import partial

from ...base.codec import Json, Unparsed, as_object, loads
from ...engines import Engine, PromptField, Tap
from ...harmony.markers import ID_OF, START, USER_ID
from ...stream.facts import PromptIds

_NVEXT_IDS = "completion_token_ids"
KEYS = ("token_ids", _NVEXT_IDS)
PROMPT_KEY = "prompt_token_ids"
_IN_AN_EXTENSION = {"nvext": PROMPT_KEY, "sglext": "input_ids"}
PLACES_OF_PROMPT = frozenset((PROMPT_KEY, *_IN_AN_EXTENSION))
_FIRST_USER = b",%d,%d," % (ID_OF[START], USER_ID)
_ASKS_FOR_SGLEXT = "return_input_ids_in_sglext"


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


def take_prompt(chunk: Json, *, hide: bool) -> PromptIds | None:
    """None where the chunk has none."""
    if at_the_top := _as_prompt(chunk.pop(PROMPT_KEY, None) if hide else chunk.get(PROMPT_KEY)):
        return at_the_top
    for name, key in _IN_AN_EXTENSION.items():
        if key in (extension := as_object(chunk.get(name))):
            prompt = extension.pop(key) if hide else extension[key]
            if not extension:
                del chunk[name]
            return _as_prompt(prompt)
    return None


def _as_prompt(value: object) -> PromptIds | None:
    if isinstance(value, Unparsed) and (first_user := value.numbers.find(_FIRST_USER)) >= 0:
        numbers = value.numbers
        return PromptIds(numbers.count(b",") + 1, _parsed(numbers[:first_user]), partial(_parsed, numbers))
    ids = _parsed(value.numbers) if isinstance(value, Unparsed) else compact(value)
    return PromptIds(len(ids), ids, lambda: ids) if ids else None


def _parsed(numbers: bytes) -> array[int]:
    try:
        return compact(loads(b"[%b]" % numbers))
    except ValueError:
        return array("I")
