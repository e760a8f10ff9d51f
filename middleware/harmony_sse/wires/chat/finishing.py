"""How chat spells the limits on a turn that are applied here: stop strings, and a cap on reasoning."""

from __future__ import annotations

from ... import engines
from ...base.codec import Json, as_object, as_requested_count
from ...engines import Engine
from ...harmony.markers import CALL, END_OF_TEXT, ID_OF, MARKER, RETURN

# Past these the engine gets them, as to look for them here would be slow.
_MAX_STOP_STRINGS = 32
_MAX_STOP_CHARS = 256
_KEEP_THE_MATCH = ("include_stop_str_in_output", "no_stop_trim")  # vLLM's, and SGLang's
_ENDS_OF_A_TURN = (ID_OF[RETURN], ID_OF[CALL], ID_OF[END_OF_TEXT])
_CAP_FIELD = "thinking_token_budget"
_CAP_INSIDE = {"reasoning": "max_tokens", "thinking": "budget_tokens"}


def stop_strings_in(request: Json) -> tuple[str, ...]:
    """None, unless they can all be applied here."""
    stop = request.get("stop")
    strings = [stop] if isinstance(stop, str) else stop
    if not isinstance(strings, list) or len(strings) > _MAX_STOP_STRINGS:
        return ()
    return tuple(strings) if all(map(_can_be_applied, strings)) else ()


def stop_tokens_in(request: Json) -> frozenset[int]:
    tokens = request.get("stop_token_ids")
    listed = map(as_requested_count, tokens) if isinstance(tokens, list) else ()
    return frozenset(token for token in listed if token is not None and token not in _ENDS_OF_A_TURN)


def includes_stop_string(request: Json) -> bool:
    return any(request.get(key) is True for key in _KEEP_THE_MATCH)


def without_stop_strings(request: Json) -> Json:
    return {key: value for key, value in request.items() if key not in ("stop", *_KEEP_THE_MATCH)}


def naming_stop_string(choice: Json, string: str | None, engine: Engine) -> Json:
    """The fields that report a match: those that the engine's own choice has, else its usual one."""
    keys = [key for key in engines.STOP_STRING_FIELDS if key in choice] or [engine.stop_string_field]
    return {key: string for key in keys if choice.get(key) != string} if string else {}


def reasoning_cap_in(request: Json) -> int | None:
    inner = (as_object(request.get(holder)).get(key) for holder, key in _CAP_INSIDE.items())
    caps = map(as_requested_count, (request.get(_CAP_FIELD), *inner))
    return min((cap for cap in caps if cap is not None), default=None)


def without_reasoning_cap(request: Json) -> Json | None:
    if reasoning_cap_in(request) is None:
        return None
    changed = {key: value for key, value in request.items() if key not in (_CAP_FIELD, "thinking", "reasoning")}
    if rest := {key: value for key, value in as_object(request.get("reasoning")).items() if key != "max_tokens"}:
        changed["reasoning"] = rest
    return changed


def _can_be_applied(string: object) -> bool:
    """A marker never stands in the answer, so only the engine can stop at one."""
    return isinstance(string, str) and 0 < len(string) <= _MAX_STOP_CHARS and not MARKER.search(string)
