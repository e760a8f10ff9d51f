"""Requests of our own to the wrapped app, and their ASGI scopes."""

from __future__ import annotations

import posixpath
from urllib.parse import quote

import anyio
from starlette.types import ASGIApp, Message, Scope

from ..apis.api import Api
from ..base.errors import LimitExceeded
from ..base.http import ABOUT_BODY, READABLE, Headers, header, with_json_body, without

REPEAT = "harmony_sse.repeat"  # in the scope of each request but the first that one client request causes
QUESTION = "prompt"  # its value in one that only asks for the upstream's prompt

# The transport puts this key into its scope, and the exchange sets it to a function from one plain event to the
# client's bytes, or to None for any other event. So the sync transport serves its caller with no change of thread.
SHORT_WAY = "harmony_sse.short_way"


def _request_headers(headers: Headers, size: int) -> Headers:
    """The client's, made true of a body of that size, and accepting only the encodings that can be read here."""
    if header(headers, b"content-length") != b"%d" % size or header(headers, b"content-encoding"):
        headers = with_json_body(headers, size)
    offered = [part.partition(b";")[0].strip() for part in header(headers, b"accept-encoding").split(b",")]
    if all(name in (b"", b"identity", *READABLE) for name in offered):
        return headers
    accepted = b"gzip" if b"gzip" in offered else b"identity"
    return [*without(headers, b"accept-encoding"), (b"accept-encoding", accepted)]


def sibling(scope: Scope, api: Api, route: str) -> Scope:
    """A copy of the scope for another route of the upstream. Routing changes a scope, so each call needs one."""
    path = api.path_for(scope["path"], route)
    raw: str = (scope.get("raw_path") or b"").decode("latin-1")
    return {
        **scope,
        "path": path,
        "raw_path": api.path_for(raw, route).encode("latin-1") if raw.endswith(api.route) else quote(path).encode(),
        "headers": api.bridge.headers_for_chat(scope["headers"]) if api.bridge else scope["headers"],
    }


def as_get(scope: Scope) -> Scope:
    headers = without(scope["headers"], b"content-type", b"accept", b"accept-encoding", *ABOUT_BODY)
    return {**scope, "method": "GET", "headers": headers, "state": dict(scope.get("state", {}))}


class Scopes:
    """The scopes for one client request's requests to the app."""

    def __init__(self, scope: Scope, api: Api) -> None:
        self._own: Scope | None = scope  # the first request gets it, so that outer layers see its routing
        self._pristine = dict(scope)
        self._api = api

    @property
    def headers(self) -> Headers:
        """The client's."""
        headers: Headers = self._pristine["headers"]
        return headers

    @property
    def prefix(self) -> str:
        return self._api.prefix_of(self._pristine["path"])

    def beside(self, route: str) -> Scope:
        return sibling(self._pristine, self._api, route)

    def original(self) -> Scope:
        scope = self._own or dict(self._pristine)
        self._own = None
        return scope

    def for_request(self, route: str, size: int) -> Scope:
        scope = self.original() if self._api.is_own(route) else self.beside(route)
        scope["headers"] = _request_headers(scope["headers"], size)
        return scope

    def as_for_client(self, location: bytes, route: str) -> bytes | None:
        """A redirect of that route, made one of the client's own. None where it shows no more than one new path."""
        paths = (self._pristine["path"], self.beside(route)["path"])
        shared = len(posixpath.commonpath(paths).rstrip("/"))
        clients, ours = (path[shared:].encode() for path in paths)
        address, mark, query = location.partition(b"?")
        return address.removesuffix(ours) + clients + mark + query if address.endswith(ours) else None

    def for_question(self, route: str, size: int) -> Scope:
        scope = self.beside(route)
        headers = with_json_body(without(scope["headers"], b"accept-encoding"), size)
        return {**scope, "headers": headers, REPEAT: QUESTION}


def local_scope(method: str, path: str, headers: Headers) -> Scope:
    """For a request that begins in this process."""
    return {
        "type": "http", "asgi": {"version": "3.0", "spec_version": "2.3"}, "http_version": "1.1", "method": method,
        "scheme": "http", "path": path, "raw_path": path.encode(), "root_path": "", "query_string": b"",
        "headers": headers, "client": None, "server": None,
    }  # fmt: skip


async def fetch(app: ASGIApp, scope: Scope, body: bytes, limit: int) -> tuple[int, bytes]:
    """Call an app as a server would. Returns the status and the whole body."""
    inbox: list[Message] = [{"type": "http.request", "body": body}]
    status = 0
    received = bytearray()
    ended = anyio.Event()

    async def receive() -> Message:
        if inbox:
            return inbox.pop()
        await ended.wait()
        return {"type": "http.disconnect"}

    async def send(message: Message) -> None:
        nonlocal status
        if message["type"] == "http.response.start":
            status = message["status"]
        elif message["type"] == "http.response.body":
            received.extend(message.get("body", b""))
            if len(received) > limit:
                raise LimitExceeded("the response", f"max_body_bytes={limit}")
            if not message.get("more_body"):
                ended.set()

    await app(scope, receive, send)
    return status, bytes(received)
