"""The end of the text that the reader or a filter would hold, as the fast path has to know it without them."""

from __future__ import annotations

from ..harmony.events import Answer, Flowing, Reasoning, Text
from .choice import Choice
from .parts import Source

_TEXT_OF: dict[Flowing | None, Text] = {Answer: Answer, Reasoning: Reasoning}


class Holding:
    __slots__ = ("_doubtful", "_filters", "_held", "_kind", "_reads_markers", "_refused", "keeps_events_waiting")

    def __init__(self, kind: Flowing | None, choice: Choice, source: Source) -> None:
        self._kind: Text | None = _TEXT_OF.get(kind)
        self._filters = choice.filters.part_for(self._kind) if choice.filters and self._kind else None
        self._reads_markers = choice.reader.tokens is None  # among token ids, no text is one
        self._refused = ("<|", *source.odd_texts) if self._reads_markers else source.odd_texts
        self._doubtful = choice.reader.doubtful
        self._held = ""
        # A sink lets an event wait for text that the reader holds, where that will most likely go out unchanged.
        self.keeps_events_waiting = self._reads_markers and self._kind is not None and not choice.reader.is_raw

    @property
    def has_filters(self) -> bool:
        return self._filters is not None

    @property
    def looks_at_all_text(self) -> bool:
        """If not, only text with a `<` in it has to be weighed."""
        return bool(self._filters or self._doubtful) or any("<" not in text for text in self._refused)

    def is_plain(self, text: str) -> bool:
        """Whether it would go out whole, where nothing is held and it has no `<` that matters."""
        for refused in self._refused:
            if refused in text:
                return False
        if self._doubtful and self._doubtful.search(text):
            return False
        return self._filters is None or self._kind is None or self._filters.passes(self._kind(text))

    def weigh(self, text: str) -> tuple[str, str] | None:
        """What would go out now, and what would then be held. None where something else might happen."""
        whole = self._held + text
        for refused in self._refused:
            if refused in whole:
                return None
        if not text or (self._doubtful and self._doubtful.search(whole)):
            return None
        end = len(whole)
        if self._reads_markers and whole[-1] == "<":
            end -= 1
        if self._kind is None:
            return text, whole[end:]  # none of it goes out, so the event is written as any other
        if self._filters and end:
            held = self._filters.holds_back(self._kind(whole[:end]))
            if held is None:
                return None
            end -= held
        return whole[:end], whole[end:]

    def hold(self, text: str) -> None:
        self._held = text

    def clear(self) -> None:
        self._held = ""
