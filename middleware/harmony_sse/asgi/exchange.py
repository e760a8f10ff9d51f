"""One client request, from the first attempt to its ending. `_serve` is the whole of its life."""

from __future__ import annotations

from functools import partial

from msgspec.structs import replace
from starlette.types import Receive, Scope, Send

from ..background import Background, in_thread
from ..base.errors import Failure
from ..base.http import NDJSON, for_browsers, header, without
from ..base.upstream_errors import refusal_in
from ..harmony.read.ending import Ending
from ..request.recovery import Recovery
from ..request.refusals import ErrorResponse
from ..request.upstream_request import Prepared, ShownPrompt, UpstreamRequest
from ..telemetry.summary import Summary, Verdict
from ..upstream.calls import REPEAT, SHORT_WAY
from . import prompt_size
from .attempt import Attempt
from .client import Client
from .request import ClientRequest
from .response import Response
from .sniffer import PassThrough

_UNREADABLE = Failure("the upstream gave no response that could be read", "upstream_error")
_REDIRECTED = Failure("the upstream redirects this request: use the address that it redirects to", "upstream_error")
_REDIRECTS_WITH_BODY = (307, 308)


class Exchange:
    def __init__(self, request: ClientRequest, send: Send) -> None:
        self._request = request
        self._shared = request.shared
        self._client = Client(send, request.api)
        self._summary = Summary(request.shared.reporter, request.caller)
        self._attempts: list[Attempt] = []
        self._recovery = self._new_recovery(request.first.request)
        self._first_generation: Response | None = None
        self._bridge_refusal: Response | None = None  # it says more than the other route's refusal will

    async def run(self, receive: Receive) -> None:
        watcher = Background(partial(self._watch_client, receive))
        self._summary.note_stream(is_open=self._request.reply.streaming and not self._request.sniffer)
        try:
            await self._serve_safely()
            for attempt in self._attempts:
                await attempt.wait_for_app()
        finally:
            self._summary.note_stream(is_open=False)
            watcher.cancel()
            for attempt in self._attempts:
                await attempt.cancel()
            await watcher.wait()
        await self._summary.finish()
        for attempt in self._attempts:
            if exception := attempt.unexplained_exception:
                raise exception  # for the server's log, and its own 500 where nothing was sent

    async def _serve(self) -> None:
        prepared: Prepared | None = self._request.first
        while prepared and not self._client.gone:
            attempt = await self._generate(prepared)
            prepared = await self._next_request(attempt)
        await self._finish()

    async def _generate(self, prepared: Prepared) -> Attempt:
        """Sends one request upstream. What it streams goes to the client as it comes."""
        request = prepared.request
        reply = self._request.reply
        sniffer = None if request.step else self._request.sniffer
        scope = self._scope_for(prepared, is_sniffed=sniffer is not None)
        if not request.step and not request.is_question:
            self._summary.note_first_request()
            self._recovery = self._new_recovery(request)
        response = Response(reply, request, self._recovery)
        app = self._shared.app if request.is_question else self._summary.watching(self._shared.app, request)
        if sniffer:
            app = PassThrough(app, self._client, response, sniffer)
        attempt = Attempt(self._client, reply, response, sniffer)
        if SHORT_WAY in scope and not self._shared.reporter.recorder:  # which must see every event
            scope[SHORT_WAY] = attempt.short_way
        self._attempts.append(attempt)
        await attempt.run(app, scope, prepared)
        return attempt

    async def _next_request(self, attempt: Attempt) -> Prepared | None:
        """None once the client can be given an ending."""
        response = attempt.response
        request = response.request
        if self._client.gone or attempt.is_passing:
            return None
        if request.is_question:
            return await self._after_question(response)
        if response.may_refuse_its_schema and (instead := await self._without_schema(response)):
            return instead
        self._shared.limits.note_status(self._request.target, self._request.plan.routing, request, response.status)
        if response.ending is None and (instead := await self._instead_of(response)):
            return instead
        if request.step:
            self._recovery.note_result(response.ending, self._request.reply.generated)
        elif response.ending:
            self._note_first_turn(attempt, response.ending)
        return await self._next_recovery()

    async def _finish(self) -> None:
        last = self._attempts[-1]
        self._request.note_route(has_passed=last.is_passing)
        if last.is_passing:
            return
        if self._client.gone:
            self._request.reply.catch_up()
            self._report(Verdict("disconnected"))
        elif self._first_generation:
            await self._end_turn(self._first_generation)
        else:
            await self._pass_refusal(self._bridge_refusal or last.response, last.exception)
        if self._client.started and not self._client.gone:
            await self._client.write(await last.rest(), last=True)

    # Before a turn

    def _scope_for(self, prepared: Prepared, *, is_sniffed: bool) -> Scope:
        request = prepared.request
        scopes = self._request.scopes
        if request.is_question:
            return scopes.for_question(request.route, prepared.size)
        scope = scopes.original() if is_sniffed else scopes.for_request(request.route, prepared.size)
        if any(not attempt.response.request.is_question for attempt in self._attempts):
            scope[REPEAT] = request.step or "stand_in"
        return scope

    def _new_recovery(self, first: UpstreamRequest) -> Recovery:
        spend_budget = partial(self._shared.retry_budget.spend, self._request.caller.credentials)
        return Recovery(self._request.plan, first, spend_budget)

    async def _after_question(self, response: Response) -> Prepared | None:
        """The upstream was asked for its prompt, for a first generation or for a resume."""
        question = response.request
        plan = self._request.plan
        reply = self._request.reply
        status = response.status if response.has_ended else 0
        shown = await in_thread(plan.shown_in, response.body) if status == 200 else ShownPrompt(status)
        self._shared.limits.note_shown_prompt(self._request.target, question, shown)
        if not question.step:
            return await self._after_first_question(response, shown)
        if shown.prompt:
            reply.note_prompt(shown.prompt, question.client_body)
        else:
            self._recovery.skip(question.step)
        if shown.prompt and reply.has_sent_a_call:
            self._recovery.note_late_call()
        return await self._next_recovery()

    async def _after_first_question(self, response: Response, shown: ShownPrompt) -> Prepared:
        question = response.request
        plan = self._request.plan
        self._client.use_headers(for_browsers(response.headers))  # for a refusal of our own
        if shown.text:
            if shorter := await self._shorter_question(question, shown.text):
                return shorter
            shown = await prompt_size.with_size(self._request, shown)
        elif shown.status >= 400:
            error = ErrorResponse(shown.status, response.body)
            if cured := await in_thread(plan.cured_question, question, error):
                return cured
        prepared = await in_thread(plan.after_question, question, shown)
        if prepared.request.prompt:
            self._request.reply.note_prompt(shown.prompt, question.client_body)
        return prepared

    async def _shorter_question(self, question: UpstreamRequest, prompt: str) -> Prepared | None:
        """Where the prompt does not fit, and we have made it longer. Raises OwnFailure if it stays too long."""
        request = self._request
        loss = await prompt_size.loss_in(request, question, prompt)
        if loss is None:
            return None
        shorter = await in_thread(request.plan.shorter_question, question, request.reply.parts.is_bridged)
        if shorter is None:
            prompt_size.accept(request, loss)
        return shorter

    async def _without_schema(self, response: Response) -> Prepared | None:
        """It is one client's schema, so the refusal teaches nothing about the route."""
        plan = self._request.plan
        refused = response.request
        if response.ending:  # the reply has begun this resume, and has counted those tokens
            return await in_thread(plan.without_schema, replace(refused, failed_tokens=0))
        return await self._instead_of(response) or await in_thread(plan.without_schema, refused)

    async def _instead_of(self, response: Response) -> Prepared | None:
        """What to send in place of a request that the upstream has turned away."""
        request = self._request
        error = ErrorResponse(response.status or 500, response.body)
        if response.request.step:
            return await in_thread(request.plan.with_smaller_budget, response.request, error)
        if response.request.is_raw and request.model.engine.cuts_prompt and error.is_about_length:
            raise await prompt_size.too_long(request)  # its chat route would take it, and cut it
        if alternative := await in_thread(request.plan.instead, response.request, error):
            return alternative
        was_bridged = request.reply.parts.is_bridged
        if not await request.change_route(error):
            return None
        if was_bridged and not error.lacks_the_route:
            self._bridge_refusal = response
        return request.first

    # After a turn

    def _note_first_turn(self, attempt: Attempt, ending: Ending) -> None:
        request = self._request
        generated = request.reply.generated
        self._first_generation = attempt.response
        self._recovery.note_first_turn(ending, generated)
        self._summary.note_first_turn(ending, generated, attempt.first_read_seconds or 0.0)
        self._shared.retry_budget.note_request()
        limits = self._shared.limits
        limits.note_first_turn(request.target, request.plan.routing, attempt.response.request, request.reply)
        if ending.recoverable:
            limits.note_failed_turn(request.plan.routing)

    async def _next_recovery(self) -> Prepared | None:
        recovery = self._recovery
        while recovery.ending.recoverable:
            progress = self._request.reply.progress()
            step = recovery.next_step(progress)
            if step is None:
                break
            prepared = await in_thread(recovery.request_for, step, progress)  # it may render a prompt
            if prepared is None:
                recovery.skip(step)
                continue
            if not prepared.request.is_question:
                recovery.start(step)
            return prepared
        return None

    # Endings

    async def _end_turn(self, first: Response) -> None:
        request = self._request
        reply = request.reply
        client = self._client
        ending = self._recovery.ending
        body, final = reply.end_choices(ending)
        if final.failure and final.failure.breaks_off:
            self._report(Verdict.of(ending, final))
            await client.break_off(body)
            return
        if request.memory:  # before the ending goes out, as the client's next request may follow at once
            await request.memory.keep(reply.setup.notes)
        body += reply.end_response(final)
        self._shared.renamed.note(request.caller.credentials, reply.id, reply.sink.upstream_id)
        self._report(Verdict.of(ending, final))
        can_use_a_status = final.failure is not None and not client.started
        if reply.streaming and not can_use_a_status:
            await client.write(body)
        elif self._has_clients_shape(first) and first.says_the_same(body, final):
            await client.respond(first.status, first.headers, first.original)
        elif final.failure:
            await client.refuse(final.failure)
        else:
            await client.respond_json(200, body)

    async def _pass_refusal(self, response: Response, exception: Exception | None) -> None:
        """The upstream has given no turn, so its response goes out as it came, if the client can read that."""
        self._shared.retry_budget.note_request()
        if failure := response.fault_of_upstream(exception):
            self._report(Verdict("error", failure))
        is_bridged = self._request.reply.parts.is_bridged
        if not response.is_buffered or (is_bridged and response.status == 200):
            if not exception:
                await self._client.refuse(_UNREADABLE)
        elif not self._has_clients_shape(response) and response.status >= 400:
            await self._client.refuse(refusal_in(response.status, response.body))
        elif response.status in _REDIRECTS_WITH_BODY and not self._request.api.is_own(response.request.route):
            await self._pass_redirect(response)
        else:
            await self._client.respond(response.status, response.headers, response.original)

    async def _pass_redirect(self, response: Response) -> None:
        """The client follows it with its own body, which the route that we have asked could not read."""
        location = self._request.scopes.as_for_client(header(response.headers, b"location"), response.request.route)
        if location is None:
            await self._client.refuse(_REDIRECTED)
        else:
            headers = [*without(response.headers, b"location"), (b"location", location)]
            await self._client.respond(response.status, headers, response.original)

    def _has_clients_shape(self, response: Response) -> bool:
        """Whether the client could read an error of that route."""
        api = self._request.api
        if response.request.gets_ndjson:
            return api.stream_type == NDJSON
        return api.error_body is Failure.body or not self._request.reply.parts.is_bridged

    async def _serve_safely(self) -> None:
        """A limit of ours, or a bug, ends the response in an error."""
        try:
            await self._serve()
        except Exception as error:
            failure = self._shared.reporter.failure_of(error)
            needs_an_ending = self._client.started and not self._summary.is_reported
            last_words = self._last_words(failure) if needs_an_ending else b""
            self._report(Verdict("error", failure))
            await (self._client.write(last_words, last=True) if self._client.started else self._client.refuse(failure))

    def _last_words(self, failure: Failure) -> bytes:
        try:
            return self._request.reply.sink.finish(Ending(failure=failure), None)
        except Exception:  # the bug may be in the sink
            return self._request.api.error_ending(failure)

    def _report(self, verdict: Verdict) -> None:
        taken = self._recovery.steps_taken(recovered=verdict.outcome == "healthy")
        self._summary.report(self._request.reply, verdict, self._client.headers, taken)

    async def _watch_client(self, receive: Receive) -> None:
        if await self._client.disconnects(receive) and self._attempts:
            self._attempts[-1].stop()
