"""What an engine says of a turn in one step, whatever its wire format."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace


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

    @property
    def text(self) -> str:
        """Of a delta that has only one."""
        return self.content or self.reasoning or (self.calls[0].arguments if self.calls else "")

    @property
    def is_plain(self) -> bool:
        """Whether it has at most one text, and begins no call."""
        if not self.calls:
            return not (self.content and self.reasoning)
        call = self.calls[0]
        begins_a_call = bool(call.name) or call.whole
        has_prose = bool(self.content or self.reasoning)
        return len(self.calls) == 1 and not begins_a_call and not has_prose

    def with_text(self, text: str, ids: Sequence[int]) -> Delta:
        """A plain delta like this one. One that has only ids gets no text."""
        if self.calls:
            return Delta(calls=[replace(self.calls[0], arguments=text)], ids=ids)
        return Delta(text if self.reasoning else "", text if self.content else "", (), ids)
