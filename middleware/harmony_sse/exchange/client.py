"""The client's side of an exchange."""

from __future__ import annotations

from starlette.types import Message, Send

from ..codec import dumps
from ..errors import Failure
from .messages import ABOUT_BODY, Headers, header, with_json_body, without

_EVENT_STREAM = b"text/event-stream"


class Client:
    __slots__ = ("ended", "gone", "headers", "send", "started")

    def __init__(self, send: Send) -> None:
        self.send = send
        self.headers: Headers = []  # the upstream's, for whatever response is made here
        self.started = self.ended = self.gone = False

    async def forward(self, message: Message) -> None:
        if self.gone or self.ended:
            return
        self.started = True
        self.ended = message["type"] == "http.response.body" and not message.get("more_body")
        try:
            await self.send(message)
        except OSError:  # how ASGI 2.4 servers say that the client has left
            self.gone = True

    async def open_stream(self) -> None:
        if not self.started:
            headers = without(self.headers, *ABOUT_BODY)
            if not is_event_stream(headers):
                headers = [*without(headers, b"content-type"), (b"content-type", _EVENT_STREAM)]
            await self.forward({"type": "http.response.start", "status": 200, "headers": headers})

    async def write(self, data: bytes, last: bool = False) -> None:
        if data or last:
            await self.open_stream()
            await self.forward({"type": "http.response.body", "body": data, "more_body": not last})

    async def respond(self, status: int, headers: Headers, body: bytes) -> None:
        await self.forward({"type": "http.response.start", "status": status, "headers": headers})
        await self.forward({"type": "http.response.body", "body": body})

    async def respond_json(self, status: int, body: bytes) -> None:
        await self.respond(status, with_json_body(self.headers, body), body)

    async def refuse(self, failure: Failure) -> None:
        await self.respond_json(failure.status, dumps(failure.body()))


def is_event_stream(headers: Headers) -> bool:
    return header(headers, b"content-type").lower().startswith(_EVENT_STREAM)
