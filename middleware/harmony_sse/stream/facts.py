"""What a source makes of an upstream's events. An engine's quirks end here.

An API subclasses Output and SideEvent to keep its own event beside the facts. Only its own sink looks at that.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from msgspec import Struct

from ..base.codec import Json
from ..base.errors import Failure
from ..base.sse import data_of
from ..harmony.events import Delta
from ..harmony.read.ending import Ending
from ..harmony.read.engine_text import Content


class Origin(Struct, gc=False):
    """What turn events came of. Most are upstream events, which a sink may pass on."""

    raw: bytes

    def show_only(self, answer: str) -> None:
        """Remove every copy of the model's output but this part of the event's text, which the client may see."""


class NextGeneration(Origin, gc=False):
    """A recovery takes over."""


class ChoiceEnd(Origin, gc=False):
    """No more follows in that choice."""

    choice: int
    ending: Ending


class Output(Origin, gc=False):
    """An event about one choice's turn."""

    delta: Delta
    choice: int
    ends_message: bool  # no more text follows in it, so what was held can be placed
    may_repeat: bool  # the next events may differ from it only in their text

    @property
    def refusal(self) -> str:
        return ""

    @property
    def logprobs(self) -> list[Json]:
        return []

    @property
    def tokens(self) -> int:
        """The fewest that it can stand for."""
        return len(self.delta.ids) or self.delta.has_text


class Skipped(Output, gc=False):
    """Events that the fast path has taken, as one."""

    count: int

    @property
    def tokens(self) -> int:
        return len(self.delta.ids) or self.count


class MessageStart(Output, gc=False):
    """The upstream has ended one message itself, and begins another."""

    content: Content
    follows_a_cut: bool


class SideEvent(Origin, gc=False):
    """An event that says nothing about a turn."""


class Unread(SideEvent, gc=False):
    """A comment, or an event that is no JSON object."""

    @property
    def is_broken(self) -> bool:
        return (data_of(self.raw) or b"").startswith(b"{")

    def show_only(self, answer: str) -> None:
        if self.is_broken:
            self.raw = b""


class Done(SideEvent, gc=False):
    """`[DONE]`."""


class Durations(SideEvent, gc=False):
    """What a generation has taken, where the upstream says so apart from its usage."""

    nanoseconds: dict[str, int]


class Finish(Struct, frozen=True):
    choice: int
    reason: str
    is_odd: bool = False  # there is a sign that the model was stopped
    budget: int | None = None  # tokens, where the upstream says what it allowed
    stop_string: str | None = None
    stop_token: int | None = None
    names_its_stop: bool = False  # it would have named a stop string or token of the client's

    def is_own_stop(self, stop_tokens: frozenset[int]) -> bool | None:
        """Whether it stopped on one of the client's stop strings or tokens. None where it does not say."""
        return (self.stop_string is not None or self.stop_token in stop_tokens) if self.names_its_stop else None


class OtherOutput(Struct, frozen=True):
    """Something that is no text and no function call, such as a refusal or a built-in tool's work."""

    choice: int
    is_answer: bool = True


class Withheld(Struct, frozen=True):
    """The upstream has kept some of the model's output back on purpose."""

    choice: int


class Gap(Struct, frozen=True):
    """Part of the output could not be read."""

    in_call: bool = False


class PromptIds(Struct, frozen=True):
    """Only a resume needs them all, and to parse them takes as long as the rest of a large request."""

    size: int
    front: Sequence[int]  # it holds the instructions
    read: Callable[[], Sequence[int]]


class ResponseEnd(Struct, frozen=True):
    """The upstream has said all."""

    failure: Failure | None = None
    is_complete: bool = True  # False: it also says that the model did not finish


class Leftovers(Struct, frozen=True):
    """Output that only the upstream's last word holds. It counts only where the turn has no answer."""

    facts: Sequence[Fact]


class Split(Struct, frozen=True):
    """One event that held several choices. If its parts need no change, it goes out as it came."""

    raw: bytes
    facts: Sequence[Fact]
    as_parts: bytes


Fact = Output | SideEvent | Finish | OtherOutput | Withheld | Gap | PromptIds | ResponseEnd | Leftovers | Split
