"""Observe mode. Every message passes between the server and the app as it is, and a copy is read afterwards.

An observer has no way to stop the app or to write to the client, so it cannot touch the stream.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from msgspec.structs import replace
from starlette.types import Message, Receive, Scope, Send

from ..repairs import Repair
from ..settings import Settings
from ..stream.reply import Reply
from ..telemetry.summary import Summary, Verdict
from .request import ClientRequest
from .response import Response
from .sniffer import Owner


def for_observing(settings: Settings) -> Settings:
    """With all that is off which would change a request or its route."""
    return dataclasses.replace(
        settings, tap=False, resume=False, source="chat", responses="repair", messages="pass", memory="off"
    )


class Observer:
    def __init__(self, request: ClientRequest) -> None:
        self._app = request.shared.app
        self._reporter = request.shared.reporter
        self._summary = Summary(self._reporter, request.caller, is_observed=True)
        # What would have been done still counts as a repair: a change to the request, or a cap on its reasoning.
        self._request = request.first.request.as_observed()
        setup = request.reply.setup
        options = replace(setup.options, reasoning_cap=request.plan.routing.wanted_reasoning_cap)
        self._reply = Reply(request.reply.parts, setup._replace(options=options))
        self._response: Response | None = Response(self._reply, self._request, None)  # None once it has no more to say
        self._sniffer = request.sniffer
        self._is_ending = False  # a disconnect from here on only says that the response is complete

    async def watch(self, scope: Scope, receive: Receive, send: Send) -> None:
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
            await self._summary.watching(self._app, self._request)(scope, watched_receive, watched_send)
        except Exception as exception:
            raised = exception
            raise
        finally:
            self._safely(lambda response: self._conclude(response, raised))
            self._summary.note_stream(is_open=False)
            await self._summary.finish()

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
            self._reporter.failure_of(error)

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
            if setup.options.stop_strings and ending.good and (ending.stop_string or ending.is_fallback):
                setup.repairs.add(Repair.STOP_STRING)  # the engine has applied it, as it was sent them
            _, final = self._reply.end_choices(ending)
            self._reply.end_response(final)  # some repairs show only in writing the end
            self._report(Verdict.of(ending, final))
        self._response = None

    def _report(self, verdict: Verdict) -> None:
        if self._response and not self._sniffer:
            self._summary.report(self._reply, verdict, self._response.headers)
            self._response = None
