"""What there is to know about one API."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from ..base.codec import Json, loads
from ..base.errors import BadRequest, Failure
from ..base.http import EVENT_STREAM, Headers
from ..base.sse import event_of
from ..engines import Engine
from ..harmony.read.ending import OnEmpty
from ..repairs import Repair
from ..request.conversation import Options, RequestFormat
from ..request.recall import AsReplayed, Key, Recalled, as_written
from ..request.refusals import REFUSED, ErrorResponse
from ..settings import Settings
from ..stream.protocols import MakeSink, MakeSource


class NeedsRoute(Exception):
    """A request cannot be bridged, as it needs what only the upstream's own route can give."""

    def __init__(self, field: str) -> None:
        self.field = field


class Peeker(Protocol):
    """Looks at the start of another model's response."""

    @property
    def may_pass(self) -> bool:
        """Whether the events so far would need no mending if the response were claimed."""

    def first_text(self, payload: Json, *, whole: bool) -> str | None:
        """The payload's text. None where it shows that the response is about something else."""


class Native(NamedTuple):
    """For an upstream that speaks the format too."""

    request: RequestFormat
    sources: Mapping[str, MakeSource]  # by route
    sink_for: Callable[[Json], MakeSink]
    peeker: Callable[[], Peeker]
    takes_remembered_reasoning: bool = True


class Use(Enum):
    """When a request takes the bridge."""

    OFF = auto()
    SPARE = auto()  # only if the upstream's own route will not do
    FIRST = auto()  # with that route to fall back on
    ALWAYS = auto()  # unless it needs that route


class Place(NamedTuple):
    """Where a request has arrived."""

    engine: Engine
    is_mounted: bool
    has_route: bool  # the host itself serves the path


class Context(NamedTuple):
    """What a translator may know besides the request."""

    engine: Engine
    recalled: Recalled | None = None  # what the request refers to; None where there is no memory


class Translation(NamedTuple):
    chat: Json
    sink: MakeSink
    repairs: frozenset[Repair] = frozenset()  # what was changed in order to fit
    needs_object_arguments: bool = False  # the format cannot hold a call that has any other
    bare_text_tools: frozenset[str] = frozenset()  # whose arguments need be no JSON
    reasoning_cap: int | None = None  # tokens
    as_replayed: AsReplayed = as_written
    as_remembered: Json | None = None  # the chat request that the memory's keys are made of, where that is another

    def added_to(self, options: Options) -> Options:
        """The chat request's options, with those that chat cannot spell."""
        tools = options.tools._replace(needs_objects=self.needs_object_arguments, bare_text=self.bare_text_tools)
        cap = options.reasoning_cap if self.reasoning_cap is None else self.reasoning_cap
        return replace(options, tools=tools, reasoning_cap=cap)

    @property
    def leaves_out_features(self) -> bool:
        """Whether an upstream with more than a model might have done more with the request."""
        return not self.repairs.isdisjoint((Repair.HOSTED_TOOL, Repair.VERBOSITY))


class Bridge(NamedTuple):
    """For serving the format from the upstream's chat route."""

    use_for: Callable[[Json, Settings, Place], Use]
    translate: Callable[[Json, Context], Translation]  # raises BadRequest or NeedsRoute
    headers_for_chat: Callable[[Headers], Headers] = list
    references: Callable[[Json, Recalled], list[Key]] = lambda request, recalled: []


class Api(NamedTuple):
    name: str  # in reports and metrics
    route: str  # how its paths end
    native: Native | None = None
    bridge: Bridge | None = None
    on_empty: OnEmpty | None = None  # where the format leaves the setting no choice
    may_stream_calls: bool = False
    error_body: Callable[[Failure], Json] = Failure.body
    stream_type: bytes = EVENT_STREAM
    error_event: Callable[[Json], bytes] = event_of  # for that body
    last_event: bytes = b""  # of every stream
    others_under: str = ""  # the folder of the upstream's other routes, where that is not this route's
    marked_by: tuple[str, ...] = ()  # where other kinds of request have such a path: the fields that ours have
    has_common_path: bool = False  # apps have one of that name too, with a format of their own
    replays_call_ids: bool = True  # its clients can be relied on to
    history_field: str = ""  # where a request with nothing in that field passes as it is
    reference_field: str = ""  # in which a request names an earlier response
    count_field: str = ""  # set where the route only counts a prompt's tokens: the field of its answer

    def marks_at(self, path: str) -> tuple[str, ...]:
        """None where the path alone says that the request is for a model."""
        return () if path.endswith(f"/v1/{self.route}") else self.marked_by

    def error_ending(self, failure: Failure) -> bytes:
        """Ends a stream of which nothing else is known."""
        return self.error_event(self.error_body(failure)) + self.last_event

    def prefix_of(self, path: str) -> str:
        """What the upstream's other routes begin with."""
        return path.removesuffix(self.route) + self.others_under

    def is_own(self, route: str) -> bool:
        """Whether a request to that route of the upstream goes to the path that the client has used."""
        return self.native is not None and route == self.native.request.route

    def path_for(self, path: str, route: str) -> str:
        """Of that route of the upstream. `path` is the client's."""
        if self.is_own(route):
            return path
        prefix = self.prefix_of(path)
        return prefix.removesuffix("v1/") + route[1:] if route.startswith("/") else prefix + route

    def first_translation(self, request: Json, use: Use, context: Context) -> Translation | None:
        """None where it is not to be bridged. Raises NeedsRoute where it has to leave the bridge."""
        if self.bridge is None or use in (Use.OFF, Use.SPARE):
            return None
        try:
            translation = self.bridge.translate(request, context)
        except BadRequest as bad:
            if use is Use.ALWAYS or self.native is None:
                raise
            raise NeedsRoute(bad.failure.param or "") from None  # the upstream may know better
        if translation.leaves_out_features and context.engine.may_be_hosted:
            raise NeedsRoute("tools" if Repair.HOSTED_TOOL in translation.repairs else "text")
        return translation

    def translation_after(self, error: ErrorResponse, body: bytes, context: Context) -> Translation | None:
        """Where the bridge may serve a request that the upstream's own route has turned away."""
        is_missing = error.lacks_the_route
        if self.bridge is None or not (is_missing or error.status in REFUSED):
            return None
        try:
            translation = self.bridge.translate(loads(body), context)
        except NeedsRoute as needs:
            if not is_missing:
                return None
            problem = f"needs a /{self.route} route of the upstream's own, and it has none"
            raise BadRequest(needs.field, problem) from None
        except BadRequest:
            if not is_missing:
                return None
            raise
        has_attachments = not translation.repairs.isdisjoint((Repair.ATTACHMENT, Repair.TOOL_IMAGE))
        return translation if is_missing or translation.leaves_out_features or has_attachments else None

    def has_own_route_after(self, error: ErrorResponse, use: Use) -> bool:
        """Where no setting has asked for the bridge, it must not fail a request that the upstream could serve."""
        may_be_our_doing = self.native is not None and error.may_differ_by_route
        return use is Use.FIRST and (error.lacks_the_route or may_be_our_doing)
