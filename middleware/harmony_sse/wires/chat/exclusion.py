"""Keeps excluded reasoning out of all that copies the output. What cannot be aligned with the answer is omitted."""

from __future__ import annotations

from ... import engines
from ...base.codec import Json, as_object, as_objects, as_text
from ...harmony.delta import Delta
from ...harmony.markers import MARKER_OF, TERMINATORS
from ...harmony.tokens import Vocabulary
from .ids import place_of_ids

_TERMINATORS = tuple(marker.encode() for marker in TERMINATORS)


def hide_in_choice(
    payload: Json, choice: Json, message: Json, delta: Delta, answer: str, vocabulary: Vocabulary | None
) -> bool:
    """Returns whether the chunk has to be written again."""
    spelled = answer.encode(errors="replace")
    changes = [
        bool(delta.reasoning),
        _remove(message, engines.OTHER_REASONING_FIELDS),
        _remove(choice, engines.WHOLE_OUTPUT_FIELDS),
        hide_whole_output(payload),
        _hide_copied_token(choice, message, delta, answer),
        _hide_logprobs(choice, spelled),
        _hide_ids(*place_of_ids(payload, choice), delta, spelled, vocabulary),
    ]
    return any(changes)


def hide_whole_output(payload: Json) -> bool:
    """Returns whether the chunk had a copy of the whole turn."""
    holder, key = engines.OUTPUT_ID_FIELD
    changes = [_remove(payload, engines.WHOLE_OUTPUT_FIELDS), _remove(as_object(payload.get(holder)), (key,))]
    if not payload.get("choices"):
        ids_holder, key = place_of_ids(payload, {})
        changes.append(_remove(ids_holder, (key,)))
    return any(changes)


def _remove(holder: Json, keys: tuple[str, ...]) -> bool:
    removed = [holder.pop(key, None) for key in keys]
    return any(removed)


def _hide_copied_token(choice: Json, message: Json, delta: Delta, answer: str) -> bool:
    """Together repeats each token in `text` and `token_id`."""
    changed = False
    if choice.get("text") and choice["text"] != answer:
        choice["text"] = answer
        changed = True
    is_all_answer = bool(answer) and answer == delta.content
    if not is_all_answer and message.get("token_id") is not None:
        del message["token_id"]
        changed = True
    return changed


def _hide_logprobs(choice: Json, answer: bytes) -> bool:
    logprobs = choice.get("logprobs")
    if not logprobs or not isinstance(logprobs, dict | list):
        return False
    entries = as_objects(as_object(logprobs).get("content"))
    kept = entries[_span([_bytes_of(entry) for entry in entries], answer)]
    # Any other list, such as the `tokens` of the older format, cannot be aligned.
    others = {key: value for key, value in as_object(logprobs).items() if key == "refusal" or not value}
    choice["logprobs"] = {**others, "content": kept} if kept else None
    return bool(choice["logprobs"] != logprobs)


def _hide_ids(holder: Json, key: str, delta: Delta, answer: bytes, vocabulary: Vocabulary | None) -> bool:
    ids = holder.get(key)
    if not ids or not isinstance(ids, list):
        return False
    if vocabulary and delta.ids:
        tokens = [MARKER_OF[id].encode() if id in MARKER_OF else vocabulary.bytes_of[id] for id in delta.ids]
    else:
        tokens = [delta.content.encode(errors="replace")] if len(ids) == 1 else []
    holder[key] = ids[_span(tokens, answer)] or None
    return bool(holder[key] != ids)


def _bytes_of(entry: Json) -> bytes:
    try:
        if isinstance(entry.get("bytes"), list):
            return bytes(entry["bytes"])
    except (TypeError, ValueError):
        pass
    return as_text(entry.get("token")).encode(errors="replace")


def _span(tokens: list[bytes], answer: bytes) -> slice:
    """The tokens that spell the answer at the end of `tokens`; none if they do not."""
    end = len(tokens)
    while end and (tokens[end - 1] in _TERMINATORS or not tokens[end - 1]):
        end -= 1
    start = end
    size = 0
    while start and size < len(answer):
        start -= 1
        size += len(tokens[start])
    return slice(start, end) if b"".join(tokens[start:end]) == answer else slice(0)
