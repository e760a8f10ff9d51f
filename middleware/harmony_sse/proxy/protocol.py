"""uvicorn's fast HTTP parser, made to keep two promises of its slow one.

On its own, httptools buffers a request's head without limit, and drops the body of a request that offers an
upgrade, as Java's client offers `h2c`. So each head is gathered here first, and the offer is taken out.
"""

from __future__ import annotations

import re

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from .failures import MAX_HEADER_BYTES

_MAX_HEAD_BYTES = 8 * MAX_HEADER_BYTES  # below it, the relay refuses large headers in the client's error shape
_END_OF_HEAD = re.compile(rb"\n\r?\n")
_UPGRADE = re.compile(rb"(?im)^upgrade:.*\n")


class Protocol(HttpToolsProtocol):
    _head: bytearray | None = None  # of the request that is coming
    _is_in_body = False

    def data_received(self, data: bytes) -> None:
        if self._is_in_body:
            super().data_received(data)
            return
        head = self._head = self._head or bytearray()
        searched = max(len(head) - 2, 0)
        head += data if head else data.lstrip(b"\r\n")
        if end := _END_OF_HEAD.search(head, searched):
            self._head = None
            super().data_received(_UPGRADE.sub(b"", head[: end.end()]) + head[end.end() :])
        elif len(head) > _MAX_HEAD_BYTES:
            self._head = None
            self.send_400_response("The request's headers are too large.")

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            raise ValueError("an upgrade in a pipelined request, or CONNECT")  # uvicorn answers 400
        self._is_in_body = True
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._is_in_body = False
        super().on_message_complete()
