"""Token ids on the chat wire: asking for them, finding them, and hiding them again."""

from __future__ import annotations

from array import array

from ...base.codec import Json, as_object
from ...engines import Tap

_NVEXT_IDS = "completion_token_ids"
KEYS = ("token_ids", _NVEXT_IDS)


def asking_for_ids(request: Json, tap: Tap) -> Json | None:
    """None where the request asks for them already."""
    if tap is Tap.LOGPROBS:
        return None if request.get("logprobs") else {**request, "logprobs": True}
    for_dynamo = with_nvext(request, "extra_fields", _NVEXT_IDS)
    if request.get("return_token_ids") or for_dynamo is None:
        return None
    return for_dynamo if tap is Tap.NVEXT else {**request, "return_token_ids": True}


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
