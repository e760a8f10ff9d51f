"""Failures in Anthropic's shape."""

from __future__ import annotations

from ... import engines
from ...base.codec import Json
from ...base.errors import Failure

_TYPE_OF = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
    529: "overloaded_error",
}
_TOO_LONG = "prompt is too long"  # agents shorten their history when they read this


def error_body(failure: Failure) -> Json:
    usual = "invalid_request_error" if failure.status < 500 else "api_error"
    message = failure.message
    if failure.status == 400 and engines.PROMPT_TOO_LONG.search(message):
        message = f"{_TOO_LONG}: {message}"
    return {"type": "error", "error": {"type": _TYPE_OF.get(failure.status, usual), "message": message}}
