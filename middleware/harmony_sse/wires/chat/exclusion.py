"""Keeps excluded reasoning out of all that copies the output. What cannot be aligned with the answer is omitted."""

from __future__ import annotations

from collections.abc import Sequence

from ... import engines
from ...base.codec import Json, as_object, as_objects, as_text
from ...harmony.events import Answer, Event
from ...harmony.markers import MARKER_OF, TERMINATORS
from ...harmony.tokens import Vocabulary
from .pieces import Piece
from .tap import ids_home

_TERMINATORS = tuple(marker.encode() for marker in TERMINATORS)


def hide_reasoning(piece: Piece, events: Sequence[Event], vocabulary: Vocabulary | None) -> bool:
    """Returns whether the piece has changed."""
    answer = "".join(event.text for event in events if isinstance(event, Answer))
    changes = [
        bool(piece.reasoning),
        *(bool(piece.delta.pop(key, None)) for key in engines.OTHER_REASONING_FIELDS),
        hide_whole_output(piece.chunk),
        _hide_copies(piece, answer),
        _hide_logprobs(piece.choice, answer.encode(errors="replace")),
        _hide_ids(piece, answer.encode(errors="replace"), vocabulary),
    ]
    return any(changes)


def hide_whole_output(chunk: Json) -> bool:
    """SGLang's ids of the whole turn, and llama.cpp's raw text. Returns whether the chunk had either."""
    removed = [as_object(chunk.get("sglext")).pop("output_ids", None), chunk.pop("__verbose", None)]
    if not chunk.get("choices"):
        home, key = ids_home(chunk, {})
        removed.append(home.pop(key, None))
    return any(removed)


def _hide_copies(piece: Piece, answer: str) -> bool:
    """Together repeats each token in `text` and `token_id`. SGLang has all ids in `response_token_ids`."""
    choice = piece.choice
    changed = bool(choice.pop("response_token_ids", None))
    if choice.get("text") and choice["text"] != answer:
        choice["text"] = answer
        changed = True
    is_all_answer = bool(answer) and answer == piece.content
    if not is_all_answer and piece.delta.get("token_id") is not None:
        del piece.delta["token_id"]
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


def _hide_ids(piece: Piece, answer: bytes, vocabulary: Vocabulary | None) -> bool:
    home, key = ids_home(piece.chunk, piece.choice)
    ids = home.get(key)
    if not ids or not isinstance(ids, list):
        return False
    if vocabulary and piece.ids:
        tokens = [MARKER_OF[t].encode() if t in MARKER_OF else vocabulary.bytes_of[t] for t in piece.ids]
    else:
        tokens = [piece.content.encode(errors="replace")] if len(ids) == 1 else []
    home[key] = ids[_span(tokens, answer)] or None
    return bool(home[key] != ids)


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
