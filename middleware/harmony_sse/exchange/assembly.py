"""Chooses the plan and the parts for one request, from its wire format and from what is known of the upstream."""

from __future__ import annotations

from functools import partial
from time import monotonic
from typing import NamedTuple

from starlette.types import ASGIApp, Scope

from ..base.codec import Json, as_text, dumps
from ..base.errors import BadRequest, LimitExceeded
from ..engines import ADAPTER_HEADER
from ..filters import FILTERS
from ..harmony.ending import OnEmpty
from ..pipeline.parts import MakeSink, Parts
from ..pipeline.reply import Reply
from ..request.options import Options
from ..request.plan import Plan
from ..request.upstream_request import Prepared
from ..request.ways import Ways, for_engine
from ..settings import REASONING_FIELDS, Settings
from ..wires import chat
from ..wires.wire import Bridge, Native, NeedsRoute, Wire
from .background import in_thread
from .body import Body
from .discovery import MAX_WAIT, Discovery
from .host import is_next_to_engine
from .lessons import Lessons, Target
from .library import Libraries
from .messages import header
from .reporter import Reporter
from .sniffer import Sniffer

_FIELD_HEADER = "X-Harmony-Reasoning-Field"
_LARGE = 256 << 10  # bytes; a larger request is worked on in a thread


class Job(NamedTuple):
    """All that is needed to serve one request."""

    wire: Wire
    target: Target
    plan: Plan
    first: Prepared
    reply: Reply
    sniffer: Sniffer | None  # for a request that only its response can make ours


class _Way(NamedTuple):
    """How a request reaches the upstream."""

    upstream: Native
    request: Json
    body: bytes
    sink: MakeSink
    is_bridged: bool = False
    needs_route_for: str | None = None  # the field that kept it off the bridge


class Assembly:
    def __init__(self, app: ASGIApp, settings: Settings, lessons: Lessons, reporter: Reporter) -> None:
        self.libraries = Libraries(settings, reporter)
        self._app = app
        self._settings = settings
        self._lessons = lessons
        self._discovery = Discovery(app, settings, reporter)

    async def job_for(self, wire: Wire, body: Body, scope: Scope) -> Job | None:
        """None for a request that is not ours to touch, such as one that is not JSON."""
        settings = self._settings
        deadline = monotonic() + MAX_WAIT
        is_large = len(body.data) > _LARGE
        request = await in_thread(body.parse) if is_large else body.parse()
        bridge = self._bridge(wire, request)
        if request is None or (wire.marked_by and wire.marked_by not in request):
            return None
        name = as_text(request.get("model"))
        model = await self._discovery.model(name, scope, wire, deadline)
        is_claimed = settings.claims(name, *model.names)
        find_way = partial(_way_for, wire, bridge if is_claimed else None, request, body.data)
        way = await in_thread(find_way) if is_large else find_way()
        if way is None:
            return None

        format = way.upstream.request
        options = self._options(wire, format.options(way.request), scope, is_claimed=is_claimed)
        options = for_engine(options, model.engine, settings)
        target = Target(wire.prefix_of(scope["path"]), format.route, model.engine.name, name)
        can_use_library = is_claimed and (options.may_be_tapped or options.fits_completions)
        library = await self.libraries.library(model.engine, deadline) if can_use_library else None
        is_direct = can_use_library and is_next_to_engine(self._app, scope, model.engine)
        ways = Ways(options, settings, model.engine, self._lessons.about(target), library is not None, is_direct)
        model = self._lessons.corrected(target, model)
        plan = Plan(way.body, format, options, settings, model, library, ways, way.needs_route_for)
        first = await _first_request(plan, way.request, is_large=is_large)

        on_empty = wire.on_empty or OnEmpty[settings.on_empty.upper()]
        parts = Parts(wire.api, way.upstream.sources, FILTERS, way.sink, on_empty, way.is_bridged)
        sniffer = None if is_claimed else Sniffer(way.upstream.peeker(), settings.max_body_bytes)
        return Job(wire, target, plan, first, Reply(parts, options, settings, model), sniffer)

    def _bridge(self, wire: Wire, request: Json | None) -> Bridge | None:
        """The bridge, if it is on. The upstream may then have no such route, so a bad request is refused here."""
        bridge = wire.bridge
        if bridge is None or self._settings.mode == "observe" or not bridge.is_on(self._settings):
            return None
        if request is None:
            raise BadRequest("body", "must be a JSON object")
        if not as_text(request.get("model")):
            raise BadRequest("model", "must be a model's name")
        return bridge

    def _options(self, wire: Wire, options: Options, scope: Scope, *, is_claimed: bool) -> Options:
        settings = self._settings
        if is_claimed and options.choices > settings.max_choices:
            raise LimitExceeded("the number of choices", f"max_choices={settings.max_choices}")
        streams_calls = wire.may_stream_calls and settings.tool_calls == "stream"
        names_an_adapter = bool(header(scope["headers"], ADAPTER_HEADER))
        return options._replace(
            fits_completions=options.fits_completions and not names_an_adapter,
            is_claimed_by_name=is_claimed,
            tools=options.tools._replace(streams=True) if streams_calls else options.tools,
            reasoning_field=self._reasoning_field(scope, is_claimed=is_claimed),
        )

    def _reasoning_field(self, scope: Scope, *, is_claimed: bool) -> str:
        wanted = header(scope["headers"], b"x-harmony-reasoning-field").decode("latin-1").strip().lower()
        if wanted in REASONING_FIELDS:
            return wanted
        if wanted and is_claimed and self._settings.mode == "repair":
            raise BadRequest(_FIELD_HEADER, f"must be one of {', '.join(REASONING_FIELDS)}")
        return self._settings.reasoning_field


def _way_for(wire: Wire, bridge: Bridge | None, request: Json, body: bytes) -> _Way | None:
    needs_route_for = None
    if bridge:
        try:
            translated = bridge.to_chat(request)
            return _Way(chat.NATIVE, translated, dumps(translated), bridge.sink_for(request), is_bridged=True)
        except NeedsRoute as needs:
            needs_route_for = needs.field
    if wire.native is None:
        return None
    return _Way(wire.native, request, body, wire.native.sink, needs_route_for=needs_route_for)


async def _first_request(plan: Plan, request: Json, *, is_large: bool) -> Prepared:
    if is_large:
        return await in_thread(lambda: plan.first(plan.read(request)))
    conversation = plan.read(request)
    return await in_thread(plan.first, conversation) if plan.is_slow(conversation) else plan.first(conversation)
