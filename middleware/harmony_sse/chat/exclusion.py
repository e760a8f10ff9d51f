"""Keeps excluded reasoning out of logprobs and token ids. What cannot be aligned is omitted."""

from __future__ import annotations

from collections.abc import Sequence

from ..codec import Json, as_object, as_objects, as_text
from ..harmony.events import Answer, Event
from ..harmony.markers import MARKER_OF, TERMINATORS
from ..harmony.tokens import Vocabulary
from .pieces import Piece
from .tap import ids_home

_TERMINATORS = tuple(marker.encode() for marker in TERMINATORS)


def hide_reasoning(piece: Piece, events: Sequence[Event], vocabulary: Vocabulary | None) -> None:
    answer = "".join(event.text for event in events if isinstance(event, Answer)).encode(errors="replace")
    if piece.delta.pop("reasoning_details", None) or piece.reasoning:
        piece.intact = False
    logprobs = as_object(piece.choice.get("logprobs"))
    if entries := as_objects(logprobs.get("content")):
        kept = entries[_span([_bytes_of(entry) for entry in entries], answer)]
        piece.choice["logprobs"] = {**logprobs, "content": kept} if kept else None
        piece.intact &= len(kept) == len(entries)
    home, key = ids_home(piece.chunk, piece.choice)
    if (ids := home.get(key)) and isinstance(ids, list):
        if vocabulary and piece.ids:
            tokens = [MARKER_OF[t].encode() if t in MARKER_OF else vocabulary.bytes_of[t] for t in piece.ids]
        else:
            tokens = [piece.content.encode(errors="replace")] if len(ids) == 1 else []
        home[key] = ids[_span(tokens, answer)] or None
        piece.intact &= home[key] == ids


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
    start, size = end, 0
    while start and size < len(answer):
        start -= 1
        size += len(tokens[start])
    return slice(start, end) if b"".join(tokens[start:end]) == answer else slice(0)
