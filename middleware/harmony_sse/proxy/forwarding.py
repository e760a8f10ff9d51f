"""Where a request goes at the upstream, and with which headers."""

from __future__ import annotations

import re
from collections.abc import Iterable

from starlette.types import Scope
from yarl import URL

from ..base.http import CREDENTIALS, Headers, header, is_stream, without
from .access import is_preflight

_HOP_BY_HOP = (
    b"connection", b"keep-alive", b"proxy-authenticate", b"proxy-authorization", b"proxy-connection", b"te",
    b"trailer", b"transfer-encoding", b"upgrade",
)  # fmt: skip
_VERSION = re.compile(r"/v\d+[a-z0-9]*(?:/|$)")


class BaseUrl:
    """A base path that names a version takes the place of a client's `/v1`. Any other stands before it."""

    def __init__(self, url: str) -> None:
        self._url = URL(url)
        path = self._url.raw_path.rstrip("/")
        self._api = path if _VERSION.search(path) else f"{path}/v1"
        self._root = path.removesuffix("/v1")

    def url_for(self, scope: Scope) -> URL:
        asked = scope["raw_path"].decode("latin-1")
        path = self._api + asked.removeprefix("/v1") if asked.startswith("/v1/") else self._root + asked
        query = scope["query_string"].decode("latin-1")
        # Built from parts and never joined, so that no request can name another host.
        base = self._url
        return URL.build(scheme=base.scheme, authority=base.raw_authority, path=path, query_string=query, encoded=True)


def request_headers(scope: Scope, key: str) -> Headers:
    """`key` is the proxy's own for the upstream, if it has one."""
    headers = without(_end_to_end(scope["headers"]), b"host", b"expect")
    if key and not is_preflight(scope):
        headers = [*without(headers, *CREDENTIALS), (b"authorization", b"Bearer " + key.encode())]
    if client := scope.get("client"):
        headers = _appended(headers, b"x-forwarded-for", client[0].encode())
    first_hop = {b"x-forwarded-host": header(scope["headers"], b"host"), b"x-forwarded-proto": scope["scheme"].encode()}
    headers += [(name, value) for name, value in first_hop.items() if value and not header(headers, name)]
    return _appended(headers, b"via", b"1.1 harmony-sse")


def response_headers(received: Iterable[tuple[bytes, bytes]]) -> Headers:
    headers = _end_to_end(received)
    if not is_stream(headers):
        return headers
    return [*without(headers, b"x-accel-buffering"), (b"x-accel-buffering", b"no")]  # or an nginx in front holds it


def _appended(headers: Headers, name: bytes, value: bytes) -> Headers:
    earlier = [known for key, known in headers if key == name]
    return [*without(headers, name), (name, b", ".join([*earlier, value]))]


def _end_to_end(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    lowered = [(name.lower(), value) for name, value in headers]
    hop_by_hop = list(_HOP_BY_HOP)
    for name, value in lowered:
        if name == b"connection":
            hop_by_hop += [word.strip().lower() for word in value.split(b",")]
    return without(lowered, *hop_by_hop)
