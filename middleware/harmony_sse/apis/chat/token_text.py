"""A raw stream whose engine sends no ids, but each token as an event.

A real marker stands whole in one event, and a spelled one is spread over several. So the texts are numbered as they
come, and those numbers are read as an engine's ids would be. The finish reason stands for a missing stop token.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...base.codec import Json, as_object, as_objects, as_text
from ...base.errors import NO_MARKERS, Failure
from ...harmony.events import Delta
from ...harmony.markers import CHANNELS, END_OF_TURN_IDS, ID_OF, MARKER_START, PATIENCE, RETURN
from ...request.upstream_request import UpstreamRequest
from ...stream.facts import Fact, Output, ResponseEnd
from ...stream.protocols import Setup
from ...stream.slots import Kind, SlotFinder
from .source import TEXT_SLOTS, CompletionsSource

_STRIPPED_OPENINGS = (*CHANNELS, " to=")
_NO_MARKERS = Failure("the engine's raw output has no markers", NO_MARKERS)
_SLOTS = SlotFinder(TEXT_SLOTS | {"response": Kind.TEXT, "created_at": Kind.OTHER})


class TokenTextSource(CompletionsSource):
    numbers_tokens = True
    odd_texts = (MARKER_START,)

    def __init__(self, setup: Setup, request: UpstreamRequest) -> None:
        super().__init__(setup, request)
        self._is_open = False  # tokens have come, and the last was no stop token
        # A first generation waits until it has shown a marker, as the chat route can still take its place.
        self._waiting: list[tuple[bytes, Json]] | None = [] if request.is_our_choice else None
        self._opening = ""

    def feed(self, raw: bytes, payload: Json) -> Sequence[Fact]:
        if self._waiting is None:
            return super().feed(raw, payload)
        self._waiting.append((raw, payload))
        choices = as_objects(payload.get("choices"))
        self._opening += "".join(as_text(choice.get("text")) for choice in choices)
        if not _may_be_stripped(self._opening) or len(self._waiting) > PATIENCE:
            return self.finish()
        has_ended = any(choice.get("finish_reason") for choice in choices)
        if len(self._opening) > PATIENCE or (has_ended and self._opening.startswith(_STRIPPED_OPENINGS)):
            self._waiting = None
            return [ResponseEnd(_NO_MARKERS)]
        return self.finish() if has_ended else ()

    def finish(self) -> Sequence[Fact]:
        waiting = self._waiting or []
        self._waiting = None
        found: list[Fact] = []
        for raw, payload in waiting:
            found += super().feed(raw, payload)
        return found

    def finder_for(self, output: Output) -> SlotFinder | None:
        return _SLOTS if super().finder_for(output) and not output.logprobs else None

    def skip(self, delta: Delta, count: int, last: bytes) -> Delta:
        if self.vocabulary is None:
            return delta
        padding = self.vocabulary.encode("") * (count - 1)  # so that the ids count the tokens
        return delta.with_text(delta.text, self.vocabulary.encode(delta.text) + padding)

    def _read_envelope(self, payload: Json, *, whole: bool) -> list[Fact]:
        found = super()._read_envelope(payload, whole=whole)
        if payload.get("choices") and not whole:
            payload.pop("usage", None)  # chat has it in a chunk of its own, and only if it is asked for
        return found

    def _take_ids(self, payload: Json, entry: Json) -> Sequence[int]:
        if self.vocabulary is None or "delta" not in entry:
            return ()
        ids = self.vocabulary.read(as_text(as_object(entry["delta"]).get("content")))
        if ids:
            self._is_open = ids[-1] not in END_OF_TURN_IDS
        if self._is_open and entry.get("finish_reason") == "stop":
            self._is_open = False
            ids.append(ID_OF[RETURN])
        return ids


def _may_be_stripped(opening: str) -> bool:
    """Whether it has no marker so far, and begins as a header would without them."""
    begins_so = any(word.startswith(opening[: len(word)]) for word in _STRIPPED_OPENINGS)
    return begins_so and MARKER_START not in opening
