"""HTTP's headers, and its compression."""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Iterable

from .errors import Failure, LimitExceeded, OwnFailure

Headers = list[tuple[bytes, bytes]]

# They describe a body, and are wrong for any other.
ABOUT_BODY = (
    b"content-length", b"content-encoding", b"transfer-encoding", b"content-md5", b"digest", b"content-digest",
    b"etag", b"expect",
)  # fmt: skip
CREDENTIALS = (b"authorization", b"x-api-key", b"api-key")
REQUEST_ID = b"x-request-id"
JSON = b"application/json"
EVENT_STREAM = b"text/event-stream"
NDJSON = b"application/x-ndjson"
READABLE = (b"gzip", b"x-gzip", b"deflate")
_ANY_HEADER = zlib.MAX_WBITS | 32


def header(headers: Iterable[tuple[bytes, bytes]], name: bytes) -> bytes:
    for key, value in headers:
        if key.lower() == name:
            return value
    return b""


def credentials_in(headers: Headers) -> bytes:
    """What tells clients apart. It is a digest, so that no key is kept."""
    return hashlib.sha256(b"\n".join(header(headers, name) for name in CREDENTIALS)).digest()


def has_type(headers: Headers, content_type: bytes) -> bool:
    return header(headers, b"content-type").lower().startswith(content_type)


def is_stream(headers: Headers) -> bool:
    return has_type(headers, EVENT_STREAM) or has_type(headers, NDJSON)


def without(headers: Iterable[tuple[bytes, bytes]], *names: bytes) -> Headers:
    return [(key, value) for key, value in headers if key.lower() not in names]


def for_browsers(headers: Headers) -> Headers:
    """Those without which a web page may not read a response."""
    return [(key, value) for key, value in headers if key.lower().startswith((b"access-control-", b"vary"))]


def with_json_body(headers: Iterable[tuple[bytes, bytes]], size: int) -> Headers:
    kept = without(headers, b"content-type", *ABOUT_BODY)
    return [*kept, (b"content-type", JSON), (b"content-length", b"%d" % size)]


class Inflater:
    """Undoes compression, without letting a small body fill memory."""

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
            raise OwnFailure(Failure("the upstream's response is not valid gzip", "upstream_error")) from None
        return bytes(out)
