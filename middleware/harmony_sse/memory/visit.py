"""One request's use of the memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ..base.codec import Json, as_object, as_text
from ..request.recall import Gaps, Key, Notes, Recalled
from .memory import Memory, Owner


class Visit(NamedTuple):
    memory: Memory
    owner: Owner

    async def references(self, wanted: Callable[[Recalled], list[Key]]) -> Recalled:
        """What the request refers to, and then what those entries refer to."""
        recalled: dict[Key, Json | None] = {}
        while keys := [key for key in wanted(recalled) if key not in recalled]:
            found = await self.memory.recall(self.owner, keys, is_needed=True)
            recalled |= found
            if not found.keys() >= set(keys):
                break
        return recalled

    async def reasoning(self, gaps: Gaps) -> dict[int, str]:
        """By the place of the message that lacks it."""
        recalled = await self.memory.recall(self.owner, list(gaps.keys.values()), is_needed=False)
        texts = {at: as_text(as_object(recalled.get(key)).get("text")) for at, key in gaps.keys.items()}
        return {at: text for at, text in texts.items() if text}

    async def keep(self, notes: Notes | None) -> None:
        if notes and notes.entries and await self.memory.keep(self.owner, notes.entries, is_needed=notes.are_needed):
            notes.note_kept()
