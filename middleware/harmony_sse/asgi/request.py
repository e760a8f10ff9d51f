"""Reads a client's request, decides whether it is ours and how it is served, and makes its plan and its reply."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import TypeVar

from msgspec.structs import replace
from starlette.types import ASGIApp, Scope

from ..apis import chat, deployment_in
from ..apis.api import Api, Context, Native, NeedsRoute, Place, Translation, Use
from ..apis.responses.references import RenamedResponses
from ..background import in_thread
from ..base.codec import Json, as_text, dumps, loads
from ..base.errors import BadRequest, LimitExceeded
from ..base.http import REQUEST_ID, credentials_in, header
from ..engines import ADAPTER_HEADER, GENERIC, RENDER_ONLY, Engine, Model
from ..harmony.read.ending import OnEmpty
from ..harmony.read.tokens import Numbering
from ..harmony.tools import Tools
from ..memory.memory import ClientMemory, Memory
from ..request.conversation import Options, RequestFormat
from ..request.plan import Plan
from ..request.prompt import Library
from ..request.recall import Gaps, Notes, Recalled, as_written, gaps_in, without_ids
from ..request.recovery import RetryBudget
from ..request.refusals import ErrorResponse
from ..request.routing import Mount, Routing, for_engine
from ..request.upstream_request import Prepared
from ..settings import REASONING_FIELDS, Settings
from ..stream.filters import FILTERS
from ..stream.protocols import Parts, Setup
from ..stream.reply import Reply
from ..stream.usage import Usage
from ..telemetry.reporter import Reporter
from ..telemetry.summary import Caller
from ..upstream.calls import Scopes
from ..upstream.discovery import MAX_WAIT, Discovery
from ..upstream.host import Host, Served
from ..upstream.limits import KnownLimits, Target
from ..upstream.vocabulary import Libraries
from .body import Body, BodyBudget, has_key, model_in
from .counting import count_tokens
from .sniffer import FormatSniffer, RouteSniffer, Sniffer

T = TypeVar("T")

_FIELD_HEADER = "X-Harmony-Reasoning-Field"
_LARGE = 256 << 10  # bytes; a larger request is worked on in a thread
_TOP_FIELD = re.compile(r"[.\[]")  # what follows may be a client's own words
_LEFT_BRIDGE = "a request to /{route} went to the upstream's own route, which has no tap and no resume, because {why}"


class Shared:
    """What all the requests of one middleware have in common."""

    def __init__(self, app: ASGIApp, settings: Settings, load_library: Callable[[], Library]) -> None:
        self.app = app
        self.settings = settings
        self.reporter = Reporter(settings)
        self.host = Host(app)
        self.discovery = Discovery(app, settings, self.reporter)
        self.libraries = Libraries(settings, self.reporter, load_library)
        self.limits = KnownLimits(self.reporter)
        self.renamed = RenamedResponses()
        self.retry_budget = RetryBudget(settings.retry_budget)
        self.body_budget = BodyBudget(settings.max_total_body_bytes)
        self.memory = Memory(settings, self.reporter) if settings.memory != "off" else None


@dataclass(slots=True)
class ClientRequest:
    """It goes to the upstream's own route for its API, or over the bridge to chat. It may change between them once."""

    shared: Shared
    api: Api
    scopes: Scopes
    body: bytes
    caller: Caller
    model_name: str
    model: Model
    is_claimed: bool  # by its model's name
    use: Use  # of the bridge
    context: Context
    memory: ClientMemory | None
    # For the route that it takes.
    target: Target = field(init=False)
    plan: Plan = field(init=False)
    first: Prepared = field(init=False)
    reply: Reply = field(init=False)
    sniffer: Sniffer | None = field(init=False)  # where only its response can make it ours
    _why_not_bridged: str = ""

    async def prepare(self, fields: Json) -> None:
        is_slow = len(self.body) > _LARGE or bool(self.context.recalled)
        try:
            translation = await _work(is_slow, partial(self.api.first_translation, fields, self.use, self.context))
        except NeedsRoute as needs:
            translation = None
            self._why_not_bridged = f"of its `{_TOP_FIELD.split(needs.field)[0]}`"
        if translation:
            await self._prepare(translation.chat, await _work(is_slow, partial(dumps, translation.chat)), translation)
        else:
            await self._prepare(fields, self.body, None)

    async def change_route(self, error: ErrorResponse) -> bool:
        """The upstream has turned it away. Returns whether it is now prepared for the other route."""
        if self.use is Use.OFF:
            return False
        if self.reply.parts.is_bridged:
            if not self.api.has_own_route_after(error, self.use):
                return False
            self._why_not_bridged = "the chat route turned it away"
            await self._prepare(await in_thread(loads, self.body), self.body, None)
        else:
            translation = await in_thread(self.api.translation_after, error, self.body, self.context)
            if translation is None:
                return False
            await self._prepare(translation.chat, await in_thread(dumps, translation.chat), translation)
        self.use = Use.OFF
        return True

    def note_route(self, *, has_passed: bool) -> None:
        """Call at its end. `has_passed`: its response has gone out as it came."""
        reporter = self.shared.reporter
        has_left_bridge = self._why_not_bridged and not self.reply.parts.is_bridged
        if has_left_bridge:
            reporter.warn_once(_LEFT_BRIDGE.format(route=self.api.route, why=self._why_not_bridged))
            reporter.count_unprotected("own_route")
        elif has_passed and self.sniffer:
            reporter.count_unprotected(self.sniffer.reason)

    async def _prepare(self, fields: Json, body: bytes, translation: Translation | None) -> None:
        """`fields` and `body` are the request in the upstream's API."""
        api = self.api
        is_unread = translation is None and api.native is None  # it goes, and comes back, as it is
        upstream = chat.NATIVE if translation or api.native is None else api.native
        mount = self._mount(upstream.request.route)
        is_known = translation is not None or (self.model.engine.has_ollama_api and not mount.may_have_guardrail)
        may_have_another_format = self.is_claimed and api.has_common_path and not is_known
        if is_unread:
            options = Options(self.model_name, is_claimed_by_name=False)
        else:
            options = self._options(upstream.request, fields, translation)
        if may_have_another_format:  # so the request goes as it came
            options = replace(options, is_claimed_by_name=False, stop_strings=())
        plan = await self._plan(body, upstream.request, options, mount)
        is_large = len(body) > _LARGE
        notes = Notes() if self.memory else None
        if self.memory and upstream.takes_remembered_reasoning and options.is_claimed_by_name:
            history = (translation.as_remembered if translation else None) or fields
            gaps = await _work(is_large, partial(self._gaps, upstream.request, history))
            plan = replace(plan, remembered=await self.memory.reasoning(gaps))
            as_replayed = translation.as_replayed if translation else as_written
            notes = Notes(gaps.history, as_replayed, uses_ids=api.replays_call_ids)
        self.plan = plan
        self.first = await _first_request(plan, fields, is_large=is_large)
        self.reply = self._reply(upstream, fields, translation, notes)
        self.sniffer = None
        if not options.is_claimed_by_name:
            kind = RouteSniffer if is_unread else FormatSniffer if may_have_another_format else Sniffer
            self.sniffer = kind(upstream.peeker(), api.stream_type, plan.settings.max_body_bytes)

    def _mount(self, route: str) -> Mount:
        if not self.is_claimed:
            return Mount()
        is_named = self.shared.settings.engine != "auto"
        return self.shared.host.mount(self.scopes, route, self.model.engine, is_named=is_named)

    def _gaps(self, format: RequestFormat, request: Json) -> Gaps:
        conversation = format.read(request)
        return gaps_in(conversation if self.api.replays_call_ids else without_ids(conversation))

    def _options(self, format: RequestFormat, fields: Json, translation: Translation | None) -> Options:
        settings = self.shared.settings
        options = format.options(fields)
        if self.is_claimed and options.choices > settings.max_choices:
            raise LimitExceeded("the number of choices", f"max_choices={settings.max_choices}")
        if translation:
            options = translation.added_to(options)
        on_bad_call = _on_bad_call(settings, options.tools)
        streams_calls = self.api.may_stream_calls and settings.tool_calls == "stream" and on_bad_call != "recover"
        checks_all = self.model.engine.checks_every_call and not streams_calls
        contract = format.contract(fields, on_bad_call, checks_all=checks_all)
        names_an_adapter = bool(header(self.scopes.headers, ADAPTER_HEADER))
        options = replace(
            options,
            is_claimed_by_name=self.is_claimed,
            tools=options.tools._replace(streams=streams_calls),
            contract=contract,
            reasoning_field=self._reasoning_field(),
            fits_completions=options.fits_completions and not names_an_adapter,
        )
        return for_engine(options, self.model.engine)

    def _reasoning_field(self) -> str:
        wanted = header(self.scopes.headers, b"x-harmony-reasoning-field").decode("latin-1").strip().lower()
        if wanted in REASONING_FIELDS:
            return wanted
        if wanted and self.is_claimed:
            raise BadRequest(_FIELD_HEADER, f"must be one of {', '.join(REASONING_FIELDS)}")
        return self.shared.settings.reasoning_field

    async def _plan(self, body: bytes, format: RequestFormat, options: Options, mount: Mount) -> Plan:
        shared = self.shared
        engine = self.model.engine
        target = Target(self.scopes.prefix, format.route, engine.name, self.model_name, self.caller.credentials)
        self.target = target
        can_use_library = options.is_claimed_by_name and (options.may_be_tapped or options.fits_completions)
        library = await shared.libraries.library(engine, self.caller.read_at + MAX_WAIT) if can_use_library else None
        routing = Routing(options, shared.settings, engine, shared.limits.of(target), library is not None, mount)
        model = shared.limits.corrected(target, self.model)
        vocabulary = Numbering().vocabulary if engine.takes_text else library.vocabulary if library else None
        return Plan(body, format, options, shared.settings, model, library, routing, vocabulary)

    def _reply(self, upstream: Native, fields: Json, translation: Translation | None, notes: Notes | None) -> Reply:
        plan = self.plan
        sink = translation.sink if translation else upstream.sink_for(fields)
        on_empty = self.api.on_empty or OnEmpty[plan.settings.on_empty.upper()]
        parts = Parts(self.api.name, upstream.sources, FILTERS, sink, on_empty, is_bridged=translation is not None)
        repairs = set(translation.repairs if translation else ())
        options = plan.routing.options_for_reply
        return Reply(parts, Setup(options, plan.settings, plan.model, repairs, {}, Usage(), notes, plan.vocabulary))


