"""A copy of what the upstream sends for one request, in case the turn has to be recorded."""

from __future__ import annotations

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..base.errors import Failure
from ..base.upstream_errors import failure_of
from ..request.upstream_request import UpstreamRequest

MAX_BYTES = 8 << 20  # of one response; the rest is left out


class Take:
    """One response."""

    def __init__(self, route: str, step: str | None) -> None:
        self.route = route
        self.step = step
        self.status = 0
        self.headers: list[tuple[bytes, bytes]] = []
        self.body = bytearray()
        self.is_shortened = False
        self.raised: Failure | None = None

    def note(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            self.headers = list(message.get("headers", ()))
        elif len(self.body) < MAX_BYTES:
            self.body += message.get("body", b"")
        else:
            self.is_shortened = True

    def note_exception(self, failure: Failure) -> None:
        self.raised = failure


Tape = list[Take]


def taped(app: ASGIApp, tape: Tape | None, request: UpstreamRequest) -> ASGIApp:
    """The app, for one request. Without a tape it is the app itself, so that costs an event nothing."""
    if tape is None:
        return app
    take = Take(request.route, request.step)
    tape.append(take)

    async def noting_app(scope: Scope, receive: Receive, send: Send) -> None:
        async def noting_send(message: Message) -> None:
            take.note(message)
            await send(message)

        try:
            await app(scope, receive, noting_send)
        except Exception as exception:
            take.note_exception(failure_of(exception))
            raise

    return noting_app
