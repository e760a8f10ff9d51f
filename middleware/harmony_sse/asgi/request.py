"""Chooses the plan and the parts for one request, from its wire format and from what is known of the upstream."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from time import monotonic
from typing import NamedTuple, TypeVar

from msgspec.structs import replace
from starlette.types import ASGIApp, Scope

from ..apis import chat, deployment_in
from ..apis.api import Api, Context, Native, NeedsRoute, Use
from ..apis.responses.references import RenamedResponses
from ..background import in_thread
from ..base.codec import Json, as_object, as_text, dumps
from ..base.errors import BadRequest, Failure, LimitExceeded, Refusal
from ..base.http import REQUEST_ID, credentials_in, header
from ..engines import ADAPTER_HEADER, Engine, Model
from ..harmony.read.ending import OnEmpty
from ..memory.memory import ClientMemory, Memory, owner_of
from ..request.conversation import Options, RequestFormat
from ..request.plan import Plan
from ..request.prompt import Library, Unrenderable, as_the_engine_reads, render_prompt
from ..request.recall import Notes, Recalled, as_written, gaps_in
from ..request.refusals import Change, ErrorResponse
from ..request.routing import Mount, Routing, for_engine
from ..request.upstream_request import COMPLETIONS, Prepared
from ..settings import REASONING_FIELDS, Settings
from ..stream.filters import FILTERS
from ..stream.protocols import Parts, Setup
from ..stream.reply import Reply
from ..stream.usage import Usage
from ..telemetry.reporter import Reporter
from ..telemetry.summary import Caller
from ..upstream.calls import sibling
from ..upstream.discovery import MAX_WAIT, Discovery, status_of_listing
from ..upstream.host import Host, Served
from ..upstream.limits import KnownLimits, Target
from ..upstream.vocabulary import Libraries
from .body import Body, has_key, model_in
from .courses import Course, Courses
from .sniffer import RouteSniffer, Sniffer

T = TypeVar("T")

_FIELD_HEADER = "X-Harmony-Reasoning-Field"
_LARGE = 256 << 10  # bytes; a larger request is worked on in a thread
_MAX_TOKENS = 1 << 20  # a client counts in order to learn that a prompt is too long, so this is past any context
_UNAUTHORIZED = (401, 403)


class Job(NamedTuple):
    """All that is needed to serve one request on one course."""

    api: Api
    target: Target
    plan: Plan
    first: Prepared
    reply: Reply
    sniffer: Sniffer | None  # for a request that only its response can make ours
    visit: ClientMemory | None
    caller: Caller
    other_course: Callable[[ErrorResponse], Awaitable[Job | None]] | None  # for when the upstream turns it away


class Count(NamedTuple):
    """The answer to a request that only wants to know the size of its prompt."""

    tokens: int


class _Case(NamedTuple):
    """What is known of a request, whichever course it takes."""

    scope: Scope
    name: str
    model: Model
    is_claimed: bool
    courses: Courses
    visit: ClientMemory | None
    caller: Caller
    deadline: float  # of the wait for the vocabulary


class Assembly:
    def __init__(
        self,
        app: ASGIApp,
        host: Host,
        settings: Settings,
        limitations: KnownLimits,
        renamed: RenamedResponses,
        reporter: Reporter,
    ) -> None:
        self._renamed = renamed
        self.libraries = Libraries(settings, reporter)
        self._app = app
        self._host = host
        self._settings = settings
        self._limitations = limitations
        self._reporter = reporter
        self._discovery = Discovery(app, settings, reporter)
        has_memory = settings.memory != "off" and settings.mode == "repair"
        self._memory = Memory(settings, reporter) if has_memory else None

    async def job_for(self, api: Api, body: Body, scope: Scope) -> Job | Count | None:
        """None for a request that is not ours to touch, such as one that is not JSON."""
        read_at = monotonic()
        deadline = read_at + MAX_WAIT
        request = await _work(len(body.data) > _LARGE, body.parse)
        if not all(key in (request or ()) for key in api.marks_at(scope["path"])):
            return None
        use = self._use_of_bridge(api, request, scope)
        if request is None or (api.native is None and use is Use.OFF):
            self._reporter.count_unprotected("not_json" if request is None else "own_route")
            return None
        if api.history_field and not request.get(api.history_field):
            return None
        name = as_text(request.get("model"))
        model = await self._discovery.model(name, scope, api, deadline)
        deployment = deployment_in(scope["path"])
        is_claimed = self._settings.claims(name, deployment, *model.names)
        if not is_claimed and (api.native is None or body.is_compressed):
            self._reporter.count_unprotected("not_claimed")
            return None
        if api.count_field:
            return await self._count(api, scope, request, model, deadline)
        visit = self._visit(api, scope) if is_claimed else None
        use = use if is_claimed else Use.OFF
        context = Context(model.engine, await _references(api, request, visit) if use is not Use.OFF else None)
        credentials = credentials_in(scope["headers"])
        data = body.data
        if renamed := self._renamed.upstreams_id(credentials, as_text(request.get(api.reference_field))):
            request = {**request, api.reference_field: renamed}
            data = await in_thread(dumps, request)
        courses = Courses(api, data, use, context)
        request_id = header(scope["headers"], REQUEST_ID).decode("latin-1")
        caller = Caller(name or deployment or next(iter(model.names), ""), request_id, credentials, read_at)
        case = _Case(dict(scope), name, model, is_claimed, courses, visit, caller, deadline)
        course = await _work(len(body.data) > _LARGE or bool(context.recalled), partial(courses.first, request))
        job = await self._job(case, course)
        if courses.use is Use.OFF:
            return job
        return job._replace(other_course=partial(self._other_job, case, is_bridged=course.translation is not None))

    async def claims_unread(self, api: Api, body: Body, scope: Scope) -> bool:
        """Whether a request that cannot be parsed here may be for a claimed model. It must not go on unprotected."""
        if api.native is None and self._use_for(api, {}, scope) is Use.OFF:
            return False
        name = await in_thread(model_in, body.data)
        if name is None and not body.is_whole:
            return has_key(body.data, "messages") or has_key(body.data, "input")  # its model may come later
        if body.is_whole and not all(has_key(body.data, key) for key in api.marks_at(scope["path"])):
            return False
        model = await self._discovery.model(name or "", scope, api, monotonic() + MAX_WAIT)
        return self._settings.claims(name or "", deployment_in(scope["path"]), *model.names)

    def _visit(self, api: Api, scope: Scope) -> ClientMemory | None:
        if self._memory is None:
            return None
        return ClientMemory(self._memory, owner_of(api.prefix_of(scope["path"]), scope["headers"]))

    async def _count(self, api: Api, scope: Scope, request: Json, model: Model, deadline: float) -> Count | None:
        library = await self.libraries.any_library(deadline)
        tokens = await count_tokens(self._app, scope, api, request, model.engine, library) if library else None
        return None if tokens is None else Count(tokens)

    async def _other_job(self, case: _Case, complaint: ErrorResponse, *, is_bridged: bool) -> Job | None:
        choose = case.courses.instead_of_bridge if is_bridged else case.courses.instead_of_own
        course = await in_thread(choose, complaint)
        return await self._job(case, course) if course else None

    async def _job(self, case: _Case, course: Course) -> Job:
        settings = self._settings
        api = case.courses.api
        translation = course.translation
        is_unread = translation is None and api.native is None  # it goes, and comes back, as it is
        upstream = chat.NATIVE if translation or api.native is None else api.native
        options = Options(case.name, is_claimed_by_name=False) if is_unread else self._options(case, course, upstream)
        target = Target(api.prefix_of(case.scope["path"]), upstream.request.route, case.model.engine.name, case.name)
        plan = await self._plan(case, target, course.body, upstream.request, options)
        is_large = len(course.body) > _LARGE
        notes = Notes() if case.visit else None
        if case.visit and upstream is chat.NATIVE and not is_unread:
            history = (translation.as_remembered if translation else None) or course.request
            gaps = await _work(is_large, lambda: gaps_in(upstream.request.read(history)))
            plan = replace(plan, remembered=await case.visit.reasoning(gaps))
            notes = Notes(gaps.history, translation.as_replayed if translation else as_written)
        first = await _first_request(plan, course.request, is_large=is_large)

        sink = translation.sink if translation else upstream.sink_for(course.request)
        on_empty = api.on_empty or OnEmpty[settings.on_empty.upper()]
        is_bridged = translation is not None
        parts = Parts(api.name, upstream.sources, FILTERS, sink, on_empty, is_bridged)
        repairs = set(translation.repairs if translation else ())
        tools = options.tools._replace(may_grow=plan.routing.gets_prompt_last and not options.tools.is_forbidden)
        may_have_guardrail = plan.routing.mount.may_have_guardrail
        options = replace(
            options, tools=tools, reasoning_cap=plan.routing.reasoning_cap, may_have_guardrail=may_have_guardrail
        )
        vocabulary = plan.library.vocabulary if plan.library else None
        reply = Reply(parts, Setup(options, settings, plan.model, repairs, {}, Usage(), notes, vocabulary))
        sniffer = None
        if not options.is_claimed_by_name:
            sniffer = (RouteSniffer if is_unread else Sniffer)(upstream.peeker(), settings.max_body_bytes)
        return Job(api, target, plan, first, reply, sniffer, case.visit, case.caller, None)

    async def _plan(self, case: _Case, target: Target, body: bytes, format: RequestFormat, options: Options) -> Plan:
        engine = case.model.engine
        can_use_library = case.is_claimed and (options.may_be_tapped or options.fits_completions)
        library = await self.libraries.library(engine, case.deadline) if can_use_library else None
        mount = self._mount(case, format.route) if case.is_claimed and (engine.tap or library) else Mount()
        limitations = self._limitations.about(target, case.caller.credentials)
        routing = Routing(options, self._settings, engine, limitations, library is not None, mount)
        return Plan(
            body, format, options, self._settings, self._limitations.corrected(target, case.model), library, routing
        )

    def _mount(self, case: _Case, route: str) -> Mount:
        host = self._host
        api = case.courses.api
        own = sibling(case.scope, api, route)
        may_have_guardrail = self._settings.engine == "auto" and host.has_other_code(own, case.model.engine)
        # A wildcard passes on what the host has not thought of, and so has not guarded.
        is_unguarded = may_have_guardrail and host.served(sibling(case.scope, api, COMPLETIONS)) is Served.BY_WILDCARD
        return Mount(may_have_guardrail, host.served(own) is not Served.NOT, may_use_completions=not is_unguarded)

    def _use_of_bridge(self, api: Api, request: Json | None, scope: Scope) -> Use:
        """Where the bridge is always used, the upstream may have no such route. So a bad request is refused here."""
        use = self._use_for(api, request or {}, scope)
        if use is Use.ALWAYS and request is None:
            raise BadRequest("body", "must be a JSON object")
        if use is Use.ALWAYS and not as_text(as_object(request).get("model")):
            raise BadRequest("model", "must be a model's name")
        return use

    def _use_for(self, api: Api, request: Json, scope: Scope) -> Use:
        if api.bridge is None or self._settings.mode == "observe":
            return Use.OFF
        # The operator has guarded the paths that the host serves, and knows of no other.
        return api.bridge.use_for(request, self._settings, self._host.served(scope) is Served.BY_NAME)

    def _options(self, case: _Case, course: Course, upstream: Native) -> Options:
        settings = self._settings
        options = upstream.request.options(course.request)
        if case.is_claimed and options.choices > settings.max_choices:
            raise LimitExceeded("the number of choices", f"max_choices={settings.max_choices}")
        if course.translation:
            options = course.translation.added_to(options)
        recovers_bad_calls = settings.on_bad_call == "recover" and bool(options.tools.names) and options.tools.offered
        streams_calls = case.courses.api.may_stream_calls and settings.tool_calls == "stream"
        tools = options.tools._replace(
            streams=streams_calls and not recovers_bad_calls, recovers_bad_calls=recovers_bad_calls
        )
        names_an_adapter = bool(header(case.scope["headers"], ADAPTER_HEADER))
        options = replace(
            options,
            is_claimed_by_name=case.is_claimed,
            tools=tools,
            reasoning_field=self._reasoning_field(case.scope, is_claimed=case.is_claimed),
            fits_completions=options.fits_completions and not names_an_adapter,
        )
        return for_engine(options, case.model.engine, settings)

    def _reasoning_field(self, scope: Scope, *, is_claimed: bool) -> str:
        wanted = header(scope["headers"], b"x-harmony-reasoning-field").decode("latin-1").strip().lower()
        if wanted in REASONING_FIELDS:
            return wanted
        if wanted and is_claimed and self._settings.mode == "repair":
            raise BadRequest(_FIELD_HEADER, f"must be one of {', '.join(REASONING_FIELDS)}")
        return self._settings.reasoning_field


async def _references(api: Api, request: Json, visit: ClientMemory | None) -> Recalled | None:
    return await visit.references(partial(api.bridge.references, request)) if visit and api.bridge else None


async def _work(is_slow: bool, work: Callable[[], T]) -> T:
    return await in_thread(work) if is_slow else work()


async def _first_request(plan: Plan, request: Json, *, is_large: bool) -> Prepared:
    if is_large:
        return await in_thread(lambda: plan.first(plan.read(request)))
    conversation = plan.read(request)
    return await _work(plan.is_slow(conversation), partial(plan.first, conversation))


async def count_tokens(
    app: ASGIApp, scope: Scope, api: Api, request: Json, engine: Engine, library: Library
) -> int | None:
    """None for a prompt that cannot be rendered here."""
    status = await status_of_listing(app, scope, api)  # no other request would show the key to the upstream
    if status in _UNAUTHORIZED:
        raise Refusal(Failure("the upstream refuses these credentials", "unauthorized", status))
    return await in_thread(_count, api, request, engine, library)


def _count(api: Api, request: Json, engine: Engine, library: Library) -> int | None:
    if api.bridge is None:
        return None
    try:
        fields = api.bridge.translate(request, Context(engine)).chat
    except NeedsRoute as needs:
        raise BadRequest(needs.field, "cannot be counted, as the model cannot read it") from None
    format = chat.NATIVE.request
    fields = format.with_change(fields, Change.EFFORT, frozenset(), engine) or fields
    conversation = as_the_engine_reads(format.read(fields), format.options(fields), engine)
    try:
        return len(render_prompt(conversation, engine, library, _MAX_TOKENS))
    except Unrenderable:
        return None
