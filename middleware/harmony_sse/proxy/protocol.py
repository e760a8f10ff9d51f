"""uvicorn's fast HTTP parser, made to keep two promises of its slow one.

On its own, httptools buffers a request's head without limit, and drops the body of a request that offers an
upgrade, as Java's client offers `h2c`. So it gets each head line by line, less that offer.
"""

from __future__ import annotations

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from .connections import MAX_HEADER_BYTES

_MAX_HEAD_BYTES = 8 * MAX_HEADER_BYTES  # below it, the relay refuses large headers in the client's error shape
_OFFER = b"upgrade:"


class Protocol(HttpToolsProtocol):
    _is_in_body = False
    _is_in_line = False  # the parser has had the start of it
    _held = b""  # the start of a line that may be the offer
    _head_size = 0

    def data_received(self, data: bytes) -> None:
        data = self._held + data
        self._held = b""
        at = 0
        while at < len(data) and not self.transport.is_closing():
            if self._is_in_body:
                super().data_received(data[at:])
                return
            end = data.find(b"\n", at) + 1 or len(data)
            self._line_received(data[at:end])
            at = end

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            raise ValueError("an upgrade in a pipelined request, or CONNECT")  # uvicorn answers 400
        self._is_in_body = True
        self._head_size = 0
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._is_in_body = False
        super().on_message_complete()

    def _line_received(self, line: bytes) -> None:
        """The line may lack its start or its end."""
        self._head_size += len(line)
        start = line[: len(_OFFER)]
        has_ended = line.endswith(b"\n")
        if self._head_size > _MAX_HEAD_BYTES:
            self.send_400_response("The request's headers are too large.")
        elif self._is_in_line or not _OFFER.startswith(start.lower()):
            self._is_in_line = not has_ended
            super().data_received(line)
        elif not has_ended:
            self._held = start
