"""What goes upstream after each response: another in place of a refused request, a first turn, or a recovery."""

from __future__ import annotations

from functools import partial

from msgspec.structs import replace

from ..background import in_thread
from ..base.http import for_browsers
from ..harmony.read.ending import Ending
from ..request.recovery import Recovery
from ..request.refusals import ErrorResponse
from ..request.upstream_request import Prepared, ShownPrompt, UpstreamRequest
from ..telemetry.summary import Summary
from . import prompt_fit
from .attempt import Attempt
from .client import Client
from .request import ClientRequest
from .response import Response


class Steps:
    """The plan builds each request. This chooses among them, and notes what each response teaches."""

    def __init__(self, request: ClientRequest, client: Client, summary: Summary) -> None:
        self._request = request
        self._shared = request.shared
        self._client = client
        self._summary = summary
        self.recovery = self._new_recovery(request.first.request)
        self.first_generation: Response | None = None
        self.bridge_refusal: Response | None = None  # it says more than the other route's refusal will

    def begin(self, request: UpstreamRequest) -> None:
        """Call as each request is sent."""
        if not request.step and not request.is_question:
            self._summary.note_first_request()
            self.recovery = self._new_recovery(request)

    async def after(self, attempt: Attempt) -> Prepared | None:
        """The next request. None once the client can be given an ending."""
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
            self.recovery.note_result(response.ending, self._request.reply.generated)
        elif response.ending:
            self._note_first_turn(attempt, response.ending)
        return await self._next_recovery()

    # Before a turn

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
            self.recovery.skip(question.step)
        if shown.prompt and reply.has_sent_a_call:
            self.recovery.note_late_call()
        return await self._next_recovery()

    async def _after_first_question(self, response: Response, shown: ShownPrompt) -> Prepared:
        question = response.request
        plan = self._request.plan
        self._client.use_headers(for_browsers(response.headers))  # for a refusal of our own
        if shown.text:
            if shorter := await self._shorter_question(question, shown.text):
                return shorter
            shown = await prompt_fit.with_size(self._request, shown)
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
        loss = await prompt_fit.loss_in(request, question, prompt)
        if loss is None:
            return None
        shorter = await in_thread(request.plan.shorter_question, question, request.reply.parts.is_bridged)
        if shorter is None:
            prompt_fit.accept(request, loss)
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
            raise await prompt_fit.too_long(request)  # its chat route would take it, and cut it
        if alternative := await in_thread(request.plan.instead, response.request, error):
            return alternative
        was_bridged = request.reply.parts.is_bridged
        if not await request.change_route(error):
            return None
        if was_bridged and not error.lacks_the_route:
            self.bridge_refusal = response
        return request.first

    # After a turn

    def _note_first_turn(self, attempt: Attempt, ending: Ending) -> None:
        request = self._request
        generated = request.reply.generated
        self.first_generation = attempt.response
        self.recovery.note_first_turn(ending, generated)
        self._summary.note_first_turn(ending, generated, attempt.first_read_seconds or 0.0)
        self._shared.retry_budget.note_request()
        limits = self._shared.limits
        limits.note_first_turn(request.target, request.plan.routing, attempt.response.request, request.reply)
        if ending.recoverable:
            limits.note_failed_turn(request.plan.routing)

    async def _next_recovery(self) -> Prepared | None:
        recovery = self.recovery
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
