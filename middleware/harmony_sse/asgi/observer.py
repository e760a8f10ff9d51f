"""Observe mode. Every message passes between the server and the app as it is, and a copy is read afterwards.

An observer has no way to stop the app or to write to the client, so it cannot touch the stream.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..base.errors import Refusal
from ..repairs import Repair
from ..telemetry.recording import taped
from ..telemetry.reporter import Reporter
from ..telemetry.summary import Summary, Verdict
from .request import Job
from .response import Response
from .sniffer import Owner


class Observer:
    def __init__(self, job: Job, reporter: Reporter) -> None:
        self._reply = job.reply
        self._reporter = reporter
        self._summary = Summary(reporter, job.caller)
        # The request goes as it came. What would have been changed in it still counts as a repair.
        self._request = job.first.request.as_observed()
        self._response: Response | None = Response(job.reply, self._request, None)  # None once it has no more to say
        self._sniffer = job.sniffer
        self._is_ending = False  # a disconnect from here on only says that the response is complete
        self._callback: Awaitable[object] | None = None

    async def watch(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        async def watched_receive() -> Message:
            message = await receive()
            if message["type"] == "http.disconnect" and not self._is_ending:
                self._report(Verdict("disconnected"))
            return message

        async def watched_send(message: Message) -> None:
            self._is_ending |= message["type"] == "http.response.body" and not message.get("more_body")
            try:
                await send(message)
            except OSError:
                self._report(Verdict("disconnected"))
                raise
            self._safely(lambda response: self._read(response, message))

        raised: Exception | None = None
        self._begin()
        try:
            await taped(app, self._summary.tape, self._request)(scope, watched_receive, watched_send)
        except Exception as exception:
            raised = exception
            raise
        finally:
            self._safely(lambda response: self._conclude(response, raised))
            self._summary.note_stream(is_open=False)
            if self._callback:
                await self._callback

    def _begin(self) -> None:
        self._summary.note_first_request()
        if self._sniffer is None:
            self._summary.note_stream(is_open=self._reply.streaming)
            self._reporter.note_protection(self._reply.setup.model.engine.name, "tap", is_on=False)
            self._reporter.note_protection(self._reply.setup.model.engine.name, "resume", is_on=False)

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
        owner = sniffer.read(message)
        if owner is Owner.NOT_OURS:
            self._reporter.count_unprotected(sniffer.reason)
            self._response = None
        if owner is not Owner.OURS:
            return []
        self._sniffer = None
        return [sniffer.start, sniffer.take_held(more=bool(message.get("more_body")))]

    def _conclude(self, response: Response, exception: Exception | None) -> None:
        if self._sniffer:
            return
        response.conclude(exception)
        ending = response.ending
        if ending is None:
            if failure := response.fault_of_upstream(exception):
                self._report(Verdict("error", failure))
        elif not ending.failure or ending.failure.code != "limit_exceeded":
            setup = self._reply.setup
            if setup.options.stop_strings and (ending.stop_string or ending.is_fallback):
                setup.repairs.add(Repair.STOP_STRING)  # the engine has applied it, as it was sent them
            _, final = self._reply.close(ending)
            self._reply.finish(final)  # some repairs show only in writing the end
            self._report(Verdict.of(ending, final))
        self._response = None

    def _report(self, verdict: Verdict) -> None:
        if self._response and not self._sniffer:
            self._summary.note_response_headers(self._response.headers)
            self._response = None
            self._callback = self._summary.close(self._reply, verdict)
