"""The three kinds of part that a reply is made of. A source and a sink meet only at turn events."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ..base.codec import Json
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
from .facts import Fact, Origin, Output
from .slots import SlotFinder
from .usage import Counts, Usage


class Demand(NamedTuple):
    """A filter wants the turn ended, or else the generation cancelled and the turn recovered."""

    repair: Repair
    ends_turn: bool = False
    is_free: bool = False  # only a resume will do, and it counts against no bound
    repeats: int = 0  # bytes at the end of the reasoning that a resume leaves out


class Setup(NamedTuple):
    """What every part of one reply may need."""

    options: Options
    settings: Settings
    model: Model
    repairs: set[Repair]
    demands: dict[Repair, Demand]  # filters leave them here, and whoever feeds the reply decides on them
    usage: Usage
    notes: Notes | None = None  # set where there is a memory
    vocabulary: Vocabulary | None = None  # of the upstream's prompt


class Source(ABC):
    """Reads one upstream response into facts."""

    content: Content  # what is known of its text before any has come
    vocabulary: Vocabulary | None = None  # of its token ids, where they were asked for
    names_finish_reason = False  # its reason is meant for the client, so to give another is a repair
    may_cut_a_failed_turn = False  # it may report a parse error by nothing more than a cut connection
    ends_at_done = False  # `[DONE]` says that the response is complete
    arguments_event = b""  # the name of the events that hold a call's arguments, where they have their own
    unparsed_key = ""  # of a member of its events that is large, and seldom needed

    @abstractmethod
    def feed(self, raw: bytes, payload: Json) -> Sequence[Fact]:
        """One event of a stream."""

    @abstractmethod
    def feed_whole(self, body: bytes, payload: Json) -> Sequence[Fact] | None:
        """An unstreamed response. None where it is no turn."""

    def finish(self) -> Sequence[Fact]:
        """Nothing more comes."""
        return ()


class Filter(ABC):
    """One rule that changes, holds or watches a turn's events. Most need only `feed`."""

    @abstractmethod
    def feed(self, events: list[Event], origin: Origin | None) -> list[Event]: ...

    def judge(self, ending: Ending) -> tuple[list[Event], Ending]:
        """A generation has ended, and another may follow. Returns what can go out now, and the ending."""
        return [], ending

    def finish(self, ending: Ending) -> tuple[list[Event], Ending]:
        """No other generation follows. Returns what was held, and how the turn ends now."""
        return [], ending


class Sink(ABC):
    """Writes turn events for the client. Each method returns the bytes that can go out at once."""

    id = ""  # of the response
    upstream_id = ""  # what the upstream calls it, where a later request can refer to that
    is_stored_upstream = False  # the client has been given an id under which the upstream keeps this generation

    @abstractmethod
    def feed(self, events: list[Event], origin: Origin, is_undecided: Callable[[], bool]) -> bytes:
        """`is_undecided` tells whether more of the origin's text is held, and will most likely come unchanged."""

    @abstractmethod
    def finish(self, ending: Ending, usage: Counts | None) -> bytes:
        """The rest of the stream, or the whole unstreamed body."""

    def keep_alive(self) -> bytes:
        """A sign of life that changes nothing."""
        return KEEP_ALIVE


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
    is_bridged: bool  # the client's API is not the upstream's


# A stream takes the fast path only if all its parts are of the kinds below.


class FastSource(Source):
    numbers_tokens = False  # it makes up the ids from the text, so they need no slot
    odd_texts: tuple[str, ...] = ()  # text that holds one of them needs the general path

    @abstractmethod
    def finder_for(self, output: Output) -> SlotFinder | None:
        """For the slots of an event that it has just read. None where more like it cannot do without `feed`."""

    @abstractmethod
    def skip(self, delta: Delta, count: int, last: bytes) -> Delta:
        """The fast path has sent `count` events, of which `last` is the latest. Returns them as one delta."""


class FastFilter(Filter):
    """It is asked before text is sent, and fed that text later."""

    acts_on: tuple[Text, ...] = ()  # other text it neither changes nor holds

    def holds_back(self, text: str) -> int | None:
        """The characters at the end that `feed` would hold, as it gives the rest. None if it would do anything else."""
        return None


class Shortcut(NamedTuple):
    """How a sink writes more events like one that it has just written. With no field set, it writes nothing."""

    keeps_bytes: bool = False  # an event whose text stays as it is goes out as it came
    rewritten: bytes = b""  # that event, written anew
    has_extras: bool = False  # which must go out with it, whatever becomes of its text
    render: Callable[[str], bytes | None] | None = None  # the bytes for an event's text; None for the event as it came


class FastSink(Sink):
    style: object = None  # a Shortcut holds only while this stays equal

    @abstractmethod
    def shortcut(self, origin: Output, event: Reasoning | Answer | None) -> Shortcut | None:
        """For what it was just fed: one text, or none for held arguments. None if it has no shortcut."""
