"""Who may use the proxy. With no key of its own it lets everyone through, and the engine decides."""

from __future__ import annotations

import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.types import Scope

from ..base.errors import Failure
from ..base.http import CREDENTIALS, Headers, header

_WRONG_KEY = Failure("this proxy needs its client key, as a bearer token or in x-api-key", "invalid_api_key", 401)
_OTHER_ORIGIN = Failure(
    "a web page of another origin may not spend this proxy's upstream key; to allow one, set --client-key",
    "forbidden_origin",
    403,
)


def objection_to(scope: Scope, *, client_key: str, upstream_key: str) -> Failure | None:
    headers = scope["headers"]
    if client_key:
        return None if is_preflight(scope) or _has_key(headers, client_key) else _WRONG_KEY
    return _OTHER_ORIGIN if upstream_key and _is_from_another_origin(headers) else None


def is_preflight(scope: Scope) -> bool:
    """A browser sends no key with it, and the engine's CORS policy answers it."""
    return scope["method"] == "OPTIONS" and bool(header(scope["headers"], b"access-control-request-method"))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _has_key(headers: Headers, key: str) -> bool:
    return any(hmac.compare_digest(_key_in(header(headers, name)), key.encode()) for name in CREDENTIALS)


def _key_in(value: bytes) -> bytes:
    scheme, _, token = value.strip().partition(b" ")
    return token.strip() if scheme.lower() == b"bearer" else value.strip()


def _is_from_another_origin(headers: Headers) -> bool:
    origin = header(headers, b"origin").decode("latin-1")
    if not origin:
        return header(headers, b"sec-fetch-site") in (b"cross-site", b"same-site")  # an image's request has no origin
    try:
        page = urlsplit(origin)
    except ValueError:
        return True
    # A page whose own name has been pointed at this machine agrees with the Host header too.
    return page.netloc != header(headers, b"host").decode("latin-1") or not is_loopback(page.hostname or "")