async def read_request(shared: Shared, api: Api, body: Body, scope: Scope) -> ClientRequest | int | None:
    """None for a request that is not ours to touch, and the count for one that only asks for its prompt's size."""
    read_at = monotonic()
    fields = await _work(len(body.data) > _LARGE, body.parse)
    if not all(key in (fields or ()) for key in api.marks_at(scope["path"])):
        return None
    use = _use_of_bridge(shared, api, fields or {}, scope)
    if use is Use.ALWAYS:
        _check_model(fields)
    if fields is None or (api.bridge and api.native is None and use is Use.OFF):
        shared.reporter.count_unprotected("not_json" if fields is None else "own_route")
        return None
    if fields.get(RENDER_ONLY) or (api.history_field and not fields.get(api.history_field)):
        return None
    name = as_text(fields.get("model"))
    model = await shared.discovery.model(name, scope, api, read_at + MAX_WAIT)
    deployment = deployment_in(scope["path"])
    is_claimed = shared.settings.claims(name, deployment, *model.names)
    if api.native is None and api.bridge is None:
        if is_claimed:
            shared.reporter.count_unprotected("own_route")
            shared.reporter.warn_once(
                f"a request to /{api.route} went on unprotected: have its client use a chat route"
            )
        return None
    if not is_claimed and (api.native is None or body.is_compressed):
        shared.reporter.count_unprotected("not_claimed")
        return None
    if api.count_field:
        library = await shared.libraries.any_library(read_at + MAX_WAIT, "tokens are not counted here")
        return await count_tokens(shared.app, scope, api, fields, model.engine, library) if library else None

    scopes = Scopes(scope, api)
    use = _use_of_bridge(shared, api, fields, scope, model.engine) if is_claimed else Use.OFF
    memory = shared.memory.of_client(scopes.prefix, scopes.headers) if shared.memory and is_claimed else None
    context = Context(model.engine, await _references(api, fields, memory) if use is not Use.OFF else None)
    request_id = header(scopes.headers, REQUEST_ID).decode("latin-1")
    label = name or deployment or next(iter(model.names), "")
    caller = Caller(label, request_id, credentials_in(scopes.headers), read_at)
    data = body.data
    if renamed := shared.renamed.upstreams_id(caller.credentials, as_text(fields.get(api.reference_field))):
        fields = {**fields, api.reference_field: renamed}
        data = await in_thread(dumps, fields)
    request = ClientRequest(shared, api, scopes, data, caller, name, model, is_claimed, use, context, memory)
    await request.prepare(fields)
    return request


