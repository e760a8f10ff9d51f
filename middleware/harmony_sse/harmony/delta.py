"""What an engine says of a turn in one step, whatever its wire format."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from msgspec import Struct


class CallDelta(Struct, frozen=True):
    """A call that the engine has parsed, or a fragment of one."""

    index: int | None
    id: str
    name: str
    arguments: str
    extra: dict[str, Any] | None = None
    whole: bool = False  # no other fragment belongs to this call


class Delta(Struct, frozen=True, gc=False):
    reasoning: str = ""
    content: str = ""
    calls: Sequence[CallDelta] = ()
    ids: Sequence[int] = ()

    @property
    def has_text(self) -> bool:
        return bool(self.reasoning or self.content or self.calls)
