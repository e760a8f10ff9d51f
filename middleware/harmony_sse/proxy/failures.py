"""What can go wrong between the proxy and its upstream, each by its name. None quotes the upstream's address."""

from __future__ import annotations

import errno

import aiohttp

from ..base.errors import CUT_CONNECTION, TIMED_OUT, Failure

MAX_HEADER_BYTES = 128 << 10  # all those of a request, and each of a response

SLOW = Failure("the upstream timed out", TIMED_OUT, 504)
CUT = Failure("the upstream closed the connection before its response was complete", CUT_CONNECTION)
SHUTTING_DOWN = Failure("the proxy is shutting down", "shutting_down", 503)
BAD_TARGET = Failure("the request's target must be a path", "invalid_request", 400)
LARGE_REQUEST_HEADERS = Failure(
    f"the request's headers are over {MAX_HEADER_BYTES >> 10} KiB", "headers_too_large", 431
)


def before_response(error: Exception) -> Failure:
    number = getattr(error, "errno", None)
    if isinstance(error, aiohttp.ClientSSLError):
        return _down("TLS failed; for a private authority, pass --ca-file", "upstream_tls")
    if number in (errno.EMFILE, errno.ENFILE):
        return _down("the proxy is out of file descriptors; raise its limit (ulimit -n)", "out_of_descriptors")
    if number == errno.ECONNREFUSED:
        return _down("the connection was refused", "upstream_refused")
    if isinstance(error, aiohttp.ClientResponseError) and error.message.startswith(
        ("Got more than", "Too many headers")
    ):
        return Failure("the upstream's headers are too large", "upstream_unavailable", cause="headers_too_large")
    if isinstance(error, aiohttp.ServerDisconnectedError) or number in (errno.ECONNRESET, errno.EPIPE):
        return _down("it closed the connection without an answer", CUT_CONNECTION)
    return Failure("the upstream cannot be reached", "upstream_unavailable")


def _down(why: str, cause: str) -> Failure:
    return Failure(f"the upstream cannot be reached: {why}", "upstream_unavailable", cause=cause)
