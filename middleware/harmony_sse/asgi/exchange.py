"""One client request, from the first attempt to its ending. `_serve` is the whole of its life."""

from __future__ import annotations

from functools import partial

from starlette.types import Receive, Scope, Send

from ..background import Background
from ..base.errors import Failure
from ..base.http import NDJSON, header, without
from ..base.upstream_errors import refusal_in
from ..harmony.read.ending import Ending
from ..request.upstream_request import Prepared
from ..telemetry.summary import Summary, Verdict
from ..upstream.calls import REPEAT, SHORT_WAY
from .attempt import Attempt
from .client import Client
from .request import ClientRequest
from .response import Response
from .sniffer import PassThrough
from .steps import Steps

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
        self._steps = Steps(request, self._client, self._summary)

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
            prepared = await self._steps.after(attempt)
        await self._finish()

    async def _generate(self, prepared: Prepared) -> Attempt:
        """Sends one request upstream. What it streams goes to the client as it comes."""
        request = prepared.request
        reply = self._request.reply
        sniffer = None if request.step else self._request.sniffer
        scope = self._scope_for(prepared, is_sniffed=sniffer is not None)
        self._steps.begin(request)
        response = Response(reply, request, self._steps.recovery)
        app = self._shared.app if request.is_question else self._summary.watching(self._shared.app, request)
        if sniffer:
            app = PassThrough(app, self._client, response, sniffer)
        attempt = Attempt(self._client, reply, response, sniffer)
        if SHORT_WAY in scope and not self._shared.reporter.recorder:  # which must see every event
            scope[SHORT_WAY] = attempt.short_way
        self._attempts.append(attempt)
        await attempt.run(app, scope, prepared)
        return attempt

    def _scope_for(self, prepared: Prepared, *, is_sniffed: bool) -> Scope:
        request = prepared.request
        scopes = self._request.scopes
        if request.is_question:
            return scopes.for_question(request.route, prepared.size)
        scope = scopes.original() if is_sniffed else scopes.for_request(request.route, prepared.size)
        if any(not attempt.response.request.is_question for attempt in self._attempts):
            scope[REPEAT] = request.step or "stand_in"
        return scope

    async def _finish(self) -> None:
        last = self._attempts[-1]
        self._request.note_route(has_passed=last.is_passing)
        if last.is_passing:
            return
        if self._client.gone:
            self._request.reply.catch_up()
            self._report(Verdict("disconnected"))
        elif self._steps.first_generation:
            await self._end_turn(self._steps.first_generation)
        else:
            await self._pass_refusal(self._steps.bridge_refusal or last.response, last.exception)
        if self._client.started and not self._client.gone:
            await self._client.write(await last.rest(), last=True)

    # Endings

    async def _end_turn(self, first: Response) -> None:
        request = self._request
        reply = request.reply
        client = self._client
        ending = self._steps.recovery.ending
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
        taken = self._steps.recovery.steps_taken(recovered=verdict.outcome == "healthy")
        self._summary.report(self._request.reply, verdict, self._client.headers, taken)

    async def _watch_client(self, receive: Receive) -> None:
        if await self._client.disconnects(receive) and self._attempts:
            self._attempts[-1].stop()
