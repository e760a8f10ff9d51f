"""One client request from first attempt to ending: stand-ins, recovery, and a client that leaves."""

from __future__ import annotations

from collections.abc import Awaitable
from dataclasses import dataclass, replace

import anyio.to_thread
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..errors import Failure, Refusal
from ..harmony.ending import EMPTY, Ending
from ..plan import NO_SUCH_ROUTE, Leg, Plan, Recovery
from ..repairs import Outcome, Result, Step
from ..reply import Reply
from ..settings import Settings
from .attempt import Attempt
from .background import Background
from .budget import RetryBudget
from .client import Client
from .discovery import Discovery
from .gate import Gate
from .messages import request_headers, sibling
from .reporter import Reporter, describe

BUG = Failure("harmony-sse failed while repairing this response; the server's log has the cause", "internal_error", 500)


@dataclass(frozen=True, slots=True)
class Shared:
    """What all the exchanges of one middleware have in common."""

    app: ASGIApp
    settings: Settings
    discovery: Discovery
    budget: RetryBudget
    reporter: Reporter


class Exchange:
    def __init__(
        self, shared: Shared, plan: Plan[Reply], scope: Scope, route: str, receive: Receive, send: Send
    ) -> None:
        self._shared = shared
        self._plan = plan
        self._reply = plan.reply
        self._scope: Scope | None = scope  # the first request gets it, so outer layers see its routing
        self._pristine = dict(scope)
        self._route = route
        self._receive = receive
        self._observing = shared.settings.mode == "observe"
        self._send = send
        self._client = Client(_discard if self._observing else send)
        self._attempt: Attempt | None = None
        self._first: Attempt | None = None
        self._recoveries: list[tuple[Step, Result]] = []
        self._step: Recovery | None = None  # of the attempt under way
        self._first_tokens = 0
        self._finished = False
        self._unhandled: Exception | None = None
        self._callback: Awaitable[object] | None = None

    async def run(self, leg: Leg) -> None:
        watcher = Background(self._watch)
        try:
            await self._serve(leg)
        except Refusal as refusal:
            await self._abort(refusal.failure)
        except Exception as bug:
            self._shared.reporter.bug(bug)
            await self._abort(BUG)
        finally:
            self._attempt = self._first = None  # a cycle would keep the request until a full collection
            await watcher.stop()
        if self._callback:
            await self._callback
        if self._unhandled:
            raise self._unhandled  # for the server's log, and its own 500 where nothing was sent

    async def _watch(self) -> None:
        """Only this reads from the client: some servers report a disconnect once, to one reader."""
        for _ in range(8):  # the body has been read, so there should be nothing else
            try:
                message = await self._receive()
            except Exception:
                return
            if message["type"] == "http.disconnect":
                self._client.gone = not self._client.ended
                if self._attempt:
                    self._attempt.stop()
                return

    async def _serve(self, leg: Leg) -> None:
        attempt = await self._open(leg)
        if attempt.passing:
            return
        self._shared.budget.note_request()
        if attempt.ending is None and not self._client.gone:
            await self._relay(attempt)
            return
        if not self._finished and attempt.ending and not self._client.gone:
            await self._finish(await self._recover(attempt.ending))
        if not self._finished:
            self._report("disconnected")
        elif self._client.started:
            await self._client.write(b"", last=True)

    async def _open(self, leg: Leg) -> Attempt:
        """The first request, and stand-ins for as long as the upstream refuses what we made of it."""
        while True:
            attempt = self._first = await self._try(leg)
            if attempt.status == 200 and leg.blames:
                self._shared.discovery.remember_refusal(self._reply.asked.model, leg.blames)
            if attempt.ending or attempt.passing or self._client.gone or self._observing:
                if advice := self._plan.advice:
                    self._shared.reporter.warn_once(advice)
                return attempt
            if not (stand_in := self._plan.instead(leg, attempt.status, attempt.plain)):
                return attempt
            leg = stand_in

    async def _recover(self, ending: Ending) -> Ending:
        reply, left = self._reply, 0 if self._observing else self._shared.settings.retries
        self._first_tokens = reply.generated
        failure = ending.failure
        while ending.recoverable and left and (later := await self._take_a_step(ending)):
            ending, failure, left = later, later.failure or failure, left - 1
        # An empty turn is no better than the error before it.
        return replace(ending, failure=failure) if ending.recoverable else ending

    async def _take_a_step(self, ending: Ending) -> Ending | None:
        """Resume or retry. None where neither was possible."""
        reply, steps = self._reply, self._plan.steps()
        if steps and not self._shared.budget.spend():
            self._recoveries.append((steps[0], "over_budget"))
            return None
        for step in steps:
            leg = await anyio.to_thread.run_sync(self._plan.recover, step, ending)  # it may render a prompt
            if leg is None:
                continue
            await self._client.write(reply.pause())
            if self._client.gone:
                return None
            reply.ledger.next_generation(reply.generated)
            self._step = step
            attempt = await self._try(leg)
            if self._finished or self._client.gone:
                return attempt.ending
            self._step = None
            self._recoveries.append((step, "failed" if attempt.ending else "refused"))
            if attempt.ending or not 400 <= attempt.status < 500:
                return attempt.ending
            if step == "resume" and attempt.status in NO_SUCH_ROUTE:
                self._shared.discovery.remember_refusal(reply.asked.model, "completions")
        return None

    async def _try(self, leg: Leg) -> Attempt:
        reply = self._reply
        reply.begin(leg)
        attempt = self._attempt = Attempt(self._client, reply, self._on_ending, leads=not leg.step)
        app, scope = self._shared.app, self._scope_for(leg)
        if self._observing:
            app = self._observed
        if not reply.asked.matched and not leg.step:
            app = Gate(app, attempt, self._client, reply)
        await attempt.run(app, scope, leg)
        if attempt.bug:
            raise attempt.bug
        expected = isinstance(attempt.exception, Refusal) or (reply.error and reply.error.harmony)
        if attempt.exception and (self._observing or not (attempt.ending and expected)):
            self._unhandled = attempt.exception
        return attempt

    def _scope_for(self, leg: Leg) -> Scope:
        first, self._scope = self._scope, None
        scope = first if first and leg.route == self._route else sibling(self._pristine, self._route, leg.route)
        if not self._observing and (self._reply.asked.matched or not first):
            scope["headers"] = request_headers(scope["headers"], leg.body)
        return scope

    async def _observed(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The client gets every message first. The reply only sees a copy, and what it makes is discarded."""

        async def both(message: Message) -> None:
            await self._send(message)
            if not self._finished:
                await send(message)

        await self._shared.app(scope, receive, both)

    async def _on_ending(self, attempt: Attempt) -> None:
        """A final ending goes out at once, without waiting for the app to return."""
        ending = attempt.ending
        if ending and not self._finished and (ending.good or (attempt.leads and not ending.recoverable)):
            await self._finish(ending)
        if self._finished and attempt.upstream_ended and self._client.started:
            await self._client.write(b"", last=True)

    async def _finish(self, ending: Ending) -> None:
        reply, client, first = self._reply, self._client, self._first or self._attempt
        if self._finished or client.gone:
            return
        outcome: Outcome = "error" if ending.failure else "empty" if ending.recoverable else "healthy"
        if outcome == "empty" and reply.empty_is_error:
            ending = Ending(failure=EMPTY)
        if ending.failure and reply.asked.exclude_reasoning:
            ending = replace(ending, failure=ending.failure.without_output())
        if ending.failure and self._observing and ending.failure.code == "limit_exceeded":
            self._finished = True  # the client's response is fine, and only our view of it ends
            return
        if ending.failure and not client.started:
            reply.streaming = False
        body = reply.finish(ending)
        self._report(outcome)
        if reply.streaming:
            await client.write(body)
        elif first and first.buffered and (body == first.plain or self._is_own_error(first, ending)):
            await client.respond(first.status, first.headers, first.original)
        elif ending.failure:
            await client.refuse(ending.failure)
        else:
            await client.respond_json(200, body)

    @staticmethod
    def _is_own_error(first: Attempt, ending: Ending) -> bool:
        """Whether the upstream's first response already says, as an error, all that there is to say."""
        own = first.ending and first.ending.failure
        return bool(
            own and own is ending.failure and own.original and first.status >= 400 and b'"error"' in first.plain[:64]
        )

    async def _relay(self, attempt: Attempt) -> None:
        """The response is no turn: a refusal, or something that cannot be read. It goes out as it came."""
        if attempt.status >= 500 or attempt.exception:
            self._report("error")
        if attempt.buffered and not (attempt.status == 200 and self._reply.translates):
            await self._client.respond(attempt.status, attempt.headers, attempt.original)
        elif not attempt.exception:
            await self._client.refuse(Failure("the upstream gave no response that could be read", "upstream_error"))

    async def _abort(self, failure: Failure) -> None:
        client = self._client
        if not self._finished:
            self._report("error")
            if client.started:
                await client.write(self._reply.abort(failure))
        await (client.write(b"", last=True) if client.started else client.refuse(failure))

    def _report(self, outcome: Outcome) -> None:
        reply, self._finished = self._reply, True
        if self._step:
            self._recoveries.append((self._step, "recovered" if outcome == "healthy" else "failed"))
        extra = reply.ledger.earlier + reply.generated - self._first_tokens if self._recoveries else 0
        self._callback = self._shared.reporter.report(describe(reply, outcome, self._recoveries, max(extra, 0)))


async def _discard(message: Message) -> None:
    return None
