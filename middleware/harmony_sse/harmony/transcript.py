"""The text that a turn has sent, kept for a resume that has no token ids to go by."""

from __future__ import annotations

from .events import Answer, Reasoning, Text


class Transcript:
    __slots__ = ("_limit", "_texts")

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._texts: dict[Text, bytearray] = {Reasoning: bytearray(), Answer: bytearray()}

    @property
    def is_too_long(self) -> bool:
        return len(self._texts[Reasoning]) + len(self._texts[Answer]) > self._limit

    def add(self, kind: Text, text: str) -> None:
        self._texts[kind] += text.encode(errors="replace")

    def text(self, kind: Text) -> str:
        return self._texts[kind].decode()

    def shorten(self, kind: Text, size: int) -> None:
        """By that many bytes, and by what is then left of a character."""
        text = self._texts[kind]
        self._texts[kind] = bytearray(text[: max(len(text) - size, 0)].decode(errors="ignore").encode())

    def clear(self) -> None:
        for text in self._texts.values():
            text.clear()
