"""The three kinds of part that a reply is made of. A source and a sink meet only at turn events."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ..base.codec import Json
from ..base.errors import Failure
from ..base.sse import KEEP_ALIVE
from ..engines import Model
from ..harmony.events import Answer, Delta, Event, Reasoning, Text
from ..harmony.read.ending import Ending, OnEmpty
from ..harmony.read.engine_text import Content
from ..harmony.read.tokens import Vocabulary
from ..repairs import Repair
from ..request.conversation import Options
from ..request.recall import Notes
from ..request.upstream_request import UpstreamRequest
from ..settings import Settings
from .facts import Fact, Origin, Output, SideEvent
from .slots import SlotFinder
from .usage import Counts, Usage

# The client's bytes for one event's text, or None for the event as it came.
Render = Callable[[str], bytes | None]


class Shortcut(NamedTuple):
    """How a sink writes more events like one that it has just written: by `render`, else as `rewritten`."""

    keeps_bytes: bool = False  # an event whose text stays as it is goes out as it came
    rewritten: bytes = b""  # that event, written anew
    has_extras: bool = False  # which must go out with it, whatever becomes of its text
    render: Render | None = None


class Setup(NamedTuple):
    """What every part of one reply may need."""

    options: Options
    settings: Settings
    model: Model
    repairs: set[Repair]
    usage: Usage
    notes: Notes | None = None  # set where there is a memory
    vocabulary: Vocabulary | None = None  # of the upstream's prompt


class Source(ABC):
    """Reads one upstream response into facts."""

    content: Content  # what is known of its text before any has come
    vocabulary: Vocabulary | None = None  # of its token ids, where they were asked for
    names_finish_reason = False  # its reason is meant for the client, so to give another is a repair
    may_cut_a_failed_turn = False  # it may report a parse error by nothing more than a cut connection
    numbers_tokens = False  # it makes up the ids from the text, so they need no slot
    odd_texts: tuple[str, ...] = ()  # text that holds one of them needs the general path

    @abstractmethod
    def feed(self, raw: bytes, payload: Json) -> Sequence[Fact]:
        """One event of a stream."""

    @abstractmethod
    def feed_whole(self, body: bytes, payload: Json) -> Sequence[Fact] | None:
        """An unstreamed response. None where it is no turn."""

    @abstractmethod
    def feed_done(self) -> Sequence[Fact]:
        """What `[DONE]` means in this format."""

    @abstractmethod
    def feed_broken(self, raw: bytes) -> Sequence[Fact]:
        """What it means that this event cannot be read."""

    def finish(self) -> Sequence[Fact]:
        """Nothing more comes."""
        return ()

    def finder_for(self, output: Output) -> SlotFinder | None:
        """For the slots of an event that it has just read. None where more like it cannot do without `feed`."""
        return None

    def skip(self, delta: Delta, count: int, last: bytes) -> Delta:
        """The fast path has sent `count` events, of which `last` is the latest. Returns them as one delta."""
        return delta


class Demand(NamedTuple):
    """A filter wants the turn ended, or else the generation cancelled and the turn recovered."""

    repair: Repair
    ends_turn: bool = False
    is_free: bool = False  # only a resume will do, and it counts against no bound
    repeats: int = 0  # bytes at the end of the reasoning that a resume leaves out


class Filter(ABC):
    """One rule that changes, holds or watches a turn's events. Most need only `feed` and `passes`."""

    acts_on: tuple[Text, ...] = (Reasoning, Answer)  # other text it neither changes nor holds
    demand: Demand | None = None  # looked at after each `feed`

    @abstractmethod
    def feed(self, events: list[Event], origin: Origin | None) -> list[Event]: ...

    def passes(self, event: Reasoning | Answer) -> bool:
        """Whether `feed` would give the event back at once. The fast path asks before it sends, and feeds later."""
        return type(event) not in self.acts_on

    def part_for(self, kind: Text) -> Filter | None:
        """What the fast path has to ask about such text, if anything."""
        return self if kind in self.acts_on else None

    def holds_back(self, event: Reasoning | Answer) -> int | None:
        """The characters at the end that `feed` would hold, as it gives the rest. None if it would do anything else."""
        return 0 if self.passes(event) else None

    def drop_demand(self) -> None:
        self.demand = None

    def judge(self, ending: Ending) -> tuple[list[Event], Ending]:
        """A generation has ended, and another may follow. Returns what can go out now, and the ending."""
        return [], ending

    @property
    def holds_the_answer(self) -> bool:
        """Whether there is one, and none of it has gone out."""
        return False

    def give_back(self) -> str:
        """A retry has begun. Returns the answer that was held, which is now reasoning."""
        return ""

    def go_on(self) -> None:
        """Another generation has begun."""
        self.demand = None

    def finish(self, ending: Ending) -> tuple[list[Event], Ending]:
        """No other generation follows. Returns what was held, and how the turn ends now."""
        return [], ending


class Sink(ABC):
    """Writes turn events for the client. Each method returns the bytes that can go out at once."""

    @property
    @abstractmethod
    def id(self) -> str: ...

    @property
    def upstream_id(self) -> str:
        """What the upstream calls the response, where a later request can refer to that."""
        return ""

    @property
    def is_stored_upstream(self) -> bool:
        """Whether the client has been given an id under which the upstream keeps this generation."""
        return False

    @abstractmethod
    def feed(self, events: list[Event], origin: Output, *, is_undecided: Callable[[], bool]) -> bytes:
        """`is_undecided` tells whether more of the origin's text is held, and will most likely come unchanged."""

    @abstractmethod
    def side_event(self, event: SideEvent) -> bytes: ...

    @abstractmethod
    def pause(self, events: list[Event]) -> bytes:
        """Another generation takes over."""

    @abstractmethod
    def end_choice(self, index: int, events: list[Event], ending: Ending) -> bytes: ...

    @abstractmethod
    def finish(self, ending: Ending, usage: Counts | None) -> bytes:
        """The rest of the stream, or the whole unstreamed body."""

    @abstractmethod
    def abort(self, failure: Failure) -> bytes:
        """An error ending that trusts none of the state, for use after a bug."""

    def keep_alive(self) -> bytes:
        """A sign of life that changes nothing, while the upstream is silent."""
        return KEEP_ALIVE

    @property
    def style(self) -> object:
        """What decides how plain text is written. A Shortcut holds only while this stays equal."""
        return None

    def fast_path(self, origin: Output, events: list[Event]) -> Shortcut | None:
        """For what it was just fed: one text, or none for held arguments. None if it has no short way."""
        return None


MakeSource = Callable[[Setup, UpstreamRequest], Source]
MakeFilter = Callable[[Setup], Filter | None]  # None where the request does not need it
MakeSink = Callable[[Setup, bool], Sink]  # for a stream, or for one body


class Parts(NamedTuple):
    """The parts for one request."""

    api: str
    sources: Mapping[str, MakeSource]  # by the upstream's route
    filters: Sequence[MakeFilter]
    sink: MakeSink
    on_empty: OnEmpty
    is_bridged: bool  # the client's wire format is not the upstream's
