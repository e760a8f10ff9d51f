"""The client's side of an exchange. It alone knows whether the client has left."""

from __future__ import annotations

from starlette.types import Message, Receive, Send

from ..apis.api import Api
from ..base.codec import dumps
from ..base.errors import Failure
from ..base.http import ABOUT_BODY, Headers, has_type, with_json_body, without

_MAX_STRAY_MESSAGES = 8  # the body has been read, so there should be none before a disconnect


class Client:
    def __init__(self, send: Send, api: Api) -> None:
        self.send = send  # each event of a stream that is under way goes straight here, which spares it a call
        self._api = api
        self.headers: Headers = []  # the upstream's, for whatever response is made here
        self.gone = False
        self.started = False
        self._has_all = False  # of the response

    def use_headers(self, headers: Headers) -> None:
        if not self.started:
            self.headers = headers

    def leave(self) -> None:
        """Servers also report a disconnect once the response has ended, which is no leaving."""
        if not self._has_all:
            self.gone = True

    async def disconnects(self, receive: Receive) -> bool:
        """Waits for it. Nothing else may read from the client: some servers tell one reader, once."""
        for _ in range(_MAX_STRAY_MESSAGES):
            try:
                message = await receive()
            except Exception:
                break
            if message["type"] == "http.disconnect":
                self.leave()
                return True
        return False

    async def forward(self, message: Message) -> None:
        if self.gone or self._has_all:
            return
        self.started = True
        self._has_all = message["type"] == "http.response.body" and not message.get("more_body")
        try:
            await self.send(message)
        except OSError:  # how ASGI 2.4 servers say that the client has left
            self.gone = True

    async def open_stream(self) -> None:
        if self.started:
            return
        headers = without(self.headers, *ABOUT_BODY)
        if not has_type(headers, self._api.stream_type):
            headers = [*without(headers, b"content-type"), (b"content-type", self._api.stream_type)]
        await self.forward({"type": "http.response.start", "status": 200, "headers": headers})

    async def write(self, data: bytes, last: bool = False) -> None:
        if data or last:
            await self.open_stream()
            await self.forward({"type": "http.response.body", "body": data, "more_body": not last})

    async def break_off(self, data: bytes) -> None:
        """The response gets no end."""
        if self.started:
            await self.write(data)
        self._has_all = True

    async def respond(self, status: int, headers: Headers, body: bytes) -> None:
        await self.forward({"type": "http.response.start", "status": status, "headers": headers})
        await self.forward({"type": "http.response.body", "body": body})

    async def respond_json(self, status: int, body: bytes) -> None:
        await self.respond(status, with_json_body(self.headers, len(body)), body)

    async def refuse(self, failure: Failure) -> None:
        await self.respond_json(failure.status, dumps(self._api.error_body(failure)))
