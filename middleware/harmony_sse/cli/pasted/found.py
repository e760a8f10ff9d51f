"""What the readers take and give."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ...base.codec import Json


class Unreadable(Exception):
    """The message names the line and the cause."""


class Block(NamedTuple):
    """A part of the input. Lines are blanked and not removed, so that their numbers stay right."""

    text: str
    first_line: int = 1

    def numbered(self) -> enumerate[str]:
        return enumerate(self.text.split("\n"), self.first_line)

    def line_at(self, offset: int) -> int:
        return self.first_line + self.text.count("\n", 0, offset)

    @property
    def first_filled_line(self) -> int:
        return self.line_at(len(self.text) - len(self.text.lstrip()))


@dataclass(frozen=True)
class Pasted:
    """One turn."""

    form: Literal["sse", "ndjson", "json", "text", "ids"]
    line: int
    payloads: list[Json] = field(default_factory=list)
    text: str = ""
    ids: list[int] = field(default_factory=list)
    done: bool = False
    status: int = 200