async def claims_unread(shared: Shared, api: Api, body: Body, scope: Scope) -> bool:
    """Whether a request that cannot be parsed here may be for a claimed model. It must not go on unprotected."""
    if api.native is None and _use_of_bridge(shared, api, {}, scope) is Use.OFF:
        return False
    name = await in_thread(model_in, body.data)
    if name is None and not body.is_whole:
        return has_key(body.data, "messages") or has_key(body.data, "input")  # its model may come later
    if body.is_whole and not all(has_key(body.data, key) for key in api.marks_at(scope["path"])):
        return False
    model = await shared.discovery.model(name or "", scope, api, monotonic() + MAX_WAIT)
    return shared.settings.claims(name or "", deployment_in(scope["path"]), *model.names)


def _use_of_bridge(shared: Shared, api: Api, fields: Json, scope: Scope, engine: Engine = GENERIC) -> Use:
    """The operator has guarded the paths that the host serves, and knows of no other."""
    if api.bridge is None:
        return Use.OFF
    place = Place(engine, shared.host.is_mounted, shared.host.served(scope) is Served.BY_NAME)
    return api.bridge.use_for(fields, shared.settings, place)


def _on_bad_call(settings: Settings, tools: Tools) -> str:
    """Arguments that are streamed cannot be taken back, so only `recover` outranks that setting."""
    if not (tools.names and tools.offered):
        return "pass"
    return "pass" if settings.tool_calls == "stream" and settings.on_bad_call == "auto" else settings.on_bad_call


def _check_model(fields: Json | None) -> None:
    """Where the bridge is always used, the upstream may have no route that could refuse a bad request."""
    if fields is None:
        raise BadRequest("body", "must be a JSON object")
    if not as_text(fields.get("model")):
        raise BadRequest("model", "must be a model's name")


async def _references(api: Api, fields: Json, memory: ClientMemory | None) -> Recalled | None:
    return await memory.references(partial(api.bridge.references, fields)) if memory and api.bridge else None


async def _work(is_slow: bool, work: Callable[[], T]) -> T:
    return await in_thread(work) if is_slow else work()


async def _first_request(plan: Plan, fields: Json, *, is_large: bool) -> Prepared:
    if is_large:
        return await in_thread(lambda: plan.first(plan.read(fields)))
    conversation = plan.read(fields)
    return await _work(plan.is_slow(conversation), partial(plan.first, conversation))
