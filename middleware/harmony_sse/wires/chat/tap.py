"""Token ids on the chat wire: asking for them, finding them, and hiding them again."""

from __future__ import annotations

from array import array

from ...base.codec import Json, as_object
from ...engines import Engine
from ...harmony.markers import TERMINATOR_IDS

_NVEXT_IDS = "completion_token_ids"


def asks_for_ids(request: Json) -> bool:
    fields = as_object(request.get("nvext")).get("extra_fields")
    return bool(request.get("return_token_ids")) or (isinstance(fields, list) and _NVEXT_IDS in fields)


def has_own_stop_tokens(request: Json) -> bool:
    """An engine trims such a token from its text, and not from its ids."""
    tokens = request.get("stop_token_ids")
    return isinstance(tokens, list) and any(token not in TERMINATOR_IDS for token in tokens)


def with_tap(request: Json, engine: Engine) -> Json:
    if engine.tap != "nvext":
        return {**request, "return_token_ids": True}
    nvext = as_object(request.get("nvext"))
    fields = nvext.get("extra_fields")
    fields = [*fields, _NVEXT_IDS] if isinstance(fields, list) else [_NVEXT_IDS]
    return {**request, "nvext": {**nvext, "extra_fields": fields}}


def ids_home(chunk: Json, choice: Json) -> tuple[Json, str]:
    """The object and key that hold a choice's ids."""
    nvext = chunk.get("nvext")
    return (nvext, _NVEXT_IDS) if isinstance(nvext, dict) and _NVEXT_IDS in nvext else (choice, "token_ids")


def take_ids(chunk: Json, choice: Json, hide: bool) -> array[int]:
    home, key = ids_home(chunk, choice)
    ids = home.pop(key, None) if hide else home.get(key)
    if not home and home is not choice:
        del chunk["nvext"]
    return _compact(ids)


def take_prompt(chunk: Json, hide: bool) -> array[int]:
    return _compact(chunk.pop("prompt_token_ids") if hide else chunk["prompt_token_ids"])


def _compact(ids: object) -> array[int]:
    try:
        return array("I", ids if isinstance(ids, list) else ())
    except (TypeError, OverflowError):
        return array("I")
