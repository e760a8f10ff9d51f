"""Observe mode. Every message passes between the server and the app as it is, and a copy is read afterwards.

An observer has no way to stop the app or to write to the client, so it cannot touch the stream.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..base.errors import Refusal
from ..repairs import Outcome, Repair
from .assembly import Job
from .reporter import Reporter, describe, outcome_of
from .response import Response
from .sniffer import Verdict


class Observer:
    def __init__(self, job: Job, reporter: Reporter) -> None:
        self._reply = job.reply
        self._reporter = reporter
        # The request goes as it came. What would have been changed in it still counts as a repair.
        sent = job.first.request.as_observed()
        self._response: Response | None = Response(job.reply, sent)  # None once there is no more to learn
        self._sniffer = job.sniffer
        self._is_ending = False  # a disconnect from here on only says that the response is complete
        self._callback: Awaitable[object] | None = None

    async def watch(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        async def watched_receive() -> Message:
            message = await receive()
            if message["type"] == "http.disconnect" and not self._is_ending:
                self._report("disconnected")
            return message

        async def watched_send(message: Message) -> None:
            self._is_ending |= message["type"] == "http.response.body" and not message.get("more_body")
            try:
                await send(message)
            except OSError:
                self._report("disconnected")
                raise
            self._safely(lambda response: self._read(response, message))

        raised: Exception | None = None
        try:
            await app(scope, watched_receive, watched_send)
        except Exception as exception:
            raised = exception
            raise
        finally:
            self._safely(lambda response: self._conclude(response, raised))
            if self._callback:
                await self._callback

    def _safely(self, step: Callable[[Response], None]) -> None:
        """Past a limit, or after a bug, the response is no longer observed."""
        if self._response is None:
            return
        try:
            step(self._response)
        except Exception as error:
            self._response = None
            if not isinstance(error, Refusal):
                self._reporter.bug(error)

    def _read(self, response: Response, message: Message) -> None:
        for ours in self._once_claimed(message):
            response.read(ours)
        if response.has_said_all:
            self._conclude(response, None)

    def _once_claimed(self, message: Message) -> list[Message]:
        sniffer = self._sniffer
        if sniffer is None:
            return [message]
        verdict = sniffer.read(message)
        if verdict is Verdict.NOT_OURS:
            self._response = None
        if verdict is not Verdict.OURS:
            return []
        self._sniffer = None
        return [sniffer.start, sniffer.take_held(more=bool(message.get("more_body")))]

    def _conclude(self, response: Response, exception: Exception | None) -> None:
        if self._sniffer:
            return
        response.conclude(exception)
        ending = response.ending
        if ending is None:
            if response.status >= 500 or exception:
                self._report("error")
        elif not ending.failure or ending.failure.code != "limit_exceeded":
            setup = self._reply.setup
            if setup.options.stop_strings and (ending.stop_string or ending.is_fallback):
                setup.repairs.add(Repair.STOP_STRING)  # the engine has applied it, as it was sent them
            _, final = self._reply.finish(ending)  # some repairs show only in writing the end
            self._report(outcome_of(ending, final))
        self._response = None

    def _report(self, outcome: Outcome) -> None:
        if self._response and not self._sniffer:
            self._response = None
            self._callback = self._reporter.report(describe(self._reply, outcome))
