"""Undoes a response's compression, without letting a small body fill memory."""

from __future__ import annotations

import zlib

from ..base.errors import Failure, LimitExceeded, Refusal

READABLE = (b"gzip", b"x-gzip", b"deflate")
_ANY_HEADER = zlib.MAX_WBITS | 32


class Inflater:
    def __init__(self) -> None:
        self._stream = zlib.decompressobj(_ANY_HEADER)

    def feed(self, data: bytes, limit: int, setting: str) -> bytes:
        out = bytearray()
        try:
            while data:
                if self._stream.eof:  # gzip allows several members in a row
                    self._stream = zlib.decompressobj(_ANY_HEADER)
                out += self._stream.decompress(data, limit + 1 - len(out))
                if len(out) > limit:
                    raise LimitExceeded("the decompressed response", f"{setting}={limit}")
                data = self._stream.unused_data
        except zlib.error:
            raise Refusal(Failure("the upstream's response is not valid gzip", "upstream_error")) from None
        return bytes(out)
